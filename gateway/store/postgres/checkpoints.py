"""Checkpoints in a table. They tie the chains together, so a missing chain is noticed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from gateway.base.jsonvalue import load
from gateway.store.checkpoints import Checkpoint
from gateway.store.postgres.database import PostgresDatabase
from gateway.store.postgres.placing import placing


class CheckpointTable:
    name, if_missing = "the table `checkpoints`", "Restore the table `checkpoints`"

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._remembered: Checkpoint | None = None

    def exist(self) -> bool:
        return bool(self._database.rows("SELECT 1 FROM checkpoints LIMIT 1"))

    @contextlib.contextmanager
    def reading(self) -> Iterator[Iterator[Checkpoint]]:
        with self._database.snapshot().another() as snapshot:
            yield _parsed(snapshot.stream("SELECT line FROM checkpoints ORDER BY records"))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._database.transaction():
            for statement in placing(self._database.target):
                self._database.change(*statement)
            yield
            newest = self._stored_newest()
        self._remembered = newest

    def newest(self) -> Checkpoint | None:
        """If the table has been cut back, a running gateway puts back the last that it saw."""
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
        return next(_parsed(rows), None)


def _parsed(rows: Iterable[Any]) -> Iterator[Checkpoint]:
    for (line,) in rows:
        try:
            checkpoint = Checkpoint.of(load(line))
        except ValueError:
            continue  # whoever could spoil it could as well remove it
        yield checkpoint
