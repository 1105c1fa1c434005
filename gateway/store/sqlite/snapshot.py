"""Reading a SQLite store, on a connection of its own."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Callable
from typing import Any

from gateway.base.errors import StoreError
from gateway.store.database import Parameters, Snapshot
from gateway.store.dialect import SQLITE
from gateway.store.schema import VERSION_1

_DEFINITIONS = (
    "SELECT type, name, sql FROM sqlite_master WHERE type IN ('trigger', 'view') "
    "OR lower(tbl_name) IN ('records', 'blocks', 'meta')"
)


class SqliteSnapshot(Snapshot):
    """Also reads text that is not UTF-8, so that verification can report the tampering."""

    dialect = SQLITE

    def __init__(
        self,
        connect: Callable[[], sqlite3.Connection],
        failure: Callable[[sqlite3.Error], StoreError],
    ) -> None:
        self._connect, self._failure = connect, failure

    def _open(self) -> None:
        try:
            self._connection = self._connect()
            self._connection.text_factory = lambda text: text.decode(errors="replace")
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def __exit__(self, *details: object) -> None:
        self._connection.close()

    def another(self) -> SqliteSnapshot:
        return SqliteSnapshot(self._connect, self._failure)

    def query(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def altered(self) -> str | None:
        with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
            fresh.executescript(VERSION_1)
            expected = set(fresh.execute(_DEFINITIONS))
        found = set(self.query(_DEFINITIONS))
        for kind, name, _ in sorted(found - expected or expected - found, key=str):
            return f"{kind} `{name}`"
        return None
