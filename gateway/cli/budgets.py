"""`gateway budgets`: each budget's limit, what is spent, and what running calls hold."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import (
    JsonOption,
    StoreOption,
    open_store,
    print_json,
    print_table,
    read_policy_file,
)


def budgets_command(
    policy: Annotated[
        Path | None, typer.Argument(help="Only this policy's budgets, unused ones too.")
    ] = None,
    store: StoreOption = None,
    session: Annotated[str | None, typer.Option(help="Of per-session budgets, only this.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show limit, spent and held for each budget's current period."""
    from gateway.api.balances import balances

    opened = open_store(store)
    file = read_policy_file(policy) if policy else None
    rows = balances(opened, file)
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
