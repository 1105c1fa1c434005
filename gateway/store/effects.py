"""What makes calls happen at most once: running work, marks and stored results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from gateway.store.database import Database
from gateway.store.keys import Keys

Mark = Literal["succeeded", "rejected", "unknown"]

_FEW = 32
_SOME_MARKS = f"SELECT digest FROM marks WHERE session IN (?, '') LIMIT {_FEW}"


class Running(NamedTuple):
    call: str
    owner: str
    policy: str
    session: str
    tool: str
    effect: str  # a tool's effect, or "model"
    digest: str
    origin: str  # its idempotency key
    deadline: float
    held: str  # JSON: each counter's four fields, then the amount
    root: str = ""
    stale: str = "{}"  # JSON: the `facts` and the sealed `counts` in doubt if it is never settled


class Replay(NamedTuple):
    call: str
    result: Any  # None until the call has ended


class Effects:
    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def start(self, work: Running) -> None:
        self._database.change(
            "INSERT INTO running VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", work
        )

    def stop(self, call: str) -> bool:
        """False if another process has given it up for dead, and settled it."""
        self._database.lock(call)
        return self._database.changed("DELETE FROM running WHERE call = ?", (call,)) > 0

    def running(self) -> list[Running]:
        return [Running(*row) for row in self._database.rows("SELECT * FROM running")]

    def related(self, call: str, policy: str, root: str, digest: str) -> list[Running]:
        """Running work that this call might have to wait for."""
        rows = self._database.rows(
            "SELECT * FROM running WHERE call = ? OR digest = ? OR (policy = ? AND root = ?)",
            (call, digest, policy, root),
        )
        return [Running(*row) for row in rows]

    def marks(self, session: str, digest_of: Callable[[], str]) -> dict[Mark, Any]:
        if not self._database.in_transaction:
            # A burst of checks has a new digest each time, but can share a short list of all.
            some = self._database.recent_rows(_SOME_MARKS, (session,))
            if not some or (len(some) < _FEW and (digest_of(),) not in some):
                return {}
        digest = digest_of()
        rows = self._database.rows(
            "SELECT state, note FROM marks WHERE session = ?1 AND digest = ?2 "
            "UNION ALL SELECT state, note FROM marks WHERE session = '' AND digest = ?2",
            (session, digest),
        )
        return {state: note and self._keys.unseal(note, digest) for state, note in rows}

    def mark(self, session: str, digest: str, state: Mark, note: Any = None) -> None:
        self._database.change(
            "INSERT INTO marks VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (session, digest, state, note and self._keys.seal(note, digest)),
        )

    def clear_unknown(self, digest: str) -> None:
        self._database.change("DELETE FROM marks WHERE session = '' AND digest = ?", (digest,))

    def clear_rejections(self, session: str) -> None:
        sql = "DELETE FROM marks WHERE session = ? AND state = 'rejected'"
        self._database.change(sql, (session,))

    def recall(self, key: str) -> Replay | None:
        """In a transaction, a call that has not ended can't end before the transaction does."""
        replay = self._replay(key)
        if replay is None or replay.result is not None:
            return replay
        self._database.lock(replay.call)
        return self._replay(key)

    def _replay(self, key: str) -> Replay | None:
        sql = "SELECT call, sealed FROM replays WHERE key = ?"
        for call, sealed in self._database.rows(sql, (key,)):
            return Replay(call, sealed and self._keys.unseal(sealed, call))
        return None

    def expect(self, key: str, call: str) -> None:
        """Whoever comes with this key gets that call's result."""
        self._database.change(
            "INSERT INTO replays VALUES (?, ?, NULL) "
            "ON CONFLICT (key) DO UPDATE SET call = excluded.call, sealed = NULL",
            (key, call),
        )

    def remember(self, call: str, result: Any) -> None:
        self._database.change(
            "UPDATE replays SET sealed = ? WHERE call = ? AND sealed IS NULL",
            (self._keys.seal(result, call), call),
        )

    def forget(self, key: str) -> None:
        self._database.change("DELETE FROM replays WHERE key = ?", (key,))
