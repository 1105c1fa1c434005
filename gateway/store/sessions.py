"""Sessions, and how far each has got in its user turn."""

from __future__ import annotations

from typing import Any, NamedTuple

from gateway.base.jsonvalue import dump_text, load
from gateway.store.database import Database
from gateway.store.keys import Keys

_WHERE = "WHERE policy = ? AND id = ?"


class StoredSession(NamedTuple):
    root: str
    principal: str | None
    scopes: frozenset[str]
    context: dict[str, Any]


class Progress(NamedTuple):
    turn: int
    steps: int = 0
    repeated: str = ""  # a digest of the latest call and its result
    repeats: int = 0


class Sessions:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def find(self, policy: str, id: str) -> StoredSession | None:
        sql = f"SELECT root, principal, scopes, context FROM sessions {_WHERE}"
        for root, principal, scopes, sealed in self._database.rows(sql, (policy, id)):
            context = self._keys.unseal(sealed, f"session {policy} {id}")
            return StoredSession(root, principal, frozenset(load(scopes)), context)
        return None

    def save(self, policy: str, id: str, session: StoredSession) -> None:
        """Only the context of an existing session can change."""
        context = self._keys.seal(session.context, f"session {policy} {id}")
        scopes = dump_text(sorted(session.scopes))
        self._database.change(
            "INSERT INTO sessions (policy, id, root, principal, scopes, context) "
            "VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (policy, id) DO UPDATE SET context = excluded.context",
            (policy, id, session.root, session.principal, scopes, context),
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
