"""What an agent may do."""

from __future__ import annotations

import re
import time
from typing import Any

from starlette.responses import Response

from gateway.adapters import turns
from gateway.base.errors import StoreError
from gateway.core.types import Result
from gateway.runtime.session import RuntimeSession
from gateway.server import calls, sessions
from gateway.server.api import shapes
from gateway.server.api.operation import Asked, Later, Operation, as_json, bad_request
from gateway.server.refusal import Refused, store_is_away
from gateway.server.service import NotInForce
from gateway.server.waiting import on_hang_up, until_answered

_KEY = "[!-~][ -~]{0,199}"


def make_call(asked: Asked) -> Response | Later:
    """Take one call through the policy, and run it if that allows.

    A refusal is a result like any other: read `status`, and give `content` to the model.
    """
    keys, body = asked.request.headers.getlist("idempotency-key"), asked.body
    if keys and not (len(keys) == 1 and re.fullmatch(_KEY, keys[0])):
        raise bad_request("Send one Idempotency-Key, of 1 to 200 printable ASCII characters.")
    key = keys[0] if keys else None
    try:
        result = calls.make(asked.service, asked.token, body.session, body.tool, body.args, key)
    except RecursionError:
        raise bad_request("The body is nested too deeply.") from None
    return _answer(asked, result)


def get_result(asked: Asked) -> Response | Later:
    """Get the result of a call that was `pending`.

    Once it is approved, this runs it: at most once, however often and wherever you ask.
    """
    if not re.fullmatch(shapes.ID, asked.path["id"]):
        raise calls.no_such_call()
    return _answer(asked, calls.finish(asked.service, asked.token, asked.path["id"]))


def _answer(asked: Asked, result: Result) -> Response | Later:
    if result.status == "pending" and asked.query.wait:
        return Later(lambda: _long_poll(asked, result))
    return _response(asked, result)


async def _long_poll(asked: Asked, result: Result) -> Response:
    service, holder, id = asked.service, asked.holder, result.id
    deadline = time.monotonic() + asked.query.wait

    def finish() -> Result:
        if service.tokens.get(asked.token.id) is None:
            raise NotInForce
        return calls.finish(service, asked.token, id)

    try:
        with (
            service.waiting.one(holder),
            service.changes.watching(id) as watch,
            on_hang_up(asked.request, watch.wake) as gone,
        ):
            while result.status == "pending":
                if not await until_answered(service, holder, id, watch, deadline, gone):
                    break
                result = await service.run(finish, holder)
    except (Refused, StoreError):
        if asked.request.method == "GET":
            raise
        # The call has been made, and its client has yet to learn the id.
    return _response(asked, result)


def _response(asked: Asked, result: Result) -> Response:
    asked.service.metrics.count_result(result)
    if result.status == "pending":
        return as_json(result._asdict(), 202, {"location": f"/v1/calls/{result.id}"})
    return as_json(result._asdict())


def check_call(asked: Asked) -> Any:
    """Get the decision alone, with no effect and no record."""
    conversation = _session(asked, asked.body.session)
    asked.service.turns.end_if_due(asked.token, conversation.identity)
    decision = conversation.check(asked.body.tool, asked.body.args)
    if decision.rule == "store":
        raise store_is_away()
    return decision._asdict()


def list_tools(asked: Asked) -> Any:
    """List the tools that the session may call, in a model provider's format."""
    return {"tools": turns.tools(_session(asked, asked.query.session), asked.query.format)}


def open_session(asked: Asked) -> Any:
    """Open another session. The token needs `--may sessions`."""
    return _described(sessions.open_another(asked.service.runtime, asked.token, **vars(asked.body)))


def get_session(asked: Asked) -> Any:
    """Describe a session."""
    return _described(_session(asked, asked.path["session"]))


def set_context(asked: Asked) -> Any:
    """Replace what rules see as `context`. The token needs `--may context`."""
    engine, session = asked.service.runtime, asked.path["session"]
    return _described(sessions.set_context(engine, asked.token, session, asked.body.context))


def trust_text(asked: Asked) -> None:
    """Mark text as the user's own words. The token needs `--may trust`."""
    sessions.require(asked.token, "trust")
    _session(asked, asked.path["session"]).trust(asked.body.text)


def new_turn(asked: Asked) -> None:
    """Start the limits of a user turn afresh. The token needs `--may turns`."""
    sessions.require(asked.token, "turns")
    _session(asked, asked.path["session"]).new_turn()


def _session(asked: Asked, id: str | None) -> RuntimeSession:
    return sessions.conversation(asked.service.runtime, asked.token, id)


def _described(conversation: RuntimeSession) -> Any:
    who = conversation.identity
    scopes = sorted(who.scopes_under(conversation.runtime.current_policy()))
    return {"id": who.session, "root": who.root, "principal": who.principal, "scopes": scopes}


def _operation(method: str, path: str, handle: Any, reply: Any, **options: Any) -> Operation:
    statuses = {404: "No such session or call.", 409: "The session can't be opened as asked."}
    options["statuses"] = statuses | options.get("statuses", {})
    return Operation(method, f"/v1/{path}", ("agent",), handle, reply, **options)


_PENDING = {202: "It waits for a person. Get `Location` for the result."}
_CALL: dict[str, Any] = {"body": shapes.Call, "unchecked": ("tool", "args")}
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "With the same key, the call gets its first result and does not run again.",
    "schema": {"type": "string", "pattern": f"^{_KEY}$"},
}

OPERATIONS = (
    _operation(
        "POST",
        "calls",
        make_call,
        shapes.Result,
        query=shapes.Wait,
        headers=(_KEY_HEADER,),
        statuses=_PENDING | {422: "The key was used for another call. Nothing ran."},
        **_CALL,
    ),
    _operation(
        "GET", "calls/{id}", get_result, shapes.Result, query=shapes.Wait, statuses=_PENDING
    ),
    _operation("POST", "check", check_call, shapes.Decision, **_CALL),
    _operation("GET", "tools", list_tools, shapes.Tools, query=shapes.ToolsQuery),
    _operation("POST", "sessions", open_session, shapes.Session, body=shapes.NewSession),
    _operation("GET", "sessions/{session}", get_session, shapes.Session),
    _operation(
        "PUT", "sessions/{session}/context", set_context, shapes.Session, body=shapes.NewContext
    ),
    _operation("POST", "sessions/{session}/trust", trust_text, None, body=shapes.TrustedText),
    _operation("POST", "sessions/{session}/turns", new_turn, None),
)
