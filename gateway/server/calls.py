"""An agent's calls: made at most once for a key, and finished once a person has answered."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from gateway.base.caller import Caller
from gateway.base.jsonvalue import dump
from gateway.core import wording
from gateway.core.types import Result
from gateway.runtime.life import CallLife
from gateway.runtime.messages import ReplayKey
from gateway.server import sessions
from gateway.server.refusal import Refused, store_is_away
from gateway.server.service import Service
from gateway.store import Store
from gateway.store.tokens import Token

_NOT_RECORDED = wording.refusal("denied", "store", "")


def make(
    service: Service, token: Token, session: str | None, tool: Any, args: Any, key: str | None
) -> Result:
    store, conversation = service.store, sessions.conversation(service.runtime, token, session)
    identity, origin = conversation.identity, None
    service.turns.end_if_due(token, identity)
    claim = _name(store, token, "key", key) if key else ""
    claimed = store.calls.recall(claim) if claim else None
    if claimed is None:
        service.backlog.check(token.id, conversation, tool, args)
    if key:
        body = json.dumps([identity.session, tool, args], sort_keys=True)
        mine = f"body {store.keys.digest(body.encode())}"
        if mine != (claimed.call if claimed else _claim(store, claim, mine)):
            message = "That Idempotency-Key was used for another call. Each call needs its own."
            raise Refused(422, "key_reused", message)
        origin = ReplayKey(f"token {token.id}", key, key=_name(store, token, "call of", key))
    result = _live(
        service, token, identity.session, CallLife(service.runtime, identity, tool, args, origin)
    )
    if result.status == "pending":
        request = store.requests.find(result.id)
        if request and request.session != identity.session:  # it has joined an identical call
            _claim(store, _name(store, token, "joined", result.id), f"session {identity.session}")
        service.backlog.recount(token.id)
    return result


def finish(service: Service, token: Token, id: str) -> Result:
    """The result of a call that was `pending`. If it has been approved, it runs now."""
    store, engine = service.store, service.runtime
    request = store.requests.find(id)
    session = request.session if request else ""
    if request and (joined := store.calls.recall(_name(store, token, "joined", id))):
        session = joined.call.removeprefix("session ")
    if request is None or not sessions.owns(token, session):
        raise no_such_call()
    identity = sessions.conversation(engine, token, session).identity
    details = request.details or {"tool": "", "sent": {}}
    life = CallLife(engine, identity, details["tool"], details["sent"]).resuming(id)
    return _live(service, token, identity.session, life)


def no_such_call() -> Refused:
    message = (
        "No call of this token's has been `pending` under that id. For any other call's result, "
        "send it again with its Idempotency-Key."
    )
    return Refused(404, "not_found", message)


def _live(service: Service, token: Token, session: str, life: CallLife) -> Result:
    with contextlib.nullcontext() if life.is_read else _in_line(service, token, session):
        result = life.live(Caller(), False)
    # A read that has run can be denied by that rule too, if its result had to be held back.
    not_run = result.status == "pending" or result.content.startswith(_NOT_RECORDED)
    if result.rule == "store" and not_run:
        raise store_is_away()
    return result


@contextlib.contextmanager
def _in_line(service: Service, token: Token, session: str) -> Iterator[None]:
    """Ahead of the pipeline's own line, where no write would learn of a revocation or a stop."""
    lines, name = service.runtime.lines, line_of(session)
    ticket = lines.join(name)
    try:
        if ticket.empty():
            lines.wait(ticket, Caller())
            service.require_to_go_on(token)
        yield
    finally:
        lines.leave(name, ticket)


def line_of(session: str) -> str:
    return f"service {session}"


def _name(store: Store, token: Token, kind: str, value: str) -> str:
    return store.keys.digest(dump([kind, token.id, value]))


def _claim(store: Store, name: str, value: str) -> str:
    """The first value that any node has given this name."""
    effects = store.effects
    with store.transaction(name):
        if earlier := effects.recall(name):
            return earlier.call
        effects.expect(name, value)
    return value
