"""`gateway budgets`: each budget's limit, what is spent, and what running calls hold."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import UTC
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo

import typer

from gateway.base.units import EXACT, amount_text
from gateway.cli.common import JsonOption, StoreOption, open_store, print_json, print_table

if TYPE_CHECKING:
    from gateway.policy.model import PolicyFile
    from gateway.store import Store


def budgets_command(
    policy: Annotated[
        Path | None, typer.Argument(help="Only this policy's budgets, unused ones too.")
    ] = None,
    store: StoreOption = None,
    session: Annotated[str | None, typer.Option(help="Of per-session budgets, only this.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show limit, spent and held for each budget's current period."""
    from gateway.policy import document
    from gateway.policy.reading import read_policy

    rows = list(_balances(open_store(store)))
    if policy:
        rows = _under(read_policy(document.from_file(policy.absolute(), str(policy))), rows)
    rows = [row for row in rows if session is None or row["session"] in (None, session)]
    if as_json:
        for row in rows:
            print_json(row)
    elif not rows:
        print("Nothing has drawn on a budget in its current period.")
    else:
        columns = ("policy", "budget", "limit", "spent", "held", "left")
        print_table(
            (*map(str.upper, columns), "PERIOD"),
            [
                (
                    *(row[key] or "-" for key in columns),
                    row["period"] + (f", for {row['by']}" if row["by"] else ""),
                )
                for row in rows
            ],
        )


def _balances(store: Store) -> Iterator[dict[str, Any]]:
    from gateway.pipeline import budgets, recovery
    from gateway.store.counters import Counter

    held: dict[Counter, Decimal] = {}
    for work in store.effects.running():
        # What a dead process held is spent, since its tool may have run.
        if not recovery.is_orphan(store, work):
            for counter, amount in budgets.held_amounts(work.held).items():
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


def _under(file: PolicyFile, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The policy's own budgets, under the limits that it states now."""
    from gateway.pipeline.budgets import window

    shown = []
    for name, budget in file.budgets.items():
        period = "each session"
        if budget.per != "session":
            zone = ZoneInfo(budget.timezone) if budget.timezone else UTC
            period = window(budget.per, zone, time.time())[0]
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
