"""An agent's sessions. Each id begins with its token's id, so no token can name another's."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import SessionError
from gateway.base.jsonvalue import canonical
from gateway.core.identity import Identity
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession, open_session
from gateway.server.errors import HttpError
from gateway.store.log import new_id
from gateway.store.sessions import StoredSession
from gateway.store.tokens import Permission, Token

OWN = "own"  # stands for the id of the token's own session
NAME = r"[A-Za-z0-9_:@.-]{1,100}"
_AFTER_TOKEN = re.compile(rf"(?:\.{NAME})?")
_ACTIONS = {
    "sessions": "open more sessions",
    "users": "set `user` or `tenant`",
    "context": "set `context`",
    "trust": "vouch for the user's words",
    "turns": "start a new turn",
}
_TURN_SECONDS = 3600
_MOST_CACHED_TURNS = 50_000


def require(token: Token, permission: Permission) -> None:
    if permission not in token.may:
        message = f"This token may not {_ACTIONS[permission]}. That needs `--may {permission}`."
        raise HttpError(403, "forbidden", message)


def owns(token: Token, session: str) -> bool:
    return session.startswith(token.id) and bool(_AFTER_TOKEN.fullmatch(session, len(token.id)))


async def load(runtime: Runtime, token: Token, id: str | None, caller: Caller) -> RuntimeSession:
    """Read one of the token's sessions. Nothing is cached: another node may change its context."""
    id, stored = await runtime.store.read(caller, partial(_find, runtime, token, id))
    if stored and stored.context is not None:
        return RuntimeSession(runtime, runtime.store.sessions.identity(id, stored))
    # A pruned context can be restored from the token only if the agent can't have added to it.
    context = None if stored and "context" in token.may else token.context or {}
    return await caller.offload(partial(_reopen, runtime, token, id, stored, context))


def get(runtime: Runtime, token: Token, id: str | None) -> RuntimeSession:
    """`load`, for code that may block."""
    return run_blocking(load(runtime, token, id, Caller()))


def open_another(
    runtime: Runtime,
    token: Token,
    name: str | None,
    parent: str | None,
    scopes: Iterable[str] | None,
    context: Mapping[str, Any] | None,
    user: str | None,
    tenant: str | None,
) -> RuntimeSession:
    if "users" not in token.may:
        require(token, "sessions")
    source = get(runtime, token, parent).identity if parent else None
    held = (source or _find(runtime, token, OWN)[1] or get(runtime, token, OWN).identity).scopes
    whose = "The parent session" if parent else "This token"
    if wider := set(scopes or ()) - held:
        raise HttpError(403, "forbidden", f"{whose} lacks the scope {min(wider)[:100]!r}.")
    names = {}
    for field, wanted in (("user", user), ("tenant", tenant)):
        fixed = getattr(source or token, field)
        if wanted not in (None, fixed):
            require(token, "users")
            if source or fixed is not None:
                raise HttpError(403, "forbidden", f"{whose} fixes `{field}`. Leave it out.")
        names[field] = wanted or fixed
    id = f"{token.id}.{name or new_id()}"
    given = None if context is None else _with_fixed_context(token, context)
    if not parent and runtime.store.sessions.find(runtime.name, id) is None:
        given = (token.context or {}) if given is None else given
        if scopes is None:
            scopes = held & runtime.current_policy().principals.get(token.principal or "", held)
    return _open(runtime, token, id=id, scopes=scopes, context=given, parent=source, **names)


def set_context(
    runtime: Runtime, token: Token, id: str, context: Mapping[str, Any]
) -> RuntimeSession:
    given = _with_fixed_context(token, context)
    return _reopen(runtime, token, *_find(runtime, token, id), given)


def _find(runtime: Runtime, token: Token, id: str | None) -> tuple[str, StoredSession | None]:
    """Only the token's own session may be missing, until its first use."""
    id = token.id if id in (None, OWN) else str(id)
    stored = runtime.store.sessions.find(runtime.name, id) if owns(token, id) else None
    if not (stored.principal == token.principal if stored else id == token.id):
        raise HttpError(404, "not_found", "This token has no such session.")
    return id, stored


def _with_fixed_context(token: Token, context: Mapping[str, Any]) -> dict[str, Any]:
    require(token, "context")
    fixed = token.context or {}
    for key in fixed.keys() & context.keys():
        if canonical(fixed[key]) != canonical(context[key]):
            raise HttpError(403, "forbidden", f"The token fixes `context.{key}`. Leave it out.")
    return {**context, **fixed}


def _reopen(
    runtime: Runtime, token: Token, id: str, stored: StoredSession | None, context: Any
) -> RuntimeSession:
    """Give a stored session this context, or create the token's own session with it."""
    scopes, owner = None if stored else token.scopes, stored or token
    names = {"user": owner.user, "tenant": owner.tenant}
    return _open(runtime, token, id=id, scopes=scopes, context=context, **names)


def _open(runtime: Runtime, token: Token, **options: Any) -> RuntimeSession:
    try:
        return open_session(runtime, token.principal, **options)
    except SessionError as error:
        raise HttpError(409, "session_conflict", str(error)) from None


class TimedTurns:
    """Starts a new user turn each hour for a token that may not, so a turn's limits do end."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ends: dict[str, float] = {}  # a cache of the store's times, by root session

    async def end_if_due(self, token: Token, who: Identity, caller: Caller) -> None:
        store = self._runtime.store
        if "turns" in token.may or store.now() < self._ends.get(who.root, 0):
            return
        self._ends[who.root] = await store.offload(caller, partial(self._advance, who))
        if len(self._ends) > _MOST_CACHED_TURNS:
            del self._ends[next(iter(self._ends))]

    def _advance(self, who: Identity) -> float:
        """Start a turn unless the stored turn is still going, and return when the turn ends."""
        store = self._runtime.store
        name, now = store.keys.digest(f"turn {who.root}".encode()), store.now()
        with store.transaction(name):
            known = store.claims.get(name)
            if known and (ends := float(known.removeprefix("until "))) > now:
                return ends
            store.claims.put(name, f"until {now + _TURN_SECONDS}", self._runtime.name)
        if known:
            RuntimeSession(self._runtime, dataclasses.replace(who, session=who.root)).new_turn()
        return now + _TURN_SECONDS
