"""The store as it was at one moment, for readers. Writers carry on meanwhile."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, Self

from gateway.store.database import LOCK_WAIT, Database


class Snapshot:
    """A context manager. Text that is not UTF-8, which only tampering makes, is still read."""

    first: int  # the positions of the oldest and the newest record
    last: int

    def __init__(self, database: Database) -> None:
        self._database = database

    def __enter__(self) -> Self:
        try:
            self._connection = self._database._connect(LOCK_WAIT)
        except sqlite3.Error as error:
            raise self._database._failure(error) from None
        self._connection.text_factory = lambda text: text.decode(errors="replace")
        try:
            self.rows("BEGIN")
            ((self.first, self.last),) = self.rows(
                "SELECT (SELECT coalesce(min(position), 1) FROM records), "
                "(SELECT coalesce(max(position), 0) FROM records)"
            )
        except BaseException:
            self._connection.close()
            raise
        return self

    def __exit__(self, *details: object) -> None:
        self._connection.close()

    def another(self) -> Snapshot:
        """A later one, for another thread."""
        return Snapshot(self._database)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return list(self.stream(sql, parameters))

    def stream(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close the cursor, perhaps after its connection.
            for row in self._connection.execute(sql, parameters):  # noqa: UP028
                yield row
        except sqlite3.Error as error:
            raise self._database._failure(error) from None
