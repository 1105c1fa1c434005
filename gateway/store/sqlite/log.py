"""SQLite lets in one writer at a time, so all of its writers share one chain."""

from __future__ import annotations

import os
from typing import Any

from gateway.base.errors import StoreError
from gateway.store.log import NO_PREVIOUS, Log, record_hash
from gateway.store.maintenance import Maintenance
from gateway.store.sqlite.database import SqliteDatabase

# Does nothing unless the position lies past every other.
_INSERT = (
    "INSERT INTO records VALUES (max(?, (SELECT coalesce(max(position), 0) FROM records)), "
    "?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)


class SharedChain(Log):
    _database: SqliteDatabase

    def __init__(self, database: SqliteDatabase, maintenance: Maintenance) -> None:
        super().__init__(database, maintenance)
        # The newest record that this object knows of, and the database's epoch at the time.
        self._head: tuple[int, int, str, int, str] = (-1, 0, "", 0, "")

    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        database = self._database
        if not database.in_transaction:
            with database.transaction():
                return self.append(kind, call, fields)
        if not self._maintenance.due:
            self._maintenance.schedule()
        if self._head[0] == database.epoch and self._follow_head(kind, call, fields):
            return None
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
        return None

    def _follow_head(self, kind: str, call: str | None, fields: dict[str, Any]) -> bool:
        """Append after the known head. Returns false if another process has taken that place."""
        epoch, position, chain, seq, previous = self._head
        body = self._body(chain, seq + 1, previous, kind, call, fields)
        digest = record_hash(body)
        row = (position + 1, chain, seq + 1, call, digest, body.decode())
        if not self._database.changed(_INSERT, row):
            return False
        self._head = (epoch, position + 1, chain, seq + 1, digest)
        return True
