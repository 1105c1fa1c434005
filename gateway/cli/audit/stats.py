"""`stats`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from gateway.base.text import counted
from gateway.cli.audit import options
from gateway.cli.audit.display import heading, local, progress, say, table
from gateway.cli.common import JsonOption, StoreOption, open_store, print_json


def stats_command(
    context: typer.Context,
    store: StoreOption = None,
    since: options.Since = None,
    until: options.Until = None,
    session: options.Session = None,
    user: options.User = None,
    tenant: options.Tenant = None,
    policy: options.Policy = None,
    principal: options.Principal = None,
    tool: options.Tool = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """Sum up refusals, approvals, spend and speed."""
    from gateway.audit.calls import calls_with_records
    from gateway.audit.stats import TABLES, Tally

    opened, tally = open_store(store), Tally()
    only = options.filter_of(opened, context.params)
    with progress("Counting") as shown:
        for call, records in calls_with_records(opened, only, progress=shown):
            tally.add(call, records)
    totals = tally.totals()
    if as_json:
        print_json(totals)
        return
    if totals["first"] is None:
        print("No calls.")
        return
    first, last = (local(totals[end], "%Y-%m-%d %H:%M") for end in ("first", "last"))
    heading(f"{counted(totals['calls'], 'call')} in {counted(totals['sessions'], 'session')}")
    say(f"{first} to {last}", "  ")
    say(", ".join(f"{number:,} {status}" for status, number in totals["statuses"].items()), "  ")
    for name, (title, numbers) in TABLES.items():
        if rows := totals[name]:
            print()
            heading(title)
            headings = [column.replace("_", " ").upper() for column in rows[0]]
            table(headings, [list(map(_cell, row.values())) for row in rows[:top]], numbers)
            if len(rows) > top:
                say(f"and {len(rows) - top:,} more (see --top)", "  ", style="dim")


def _cell(value: Any) -> Any:
    return f"{value:,.1f}" if type(value) is float else value
