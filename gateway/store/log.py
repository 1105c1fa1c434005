"""Appending to the audit log. audit/README.md gives the format."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import dump
from gateway.store.database import Database
from gateway.store.schema import SET_META
from gateway.store.truncation import LONGEST_FIELD, cut_fields

if TYPE_CHECKING:
    from gateway.store.maintenance import Maintenance

RECORD_VERSION = 1
NO_PREVIOUS = "0" * 64


def new_id() -> str:
    """Sorts by time. The last digits tell ids apart."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(4).hex()}"


def time_of(id: str) -> float:
    return int(id[:13], 16) / 1e6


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

    def __init__(self, database: Database, maintenance: Maintenance) -> None:
        self._database, self._maintenance = database, maintenance

    @abstractmethod
    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        """As part of the transaction in hand, or else by itself. `fields` are masked already."""

    def _body(
        self, chain: str, seq: int, prev: str, kind: str, call: str | None, fields: dict[str, Any]
    ) -> bytes:
        header = {
            "v": RECORD_VERSION,
            "chain": chain,
            "seq": seq,
            "prev": prev,
            "time": timestamp(self._database.true_time()),
            "kind": kind,
            "call": call,
        }
        body = dump(header | fields)
        # A policy's text stays whole: it is the operator's own, and is recorded only once.
        if len(body) <= LONGEST_FIELD or kind == "policy":
            return body
        return dump(header | cut_fields(fields, self._maintenance.keys().digest))

    def retention(self, policy: str) -> float | None:
        """Return for how many seconds a policy keeps its records, or None if it keeps them all."""
        sql = "SELECT value FROM meta WHERE name = ?"
        rows = self._database.rows(sql, (f"log retention {policy}",))
        return float(rows[0][0]) or None if rows else None

    def set_retention(self, policy: str, seconds: float | None) -> None:
        """Tell the gateways of all policies, since pruning removes their records together."""
        if seconds != self.retention(policy):
            with self._database.transaction():
                self._database.change(SET_META, (f"log retention {policy}", str(seconds or 0)))

    def note_policy(self, name: str, digest: str, text: str, path: str | None) -> None:
        """This policy is in force. Its first record holds its text."""
        fields = {"policy": name, "policy_digest": digest, "path": path}
        with self._database.transaction():
            sql = "INSERT INTO policies VALUES (?) ON CONFLICT DO NOTHING"
            is_new = self._database.changed(sql, (digest,))
            self.append("policy", None, fields | {"text": text} if is_new else fields)
