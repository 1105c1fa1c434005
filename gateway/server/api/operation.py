"""Serving one operation: who may, what they sent, and the answer, in one change of thread."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.base import jsonvalue
from gateway.base.text import shorten, suggest
from gateway.server.refusal import Refused
from gateway.server.service import Service, bearer_secret
from gateway.store.tokens import Role, Token

EVERYBODY: tuple[Role, ...] = ("agent", "approver", "auditor")


@dataclass(slots=True)
class Asked:
    service: Service
    request: Request
    token: Token
    holder: str
    path: Mapping[str, str]
    query: Any
    body: Any


@dataclass(frozen=True)
class Later:
    """What a handler returns to go on with on the event loop, without its thread or its place."""

    answer: Callable[[], Awaitable[Response]]


@dataclass(frozen=True)
class Operation:
    """`handle` runs on a thread. It returns a Response, plain data or Later."""

    method: str
    path: str
    roles: tuple[Role, ...]
    handle: Callable[[Asked], Any]  # its docstring is the operation's description
    reply: type[BaseModel] | str | None  # a model, a media type, or nothing
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    statuses: Mapping[int, str] = field(default_factory=dict)  # besides those of every operation
    headers: tuple[dict[str, Any], ...] = ()  # as OpenAPI parameters
    unchecked: tuple[str, ...] = ()  # members of the body that the pipeline judges


class Served:
    def __init__(self, service: Service, operation: Operation) -> None:
        self._service, self.operation = service, operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, operation, request = self._service, self.operation, Request(scope, receive)
        secret = bearer_secret(request)
        holder = service.admit(request, secret)

        def work() -> Response | Later:
            token = service.bearer(secret, operation.roles)
            query = operation.query and _validated(operation.query, _query(request), "query")
            body = operation.body and _validated(operation.body, _body(operation, sent), "body")
            asked = Asked(service, request, token, holder, request.path_params, query, body)
            reply = operation.handle(asked)
            if isinstance(reply, Response | Later):
                return reply
            return Response(status_code=204) if reply is None else as_json(reply)

        reading = service.body(request, holder, secret)
        async with reading if operation.body else contextlib.nullcontext(b"") as sent:
            reply = await service.run(work, holder)
            response = await reply.answer() if isinstance(reply, Later) else reply
        await response(scope, receive, send)


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(jsonvalue.dump(value), status, headers, "application/json")


def bad_request(message: str) -> Refused:
    return Refused(400, "bad_request", message)


def _query(request: Request) -> dict[str, str]:
    if not request.scope["query_string"]:
        return {}
    pairs = request.query_params.multi_items()
    for name, times in Counter(name for name, _ in pairs).most_common(1):
        if times > 1:
            raise bad_request(f"The query has `{shorten(name, 80)}` twice.")
    return dict(pairs)


def _body(operation: Operation, sent: bytes) -> dict[str, Any]:
    """JSON under any Content-Type, since curl's own is wrong and no browser has a bearer token."""
    try:
        # Windows' tools begin a file with a byte order mark.
        body = jsonvalue.decode(sent.decode("utf-8-sig")) if sent else {}
        if type(body) is not dict:
            raise bad_request("The body must be a JSON object.")
        spared = {name: body.pop(name) for name in operation.unchecked if name in body}
        checked: dict[str, Any] = jsonvalue.checked_copy(body)
    except UnicodeDecodeError:
        raise bad_request("The body must be UTF-8.") from None
    except jsonvalue.BadJson as error:
        raise bad_request(f"In the body, {error}.") from None
    return checked | spared


def _validated(model: type[BaseModel], given: dict[str, Any], part: str) -> BaseModel:
    # First, because pydantic would make an error of each, however many there are.
    if unknown := given.keys() - model.model_fields.keys():
        name = shorten(min(unknown), 80)
        raise bad_request(f"The {part} can't have `{name}`. {suggest(name, model.model_fields)}")
    try:
        return model.model_validate(given, strict=part == "body")
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        raise bad_request(f"In the {part}, `{fault['loc'][0]}`: {fault['msg']}.") from None
