"""Appending to the audit log. audit/README.md gives the format."""

from __future__ import annotations

import hashlib
import os
import time
from datetime import UTC, datetime
from typing import Any

from gateway.base.jsonvalue import dump
from gateway.store.database import Database

RECORD_VERSION = 1
NO_PREVIOUS = "0" * 64


def new_id() -> str:
    """Sorts by time, so that indexes grow at their end. The last digits tell ids apart."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(4).hex()}"


def record_hash(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


class Log:
    """SQLite lets in one writer at a time, so all of its writers share one chain."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        """Inside a transaction. `fields` are masked already."""
        last = self._database.rows(
            "SELECT chain, seq, hash FROM records ORDER BY position DESC LIMIT 1"
        )
        chain, seq, previous = last[0] if last else (os.urandom(6).hex(), 0, NO_PREVIOUS)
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
        self._database.change(
            "INSERT INTO records (chain, seq, call, hash, body) VALUES (?, ?, ?, ?, ?)",
            (chain, seq + 1, call, record_hash(body), body.decode()),
        )

    def note_policy(self, name: str, digest: str, text: str, path: str | None) -> None:
        """Record that this policy is in force, and keep its text."""
        self._database.change(
            "INSERT INTO policies VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (digest, name, text)
        )
        self.append("policy", None, {"policy": name, "policy_digest": digest, "path": path})
