"""Each budget's limit, what is spent, and what running calls hold."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from gateway.base.units import EXACT, amount_text
from gateway.core.types import Counter
from gateway.policy.model import PolicyFile
from gateway.runtime import budgets
from gateway.store import Store


def balances(store: Store, file: PolicyFile | None = None) -> list[dict[str, Any]]:
    """Return this period's balance of every budget in use, or of each budget in one policy."""
    rows = list(_in_use(store))
    return rows if file is None else _under(file, rows, store.now())


def _in_use(store: Store) -> Iterator[dict[str, Any]]:
    held: dict[Counter, Decimal] = {}
    for call in store.calls.running():
        # What a dead process had reserved is spent, since its tool may have run.
        if not store.liveness.is_dead(call.process):
            for counter, amount in budgets.reserved_amounts(call.reserved).items():
                held[counter] = EXACT.add(held.get(counter, 0), amount)
    for counter, label, limit, used in store.counters.current():
        policy, budget, period, _ = counter
        if budget != budgets.CALLS:
            holding = held.get(counter, Decimal(0))
            session = period.partition(budgets.SESSION_PERIOD)[2]
            yield {
                "policy": policy,
                "budget": budget,
                "period": period,
                "session": session or None,
                "by": label or None,
                **_amounts(limit, EXACT.subtract(used, holding), holding),
            }


def _under(file: PolicyFile, rows: list[dict[str, Any]], now: float) -> list[dict[str, Any]]:
    """Return the rows of the policy's own budgets, under the limits that its file states."""
    shown = []
    for name, budget in file.budgets.items():
        period = "each session"
        if budget.per != "session":
            zone = ZoneInfo(budget.timezone) if budget.timezone else UTC
            period = budgets.window(budget.per, zone, now)[0]
        used = [
            row
            for row in rows
            if (row["policy"], row["budget"]) == (file.name, name)
            and (row["period"] == period or (row["session"] and budget.per == "session"))
        ]
        unused = {"policy": file.name, "budget": name, "period": period, "session": None}
        unused |= {"by": None, "limit": None, "spent": "0", "held": "0", "left": None}
        for row in used or [unused]:
            if isinstance(budget.limit, Decimal):
                row |= _amounts(budget.limit, Decimal(row["spent"]), Decimal(row["held"]))
            shown.append(row)
    return shown


def _amounts(limit: Decimal, spent: Decimal, held: Decimal) -> dict[str, Any]:
    left = max(EXACT.subtract(limit, EXACT.add(spent, held)), Decimal(0))
    figures = {"limit": limit, "spent": spent, "held": held, "left": left}
    return {name: amount_text(figure) for name, figure in figures.items()}
