"""Approval requests and standing grants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gateway.store.database import Database
from gateway.store.keys import Keys

_OPEN = "sealed IS NOT NULL AND state = 'open'"
_TO_COLLECT = 3600  # an answer waits at least so many seconds for its caller


class StoredRequest(NamedTuple):
    id: str
    policy: str
    session: str
    state: str  # open, then approved, rejected or expired
    expires: float  # for an answer to come and then, once one has, for the caller to come back
    answered_by: str | None
    details: Any  # None once the call has started or ended, which makes an approval single-use
    answer: Any


class Requests:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def open(self, id: str, policy: str, digest: str, expires: float, details: Any) -> None:
        """A call that must be asked about again keeps its id, and loses its answer."""
        sealed = self._keys.seal(details, f"request {id}")
        self._database.change(
            "INSERT INTO requests VALUES (?, ?, ?, ?, 'open', ?, NULL, NULL, ?) "
            "ON CONFLICT (id) DO UPDATE SET state = 'open', expires = excluded.expires, "
            "sealed = excluded.sealed, answered_by = NULL, answer = NULL",
            (id, policy, details["session"], digest, expires, sealed),
        )
        self._database.notify()

    def find(self, id: str) -> StoredRequest | None:
        return next(iter(self._select("id = ?", (id,))), None)

    def ending_with(self, digits: str) -> list[StoredRequest]:
        where = "sealed IS NOT NULL AND substr(id, length(id) + 1 - ?) = ?"
        return self._select(where, (len(digits), digits))

    def identical(self, digest: str) -> list[StoredRequest]:
        where = "digest = ? AND sealed IS NOT NULL AND expires > ? AND state != 'expired'"
        return self._select(where, (digest, self._database.now()))

    def waiting(self, policy: str | None) -> list[StoredRequest]:
        return self._select(
            f"{_OPEN} AND expires > ? AND policy = coalesce(?, policy)",
            (self._database.now(), policy),
        )

    def waiting_ids(self, policy: str) -> list[str]:
        """Of `waiting`, with nothing unsealed."""
        sql = f"SELECT id FROM requests WHERE {_OPEN} AND expires > ? AND policy = ?"
        return sorted(id for (id,) in self._database.rows(sql, (self._database.now(), policy)))

    def overdue(self) -> Iterator[StoredRequest]:
        """Answered or not. One at a time, since each can be large."""
        where, now = "sealed IS NOT NULL AND expires <= ?", self._database.now()
        for (id,) in self._database.rows(f"SELECT id FROM requests WHERE {where}", (now,)):
            yield from self._select(f"id = ? AND {where}", (id, now))

    def live_ids(self, policy: str) -> list[str]:
        """Answered or not, of those whose calls have neither started nor ended."""
        sql = "SELECT id FROM requests WHERE sealed IS NOT NULL AND policy = ?"
        return [id for (id,) in self._database.rows(sql, (policy,))]

    def is_open(self, id: str) -> bool:
        sql = "SELECT 1 FROM requests WHERE id = ? AND state = 'open' AND expires > ?"
        return bool(self._database.rows(sql, (id, self._database.now())))

    def answer(self, id: str, state: str, by: str, answer: Any) -> None:
        sealed, until = self._keys.seal(answer, f"answer {id}"), self._database.now() + _TO_COLLECT
        self._database.change(
            "UPDATE requests SET state = ?, answered_by = ?, answer = ?, "
            "expires = CASE WHEN expires > ? THEN expires ELSE ? END WHERE id = ?",
            (state, by, sealed, until, until, id),
        )
        self._database.notify()

    def note(self, id: str, answer: Any) -> None:
        """Keep an answer that does not settle the request."""
        sealed = self._keys.seal(answer, f"answer {id}")
        self._database.change("UPDATE requests SET answer = ? WHERE id = ?", (sealed, id))
        self._database.notify()

    def close(self, id: str) -> None:
        self._database.change(
            "UPDATE requests SET sealed = NULL, answer = NULL, "
            "state = CASE state WHEN 'open' THEN 'expired' ELSE state END WHERE id = ?",
            (id,),
        )
        self._database.notify()

    def _select(self, where: str, parameters: tuple[Any, ...]) -> list[StoredRequest]:
        rows = self._database.select_for_update(
            "SELECT id, policy, session, state, expires, answered_by, sealed, answer FROM requests "
            f"WHERE {where}",
            parameters,
        )
        return [
            StoredRequest._make(
                (
                    *row[:6],
                    row[6] and self._keys.unseal(row[6], f"request {row[0]}"),
                    row[7] and self._keys.unseal(row[7], f"answer {row[0]}"),
                )
            )
            for row in sorted(rows)
        ]


class ApprovalGrants:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def add(self, grant: dict[str, Any]) -> None:
        columns = [grant[name] for name in ("id", "policy", "tool", "session", "expires")]
        sealed = self._keys.seal(grant, f"grant {grant['id']}")
        self._database.change("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?)", (*columns, sealed))

    def for_call(self, policy: str, tool: str, session: str) -> list[dict[str, Any]]:
        where = "policy = ? AND tool = ? AND coalesce(session, ?) = ?"
        return self._select(where, (policy, tool, session, session))

    def standing(self, policy: str | None) -> list[dict[str, Any]]:
        return self._select("policy = coalesce(?, policy)", (policy,))

    def remove(self, id: str) -> None:
        self._database.change("DELETE FROM grants WHERE id = ?", (id,))

    def forget_expired(self) -> None:
        self._database.change("DELETE FROM grants WHERE expires <= ?", (self._database.now(),))

    def _select(self, where: str, parameters: tuple[Any, ...]) -> list[dict[str, Any]]:
        rows = self._database.rows(
            f"SELECT id, sealed FROM grants WHERE {where} AND (expires IS NULL OR expires > ?) "
            "ORDER BY id",
            (*parameters, self._database.now()),
        )
        return [self._keys.unseal(sealed, f"grant {id}") for id, sealed in rows]
