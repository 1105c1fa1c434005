"""Reading a SQLite store, on a connection of its own."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base.errors import StoreError
from gateway.store.database import Parameters, Snapshot
from gateway.store.dialect import SQLITE
from gateway.store.schema import MIGRATIONS

_DEFINITIONS = (
    "SELECT type, name, sql FROM sqlite_master WHERE type IN ('trigger', 'view') "
    "OR lower(tbl_name) IN ('records', 'blocks', 'meta')"
)


class SqliteSnapshot(Snapshot):
    """Text that is not UTF-8, which only tampering makes, is still read."""

    dialect = SQLITE

    def __init__(
        self,
        connect: Callable[[], sqlite3.Connection],
        failure: Callable[[sqlite3.Error], StoreError],
    ) -> None:
        self._connect, self._failure = connect, failure

    def _begin(self) -> None:
        try:
            self._connection = self._connect()
            self._connection.text_factory = lambda text: text.decode(errors="replace")
            self._connection.execute("BEGIN")
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def __exit__(self, *details: object) -> None:
        self._connection.close()

    def another(self) -> SqliteSnapshot:
        return SqliteSnapshot(self._connect, self._failure)

    def stream(self, sql: str, parameters: Parameters = ()) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close the cursor, perhaps after its connection.
            for row in self._connection.execute(sql, parameters):  # noqa: UP028
                yield row
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def altered(self) -> str | None:
        with contextlib.closing(sqlite3.connect(":memory:")) as fresh:
            fresh.executescript(";".join(MIGRATIONS))
            expected = set(fresh.execute(_DEFINITIONS))
        found = set(self.rows(_DEFINITIONS))
        for kind, name, _ in sorted(found - expected or expected - found, key=str):
            return f"{kind} `{name}`"
        return None
