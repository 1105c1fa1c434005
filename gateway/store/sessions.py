"""Sessions, and how far each has got in its user turn.

A root session is `open` until retention or erasure makes it `ended`. It is `cleared` once nothing
is left of it but its row. Only an open session and its children may make calls.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.base.jsonvalue import canonical, dump_text, load
from gateway.core.identity import Identity, subject_of, user_fields
from gateway.store.database import Database
from gateway.store.keys import Keys

USE_IS_NOTED_EVERY = 600.0  # seconds

_TRUSTED_FOR = 1.0
_WHERE = "WHERE policy = ? AND id = ?"


class StoredSession(NamedTuple):
    root: str
    principal: str | None
    scopes: frozenset[str]
    context: Mapping[str, Any] | None  # None once it has been pruned
    user: str | None = None
    tenant: str | None = None


class Progress(NamedTuple):
    turn: int
    steps: int = 0
    repeated: str = ""  # a digest of the latest call and its result
    repeats: int = 0


class Sessions:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys
        self._seen_open: tuple[float, set[tuple[str, str]]] = (0.0, set())

    def use(self, policy: str, root: str, *, exact: bool = True) -> bool:
        """Note that a root session is in use. Returns false if it has ended.

        Unless `exact`, this may miss an erasure in the last second. It never misses an expiry.
        """
        until, seen = self._seen_open
        if time.monotonic() > until:
            until, seen = self._seen_open = (time.monotonic() + _TRUSTED_FOR, set())
        if not exact and (policy, root) in seen:
            return True
        database, now = self._database, self._database.true_time()
        sql = f"SELECT state, used FROM sessions {_WHERE}"
        for state, used in database.recent_rows(sql, (policy, root)):
            if state != "open":
                return False
            if used < now - USE_IS_NOTED_EVERY:
                with database.transaction():
                    sql = f"UPDATE sessions SET used = ? {_WHERE} AND state = 'open'"
                    return bool(database.changed(sql, (now, policy, root)))
        seen.add((policy, root))
        return True

    def end(self, policy: str, root: str) -> None:
        with self._database.transaction(("session", root)):
            sql = f"UPDATE sessions SET state = 'ended', used = ? {_WHERE}"
            self._database.change(sql, (self._database.true_time(), policy, root))
        self._seen_open = (0.0, set())

    def find(self, policy: str, id: str) -> StoredSession | None:
        sql = f"SELECT root, principal, scopes, context, user_id, tenant FROM sessions {_WHERE}"
        for root, principal, scopes, sealed, *names in self._database.rows(sql, (policy, id)):
            context = self._keys.unseal(sealed, f"session {policy} {id}")
            return StoredSession(root, principal, frozenset(load(scopes)), context, *names)
        return None

    def user_fields(self, policy: str, id: str) -> dict[str, str]:
        """Return a session's `user` and `tenant` for a record."""
        rows = self._database.rows(f"SELECT user_id, tenant FROM sessions {_WHERE}", (policy, id))
        return user_fields(*rows[0]) if rows else {}

    def identity(self, id: str, session: StoredSession) -> Identity:
        """Make the identity of a stored session. A pruned context matches no other session's."""
        root, principal, scopes, context, user, tenant = session
        subject = ""
        if user is not None or context is not None:
            subject = subject_of(user, self._keys.digest(canonical(["context", context])))
        return Identity(id, root, principal, scopes, context or {}, user, tenant, subject)

    def save(self, policy: str, id: str, session: StoredSession) -> None:
        """Add a session, or replace its context. Nothing else of a session can change."""
        context = self._keys.seal(session.context, f"session {policy} {id}")
        scopes = dump_text(sorted(session.scopes))
        rest = (session.user, session.tenant, self._database.true_time())
        self._database.change(
            "INSERT INTO sessions (policy, id, root, principal, scopes, context, user_id, tenant, "
            "used) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (policy, id) DO UPDATE SET context = excluded.context",
            (policy, id, session.root, session.principal, scopes, context, *rest),
        )

    def progress(self, policy: str, id: str) -> Progress:
        sql = f"SELECT turn, steps, repeated, repeats FROM sessions {_WHERE}"
        rows = self._database.rows(sql, (policy, id))
        return Progress(*rows[0]) if rows else Progress(0)

    def advance(self, policy: str, id: str, progress: Progress) -> None:
        self._database.change(
            f"UPDATE sessions SET turn = ?, steps = ?, repeated = ?, repeats = ? {_WHERE}",
            (*progress, policy, id),
        )
