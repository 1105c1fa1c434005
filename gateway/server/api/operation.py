"""Serves one operation of the API: checks the token, validates the input, and sends the reply."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from gateway.base import jsonvalue
from gateway.base.async_caller import AsyncCaller
from gateway.base.text import shorten, suggest
from gateway.runtime.runtime import Runtime
from gateway.server.errors import bad_request
from gateway.server.service import Service, Slot
from gateway.store.tokens import Role, Token


@dataclass(slots=True)
class ApiRequest:
    runtime: Runtime
    token: Token
    slot: Slot
    http: Request
    path: Mapping[str, str]
    query: Any
    body: Any


Handler = Callable[[ApiRequest], Any]
Decorator = Callable[[Handler], None]


@dataclass(frozen=True)
class Operation:
    """A handler returns a Response or plain data. Unless it is async, it runs on a thread."""

    handle: Handler  # its docstring is the operation's description
    method: str
    path: str
    roles: tuple[Role, ...]
    reply: type[BaseModel] | str | None  # a model, a media type, or nothing
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    statuses: Mapping[int, str] = field(default_factory=dict)  # besides those of every operation
    headers: tuple[dict[str, Any], ...] = ()  # as OpenAPI parameters

    async def serve(self, service: Service, http: Request) -> Response:
        with AsyncCaller() as caller:
            token = await service.authenticate(http, self.roles, caller)
            with Slot(service, token, caller) as slot:
                query = self.query and validated(self.query, _query(http), "query")
                body = self.body and validated(self.body, _body(await slot.read_body(http)), "body")
                request = ApiRequest(
                    service.runtime, token, slot, http, http.path_params, query, body
                )
                if inspect.iscoroutinefunction(self.handle):
                    return as_response(await self.handle(request))
                return as_response(await caller.offload(partial(self.handle, request)))


class Operations(list[Operation]):
    def add(
        self, route: str, roles: tuple[Role, ...], reply: Any = None, **options: Any
    ) -> Decorator:
        """Return a decorator that adds its function as the handler of a route such as `GET /a`."""
        method, path = route.split()
        return lambda handle: self.append(Operation(handle, method, path, roles, reply, **options))


def as_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    if value is None or isinstance(value, Response):
        return value or Response(status_code=204)
    return Response(jsonvalue.dump(value), status, headers, "application/json")


def _query(request: Request) -> dict[str, str]:
    if not request.scope["query_string"]:
        return {}
    pairs = request.query_params.multi_items()
    for name, times in Counter(name for name, _ in pairs).most_common(1):
        if times > 1:
            raise bad_request(f"The query has `{shorten(name, 80)}` twice.")
    return dict(pairs)


def _body(sent: bytes) -> dict[str, Any]:
    """Read JSON under any Content-Type: curl's default is wrong, and no browser has a token."""
    try:
        # Tools on Windows begin a file with a byte order mark.
        body = jsonvalue.decode(sent.decode("utf-8-sig")) if sent else {}
        if type(body) is not dict:
            raise bad_request("The body must be a JSON object.")
        # The runtime checks what a model wrote, so that a fault there becomes a recorded result.
        names = body.keys() & {"tool", "args"} if "tool" in body else ()
        call = {name: body.pop(name) for name in names}
        checked: dict[str, Any] = jsonvalue.checked_copy(body)
    except UnicodeDecodeError:
        raise bad_request("The body must be UTF-8.") from None
    except jsonvalue.BadJson as error:
        raise bad_request(f"In the body, {error}.") from None
    return checked | call


def validated(model: type[BaseModel], given: dict[str, Any], part: str) -> Any:
    # This comes first, because pydantic would make an error for each unknown name.
    if unknown := given.keys() - model.model_fields.keys():
        name = shorten(min(unknown), 80)
        raise bad_request(f"The {part} can't have `{name}`. {suggest(name, model.model_fields)}")
    try:
        return model.model_validate(given, strict=part == "body")
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        raise bad_request(f"In the {part}, `{fault['loc'][0]}`: {fault['msg']}.") from None
