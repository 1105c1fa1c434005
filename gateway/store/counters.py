"""How much of each budget is used."""

from __future__ import annotations

from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from gateway.base.units import EXACT
from gateway.core.types import Counter
from gateway.store.database import Database

_WHERE = "WHERE policy = ? AND budget = ? AND period = ? AND split = ?"
_SELECT_USED = f"SELECT used FROM counters {_WHERE}"
_ZERO = Decimal(0)


class Balance(NamedTuple):
    counter: Counter
    label: str
    limit: Decimal
    used: Decimal


class Counters:
    def __init__(self, database: Database) -> None:
        self._database = database

    def lock(self, counters: Iterable[Counter]) -> None:
        """In a transaction, lock all the counters that it may change before reading any."""
        self._database.lock_contended(*counters)

    def used(self, counter: Counter) -> Decimal:
        rows = self._database.recent_rows(_SELECT_USED, counter)
        return Decimal(rows[0][0]) if rows else _ZERO

    def put(
        self, counter: Counter, used: Decimal, limit: Decimal, label: str, ends: float | None
    ) -> None:
        self._database.change(
            "INSERT INTO counters VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (policy, budget, period, split) "
            "DO UPDATE SET used = excluded.used, cap = excluded.cap, label = excluded.label",
            (*counter, str(used), str(limit), label, ends),
        )

    def add(self, counter: Counter, change: Decimal) -> None:
        used = max(EXACT.add(self.used(counter), change), _ZERO)
        self._database.change(f"UPDATE counters SET used = ? {_WHERE}", (str(used), *counter))

    def remove(self, counter: Counter) -> None:
        self._database.change(f"DELETE FROM counters {_WHERE}", counter)

    def current(self) -> list[Balance]:
        rows = self._database.rows(
            "SELECT policy, budget, period, split, label, cap, used FROM counters "
            "WHERE ends IS NULL OR ends > ? ORDER BY policy, budget, period, label",
            (self._database.now(),),
        )
        return [Balance(r[:4], r[4], Decimal(r[5]), Decimal(r[6])) for r in rows]
