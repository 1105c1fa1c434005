"""Appending to the audit log. audit/README.md gives the format."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from abc import ABC, abstractmethod
from typing import Any

from gateway.base.jsonvalue import dump
from gateway.store.database import Database

RECORD_VERSION = 1
NO_PREVIOUS = "0" * 64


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


class Log(ABC):
    _database: Database

    @abstractmethod
    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        """As part of the transaction in hand, or else by itself. `fields` are masked already."""

    def _body(
        self, chain: str, seq: int, prev: str, kind: str, call: str | None, fields: dict[str, Any]
    ) -> bytes:
        return dump(
            {
                "v": RECORD_VERSION,
                "chain": chain,
                "seq": seq,
                "prev": prev,
                "time": timestamp(self._database.true_time()),
                "kind": kind,
                "call": call,
                **fields,
            }
        )

    def note_policy(self, name: str, digest: str, text: str, path: str | None) -> None:
        """This policy is in force. Its first record holds its text."""
        fields = {"policy": name, "policy_digest": digest, "path": path}
        with self._database.transaction():
            sql = "INSERT INTO policies VALUES (?) ON CONFLICT DO NOTHING"
            is_new = self._database.changed(sql, (digest,))
            self.append("policy", None, fields | {"text": text} if is_new else fields)
