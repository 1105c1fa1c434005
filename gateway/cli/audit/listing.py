"""`list` and `tail`."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from gateway.base.text import shorten
from gateway.cli.audit import options
from gateway.cli.audit.display import as_typed, local, progress, say
from gateway.cli.common import (
    STATUS_COLOURS,
    JsonOption,
    StoreOption,
    open_store,
    print_json,
    print_table,
)

_SHOWN_BY_DEFAULT = 50
_POLL = 0.2
_HEADINGS = ("ID", "TIME", "STATUS", "CALL")


def list_command(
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
    status: options.Status = None,
    rule: options.Rule = None,
    text: options.Text = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Only the newest. Default: 50, or all with --json."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List calls, oldest first."""
    from gateway.audit.calls import calls

    opened = open_store(store)
    only = options.filter_of(opened, context.params)
    if as_json and last is None:
        with progress("Searching", printing=True) as shown:
            for call in calls(opened, only, progress=shown):
                print_json(call)
        return
    most = last or _SHOWN_BY_DEFAULT
    with progress("Searching") as shown:
        newest = calls(opened, only, newest_first=True, progress=shown)
        found = list(itertools.islice(newest, most + (not as_json)))
    if as_json:
        for call in reversed(found):
            print_json(call)
        return
    print_calls(reversed(found[:most]))
    if len(found) > most:
        print(f"Earlier calls are not shown. Ask for more than {most} with --last.")


def print_calls(calls: Iterable[dict[str, Any]]) -> None:
    """Print a table, with a column for the user if any call has a user or a tenant."""
    rows = [(*_row(call), _whose(call)) for call in calls]
    if not rows:
        print("No calls.")
    elif any(row[-1] for row in rows):
        headings = (*_HEADINGS[:-1], "USER", _HEADINGS[-1])
        print_table(headings, [(*start, whose, call) for *start, call, whose in rows])
    else:
        print_table(_HEADINGS, [row[:-1] for row in rows])


def tail_command(
    context: typer.Context,
    store: StoreOption = None,
    session: options.Session = None,
    user: options.User = None,
    tenant: options.Tenant = None,
    policy: options.Policy = None,
    principal: options.Principal = None,
    tool: options.Tool = None,
    status: options.Status = None,
    rule: options.Rule = None,
    text: options.Text = None,
    last: Annotated[int, typer.Option(min=0, metavar="N", help="Start with this many.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """Follow calls as they happen, until Ctrl-C."""
    from gateway.audit.calls import summary
    from gateway.audit.search import Search
    from gateway.store.database import LogPruned

    opened = open_store(store)
    only = options.filter_of(opened, context.params)
    seen = None
    if not as_json:
        _print_row(_HEADINGS)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            # After a pruning, the next pass reads the same records again.
            with contextlib.suppress(LogPruned), opened.snapshot() as snapshot:
                search = Search(snapshot)
                found = search.candidates(only, True) if seen is None else search.changed(seen)
                summaries = ((summary(opened, records), records) for records in found)
                matches: Iterable[Any] = (
                    call for call, records in summaries if only.admits(call, records)
                )
                if seen is None:
                    matches = reversed(list(itertools.islice(matches, last)))
                for call in list(matches):
                    print_json(call) if as_json else _print_row(_row(call))
                seen = snapshot.last
            sys.stdout.flush()
            time.sleep(_POLL)


def _row(call: dict[str, Any]) -> tuple[str, ...]:
    when = local(call["time"], "%m-%d %H:%M:%S")
    return str(call["id"])[-8:], when, str(call["status"]), as_typed(call)


def _whose(call: dict[str, Any]) -> str:
    tenant, user = call.get("tenant"), shorten(str(call.get("user") or ""), 24)
    return f"{shorten(str(tenant), 16)}/{user}" if tenant else user


def _print_row(row: tuple[str, ...]) -> None:
    id, when, status, call = row
    style = "bold" if row is _HEADINGS else STATUS_COLOURS.get(status, "red")
    say(f"{id:<8}  {when:<14}  {status:<11}  {call}", style=style, cut=True)
