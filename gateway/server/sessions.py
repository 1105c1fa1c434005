"""An agent's sessions. Each id begins with its token's, so a token can name no other's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.base.errors import SessionError
from gateway.base.jsonvalue import canonical
from gateway.core.identity import Identity
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession, open_session
from gateway.server.refusal import Refused
from gateway.store.log import new_id
from gateway.store.sessions import StoredSession
from gateway.store.tokens import Permission, Token

OWN = "own"  # stands for the id of the token's own session
NAME = r"[A-Za-z0-9_:@.-]{1,100}"
_AFTER_TOKEN = re.compile(rf"(?:\.{NAME})?")
_DEEDS = {
    "sessions": "open more sessions",
    "context": "set `context`",
    "trust": "vouch for the user's words",
    "turns": "start a new turn",
}


def require(token: Token, permission: Permission) -> None:
    if permission not in token.may:
        message = f"This token may not {_DEEDS[permission]}. That needs `--may {permission}`."
        raise Refused(403, "forbidden", message)


def owns(token: Token, session: str) -> bool:
    return session.startswith(token.id) and bool(_AFTER_TOKEN.fullmatch(session, len(token.id)))


def conversation(engine: Runtime, token: Token, id: str | None = None) -> RuntimeSession:
    """Read anew for each request, since another node may have changed its context."""
    id, stored = _find(engine, token, id)
    if stored is None:
        return _open(engine, token, id, token.scopes, token.context or {})
    if stored.context is None:  # it was pruned, and only a token that sets none can supply it
        return _open(
            engine, token, id, None, None if "context" in token.may else token.context or {}
        )
    return RuntimeSession(engine, Identity(id, *stored))


def _find(engine: Runtime, token: Token, id: str | None) -> tuple[str, StoredSession | None]:
    """Only the token's own session may be missing, until its first use."""
    id = token.id if id in (None, OWN) else str(id)
    stored = engine.store.sessions.find(engine.name, id) if owns(token, id) else None
    if not (stored.principal == token.principal if stored else id == token.id):
        raise Refused(404, "not_found", "This token has no such session.")
    return id, stored


def open_another(
    engine: Runtime,
    token: Token,
    name: str | None,
    parent: str | None,
    scopes: Sequence[str] | None,
    context: Mapping[str, Any] | None,
) -> RuntimeSession:
    require(token, "sessions")
    source = conversation(engine, token, parent).identity if parent else None
    held = source.scopes if source else _own_scopes(engine, token)
    if wider := set(scopes or ()) - held:
        whose = "The parent session" if parent else "This token"
        raise Refused(403, "forbidden", f"{whose} lacks the scope {min(wider)[:100]!r}.")
    id = f"{token.id}.{name or new_id()}"
    given = None if context is None else _vouched(token, context)
    if not parent and engine.store.sessions.find(engine.name, id) is None:
        given = (token.context or {}) if given is None else given
        if scopes is None:
            scopes = sorted(
                held & engine.current_policy().principals.get(token.principal or "", held)
            )
    return _open(engine, token, id, scopes, given, source)


def _own_scopes(engine: Runtime, token: Token) -> frozenset[str]:
    _, stored = _find(engine, token, OWN)
    return stored.scopes if stored else conversation(engine, token).identity.scopes


def set_context(
    engine: Runtime, token: Token, id: str, context: Mapping[str, Any]
) -> RuntimeSession:
    given = _vouched(token, context)
    id, stored = _find(engine, token, id)
    return _open(engine, token, id, None if stored else token.scopes, given)


def _vouched(token: Token, context: Mapping[str, Any]) -> dict[str, Any]:
    require(token, "context")
    fixed = token.context or {}
    for key in fixed.keys() & context.keys():
        if canonical(fixed[key]) != canonical(context[key]):
            raise Refused(403, "forbidden", f"The token fixes `context.{key}`. Leave it out.")
    return {**context, **fixed}


def _open(
    engine: Runtime,
    token: Token,
    id: str,
    scopes: Sequence[str] | None,
    context: Mapping[str, Any] | None,
    parent: Identity | None = None,
) -> RuntimeSession:
    try:
        return open_session(engine, token.principal, id, scopes, context, parent)
    except SessionError as error:
        raise Refused(409, "session_conflict", str(error)) from None
