"""The tables that make a call happen at most once: its state, keys, result and marks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gateway.core import wording
from gateway.core.identity import NAMED_USER, is_named_user
from gateway.core.states import CallState, check_move
from gateway.core.types import Mark, Result, StoredCall
from gateway.store.database import Database
from gateway.store.keys import Keys

_COLUMNS = ", ".join(StoredCall._fields)
_SELECT = f"SELECT {_COLUMNS} FROM calls"
_INSERT = f"INSERT INTO calls ({_COLUMNS}) VALUES ({', '.join('?' * len(StoredCall._fields))})"
_UPDATE = (
    f"UPDATE calls SET {', '.join(f'{name} = ?' for name in StoredCall._fields[1:])} "
    "WHERE id = ? AND state = ?"
)
_FEW_MARKS = 32
_SOME_MARKS = f"SELECT digest FROM marks WHERE session IN (?, ?) LIMIT {_FEW_MARKS}"


class StateChanged(Exception):
    """The call is not in the state that a move starts from. Another process has moved it."""


class Calls:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def find(self, id: str) -> StoredCall | None:
        """In a transaction, nobody else can move the call until that transaction ends."""
        self._database.lock(id)
        return next(iter(self._select("id = ?", (id,))), None)

    def running(self) -> list[StoredCall]:
        return self._select("state = 'running'", ())

    def running_near(self, policy: str, root: str, digest: str) -> list[StoredCall]:
        """Return the running calls that share this root session or this digest."""
        where = "state = 'running' AND (digest = ? OR (root = ? AND policy = ?))"
        return self._select(where, (digest, root, policy))

    def move(self, old: CallState, call: StoredCall) -> None:
        """Change the call's state from `old` to `call.state`. Raises StateChanged."""
        check_move(old, call.state)
        row = (call.id, call.state.value, *call[2:])
        if old is CallState.NEW:
            self._database.change(_INSERT, row)
        else:
            self._change_one(call.id, _UPDATE, (*row[1:], call.id, old.value))

    def remove(self, id: str, old: CallState, new: CallState) -> None:
        """Like `move` to a final state, for a call whose result nobody can come back for."""
        check_move(old, new)
        self._change_one(id, "DELETE FROM calls WHERE id = ? AND state = ?", (id, old.value))

    def save_result(self, result: Result, args: dict[str, Any] | None = None) -> None:
        sealed = self._keys.seal([*result, args], result.id)
        self._database.change("INSERT INTO results VALUES (?, ?)", (result.id, sealed))

    def result(self, call: StoredCall) -> tuple[Result, dict[str, Any] | None]:
        """Return the result of a call that has ended, and the arguments if they were kept."""
        sql = "SELECT sealed FROM results WHERE call = ?"
        for (sealed,) in self._database.rows(sql, (call.id,)):
            *fields, args = self._keys.unseal(sealed, call.id)
            return Result(*fields), args
        status: Any = call.status
        return Result(call.id, call.tool, status, wording.result_dropped(status)), None

    def under_key(self, key: str, subject: str) -> list[StoredCall]:
        """Return this subject's call under a replay key, the first, and the first not refused.

        A cache may give one key to every user. Two named users' calls never bear on each other, so
        the search for a named user stops before the other named users.
        """
        unnamed = f"AND replay_keys.subject < '{NAMED_USER}'" if is_named_user(subject) else ""
        rows = self._database.rows(
            "SELECT call FROM replay_keys WHERE key = ?1 AND subject IN (?2, "
            "(SELECT min(subject) FROM replay_keys WHERE key = ?1), "
            "(SELECT replay_keys.subject FROM replay_keys JOIN calls ON calls.id = call "
            f"WHERE key = ?1 {unnamed} AND state != 'refused' ORDER BY replay_keys.subject LIMIT 1)"
            ") ORDER BY call",
            (key, subject),
        )
        return [call for (id,) in rows if (call := self.find(id))]

    def claim_key(self, key: str, subject: str, id: str) -> None:
        self._database.change(
            "INSERT INTO replay_keys VALUES (?, ?, ?) "
            "ON CONFLICT (key, subject) DO UPDATE SET call = excluded.call",
            (key, subject, id),
        )

    def release_keys(self, id: str) -> None:
        self._database.change("DELETE FROM replay_keys WHERE call = ?", (id,))

    def marks(self, root: str, unknown_scope: str, digest_of: Callable[[], str]) -> dict[Mark, Any]:
        """Return what became of the identical calls, with the note on each mark."""
        if not self._database.in_transaction:
            # A burst of checks has a new digest each time, but can share one short list of all.
            some = self._database.recent_rows(_SOME_MARKS, (root, unknown_scope))
            if not some or (len(some) < _FEW_MARKS and (digest_of(),) not in some):
                return {}
        digest = digest_of()
        rows = self._database.rows(
            "SELECT state, note FROM marks WHERE session = ?1 AND digest = ?3 "
            "UNION ALL SELECT state, note FROM marks WHERE session = ?2 AND digest = ?3",
            (root, unknown_scope, digest),
        )
        return {mark: note and self._keys.unseal(note, digest) for mark, note in rows}

    def set_mark(self, scope: str, digest: str, mark: Mark, note: Any = None) -> None:
        self._database.change(
            "INSERT INTO marks VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (scope, digest, mark, note and self._keys.seal(note, digest)),
        )

    def clear_unknown(self, scope: str, digest: str) -> None:
        sql = "DELETE FROM marks WHERE session = ? AND digest = ? AND state = 'unknown'"
        self._database.change(sql, (scope, digest))

    def clear_rejections(self, session: str) -> None:
        sql = "DELETE FROM marks WHERE session = ? AND state = 'rejected'"
        self._database.change(sql, (session,))

    def _change_one(self, id: str, sql: str, parameters: tuple[Any, ...]) -> None:
        self._database.lock(id)
        if not self._database.changed(sql, parameters):
            raise StateChanged(id)

    def _select(self, where: str, parameters: tuple[Any, ...]) -> list[StoredCall]:
        rows = self._database.rows(f"{_SELECT} WHERE {where}", parameters)
        return [StoredCall(row[0], CallState(row[1]), *row[2:]) for row in rows]


class Claims:
    """Values under names that are keyed digests, such as the body that came with a client's key."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str) -> str | None:
        rows = self._database.rows("SELECT value FROM claims WHERE name = ?", (name,))
        return rows[0][0] if rows else None

    def put(self, name: str, value: str, policy: str = "") -> None:
        """The claim expires with this policy's `retention.replay_keys`."""
        self._database.change(
            "INSERT INTO claims VALUES (?, ?, ?, ?) "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value, made = excluded.made",
            (name, value, self._database.true_time(), policy),
        )

    def remove(self, name: str) -> None:
        self._database.change("DELETE FROM claims WHERE name = ?", (name,))

    def claim(self, name: str, value: str, policy: str = "") -> str:
        """Give the name this value unless it has one, and return the value that it has."""
        with self._database.transaction(name):
            if (earlier := self.get(name)) is not None:
                return earlier
            self.put(name, value, policy)
        return value
