"""Appending to the audit log. audit/README.md gives the format."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from typing import TYPE_CHECKING, Any

from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump
from gateway.store.database import Database

if TYPE_CHECKING:
    from gateway.store.upkeep import Upkeep

RECORD_VERSION = 1
NO_PREVIOUS = "0" * 64

# Does nothing unless the position lies past every other.
_INSERT = (
    "INSERT INTO records VALUES (max(?, (SELECT coalesce(max(position), 0) FROM records)), "
    "?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)


def new_id() -> str:
    """Sorts by time. The last digits tell ids apart."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(4).hex()}"


def is_id(text: str) -> bool:
    return len(text) == 21


def first_id_at(seconds: float) -> str:
    """Every id that was made before this moment sorts before it."""
    return f"{max(int(seconds * 1e6), 0):013x}"


def record_hash(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def timestamp(seconds: float) -> str:
    return f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1e6):06d}+00:00"


@functools.lru_cache(maxsize=2)
def _whole_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class Log:
    """SQLite lets in one writer at a time, so all of its writers share one chain."""

    def __init__(self, database: Database, upkeep: Upkeep) -> None:
        self._database, self._upkeep = database, upkeep
        # The newest record that this object knows of, and the database's epoch at the time.
        self._head: tuple[int, int, str, int, str] = (-1, 0, "", 0, "")

    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        """As part of the transaction in hand, or else by itself. `fields` are masked already."""
        database = self._database
        with database.lock:
            if not self._upkeep.due:
                self._upkeep.schedule()
            if self._head[0] == database.epoch and self._follow_head(kind, call, fields):
                return
            with database.transaction():
                last = database.rows(
                    "SELECT position, chain, seq, hash FROM records ORDER BY position DESC LIMIT 1"
                )
                head = last[0] if last else (0, os.urandom(6).hex(), 0, NO_PREVIOUS)
                self._head = (database.epoch, head[0], head[1], head[2], head[3])
                if not self._follow_head(kind, call, fields):
                    raise StoreError(
                        f"The store {database.path} dropped a record, so it was altered. "
                        "Run `gateway audit verify`."
                    )

    def _follow_head(self, kind: str, call: str | None, fields: dict[str, Any]) -> bool:
        """False if another writer has taken that place."""
        epoch, position, chain, seq, previous = self._head
        body = dump(
            {
                "v": RECORD_VERSION,
                "chain": chain,
                "seq": seq + 1,
                "prev": previous,
                "time": timestamp(time.time()),
                "kind": kind,
                "call": call,
                **fields,
            }
        )
        digest = record_hash(body)
        row = (position + 1, chain, seq + 1, call, digest, body.decode())
        if not self._database.change(_INSERT, row):
            return False
        self._head = (epoch, position + 1, chain, seq + 1, digest)
        return True

    def note_policy(self, name: str, digest: str, text: str, path: str | None) -> None:
        """In a transaction: this policy is in force. Its first record holds its text."""
        fields = {"policy": name, "policy_digest": digest, "path": path}
        if self._database.rows("SELECT 1 FROM policies WHERE digest = ?", (digest,)):
            self.append("policy", None, fields)
        else:
            self.keep_policy(fields | {"text": text})

    def keep_policy(self, fields: dict[str, Any]) -> None:
        self.append("policy", None, fields)
        self._database.change(
            "INSERT INTO policies VALUES (?, ?) "
            "ON CONFLICT (digest) DO UPDATE SET position = excluded.position",
            (fields["policy_digest"], self._head[1]),
        )
