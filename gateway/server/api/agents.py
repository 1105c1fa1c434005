"""The operations for agents."""

from __future__ import annotations

import re
from typing import Any

from starlette.responses import Response

from gateway.adapters import turns
from gateway.base.errors import StoreError
from gateway.core.types import Result
from gateway.runtime.session import RuntimeSession
from gateway.server import calls, sessions
from gateway.server.api import schemas
from gateway.server.api.operation import ApiRequest, Decorator, Operations, as_response
from gateway.server.errors import HttpError, bad_request, store_unavailable

OPERATIONS = Operations()

_KEY = "[!-~][ -~]{0,199}"
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "With the same key, the call gets its first result and does not run again.",
    "schema": {"type": "string", "pattern": f"^{_KEY}$"},
}
_PENDING = {202: "It waits for a person. Get `Location` for the result."}
_NO_SESSION = {404: "No such session or call.", 409: "The session can't be opened as asked."}


def _operation(route: str, reply: Any = None, statuses: Any = (), **options: Any) -> Decorator:
    return OPERATIONS.add(
        route, ("agent",), reply, statuses=_NO_SESSION | dict(statuses), **options
    )


@_operation(
    "POST /v1/calls",
    schemas.Result,
    _PENDING | {422: "The key was used for another call. Nothing ran."},
    body=schemas.Call,
    query=schemas.Wait,
    headers=(_KEY_HEADER,),
)
async def make_call(api: ApiRequest) -> Response:
    """Take one call through the policy, and run it if that allows.

    A refusal is a result like any other: read `status`, and give `content` to the model.
    """
    keys, body, slot = api.http.headers.getlist("idempotency-key"), api.body, api.slot
    if keys and not (len(keys) == 1 and re.fullmatch(_KEY, keys[0])):
        raise bad_request("Send one Idempotency-Key, of 1 to 200 printable ASCII characters.")
    session = await sessions.load(api.runtime, api.token, body.session, slot.caller)
    with calls.cancel_on_disconnect(slot, api.http, session.is_read(body.tool)):
        result = await calls.submit(slot, session, body.tool, body.args, next(iter(keys), None))
        if result.status == "pending" and api.query.wait and not slot.caller.cancelled:
            try:
                result = await calls.resume(slot, session, result.id, api.query.wait)
            except (HttpError, StoreError) as error:
                # The call has been made, so a client whose token is valid must learn its id.
                if isinstance(error, HttpError) and error.status == 401:
                    raise
    return _result(api, session, result)


@_operation("GET /v1/calls/{id}", schemas.Result, _PENDING, query=schemas.ResultQuery)
async def get_result(api: ApiRequest) -> Response:
    """Get the result of a call that was `pending`.

    Once it is approved, this runs it: at most once, however often and wherever you ask.
    """
    id, slot = api.path["id"], api.slot
    session, tool = await calls.find_pending(slot, id, api.query.session)
    with calls.cancel_on_disconnect(slot, api.http, session.is_read(tool)):
        return _result(api, session, await calls.resume(slot, session, id, api.query.wait))


def _result(api: ApiRequest, session: RuntimeSession, result: Result) -> Response:
    api.slot.service.metrics.count_result(result)
    if result.status != "pending":
        return as_response(result._asdict())
    location = f"/v1/calls/{result.id}"
    if calls.is_for_passed_user(api.slot, session):
        location += f"?session={session.identity.session}"
    return as_response(result._asdict(), 202, {"location": location})


@_operation("POST /v1/check", schemas.Decision, body=schemas.Call)
async def check_call(api: ApiRequest) -> Any:
    """Get the decision alone, with no effect and no record."""
    body, caller = api.body, api.slot.caller
    session = await sessions.load(api.runtime, api.token, body.session, caller)
    await api.slot.service.turns.end_if_due(api.token, session.identity, caller)
    decision = await session.acheck(body.tool, body.args, caller)
    if decision.rule == "store":
        raise store_unavailable()
    return decision._asdict()


@_operation("GET /v1/tools", schemas.Tools, query=schemas.ToolsQuery)
def list_tools(api: ApiRequest) -> Any:
    """List the tools that the session may call, in a model provider's format."""
    session = sessions.get(api.runtime, api.token, api.query.session)
    return {"tools": turns.tools(session, api.query.format)}


@_operation("POST /v1/sessions", schemas.Session, body=schemas.NewSession)
def open_session(api: ApiRequest) -> Any:
    """Open another session. The token needs `--may sessions` or `--may users`."""
    return _described(sessions.open_another(api.runtime, api.token, **vars(api.body)))


@_operation("GET /v1/sessions/{session}", schemas.Session)
def get_session(api: ApiRequest) -> Any:
    """Describe a session."""
    return _described(_session_in_path(api))


@_operation("PUT /v1/sessions/{session}/context", schemas.Session, body=schemas.NewContext)
def set_context(api: ApiRequest) -> Any:
    """Replace what rules see as `context`. The token needs `--may context`."""
    id, context = api.path["session"], api.body.context
    return _described(sessions.set_context(api.runtime, api.token, id, context))


@_operation("POST /v1/sessions/{session}/trust", body=schemas.TrustedText)
def trust_text(api: ApiRequest) -> None:
    """Mark text as the user's own words. The token needs `--may trust`."""
    sessions.require(api.token, "trust")
    _session_in_path(api).trust(api.body.text)


@_operation("POST /v1/sessions/{session}/turns")
def new_turn(api: ApiRequest) -> None:
    """Start the limits of a user turn afresh. The token needs `--may turns`."""
    sessions.require(api.token, "turns")
    _session_in_path(api).new_turn()


def _session_in_path(api: ApiRequest) -> RuntimeSession:
    return sessions.get(api.runtime, api.token, api.path["session"])


def _described(session: RuntimeSession) -> Any:
    who = session.identity
    scopes = sorted(who.scopes_under(session.runtime.current_policy().principals))
    names = {name: getattr(who, name) for name in ("root", "principal", "user", "tenant")}
    return {"id": who.session, **names, "scopes": scopes}
