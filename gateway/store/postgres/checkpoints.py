"""Checkpoints in a table. They tie the chains together, so a missing chain is noticed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gateway.store.checkpoints import Checkpoint, parse_checkpoints
from gateway.store.database import BATCH, Snapshot
from gateway.store.postgres.database import PostgresDatabase
from gateway.store.postgres.schema import assign_positions


class CheckpointTable:
    name, if_missing = "the table `checkpoints`", "Restore the table `checkpoints`"

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._remembered: Checkpoint | None = None

    def exist(self) -> bool:
        return bool(self._database.rows("SELECT 1 FROM checkpoints LIMIT 1"))

    @contextlib.contextmanager
    def reading(self, snapshot: Snapshot) -> Iterator[Iterator[Checkpoint]]:
        newest = snapshot.rows("SELECT records, line FROM checkpoints ORDER BY 1 DESC LIMIT 1")
        yield parse_checkpoints(_lines_up_to(snapshot, *newest[0]) if newest else ())

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._database.transaction():
            for statement in assign_positions(self._database.target):
                self._database.change(*statement)
            yield
            newest = self._stored_newest()
        self._remembered = newest

    def newest(self) -> Checkpoint | None:
        """Return the newest checkpoint. If the table was cut back, restore the last one seen."""
        stored, remembered = self._stored_newest(), self._remembered
        if remembered and (stored is None or stored.records < remembered.records):
            self.add(remembered)
            return remembered
        return stored

    def add(self, checkpoint: Checkpoint) -> None:
        row = (checkpoint.records, checkpoint.line.decode().rstrip())
        self._database.change("INSERT INTO checkpoints VALUES (?, ?) ON CONFLICT DO NOTHING", row)

    def drop_before(self, records: int) -> None:
        self._database.change("DELETE FROM checkpoints WHERE records < ?", (records,))

    def _stored_newest(self) -> Checkpoint | None:
        rows = self._database.rows("SELECT line FROM checkpoints ORDER BY records DESC LIMIT 1")
        return next(parse_checkpoints(line for (line,) in rows), None)


def _lines_up_to(snapshot: Snapshot, newest: int, newest_line: str) -> Iterator[str]:
    sql = "SELECT records, line FROM checkpoints WHERE records > ? AND records < ? ORDER BY 1"
    after = -1
    while rows := snapshot.query(f"{sql} LIMIT {BATCH}", (after, newest)):
        yield from (line for _, line in rows)
        after = rows[-1][0]
    yield newest_line
