"""`gateway replay`: what a policy would have made of the calls in the log."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.text import counted
from gateway.cli.audit import display, options
from gateway.cli.common import (
    FINDING,
    JsonOption,
    StoreOption,
    open_store,
    print_json,
    read_policy_file,
)
from gateway.cli.dry_options import (
    HookOption,
    PolicyArgument,
    ServerArgument,
    ToolsOption,
    host_inputs,
    say,
)

if TYPE_CHECKING:
    from gateway.store import Store
    from gateway.workbench.replay import Finding, Replay
    from gateway.workbench.replay_log import PolicyLog

LoggedAs = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The name that the calls are under. Default: the policy's."),
]

_COLOURS = {"allow": "green", "ask": "yellow", "deny": "red", "withhold": "red"}


def replay_command(
    context: typer.Context,
    policy: PolicyArgument,
    server: ServerArgument = None,
    since: options.Since = None,
    until: options.Until = None,
    session: options.Session = None,
    user: options.User = None,
    tenant: options.Tenant = None,
    tool: options.Tool = None,
    logged_as: LoggedAs = None,
    tools: ToolsOption = None,
    hook: HookOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """List the logged calls whose verdict this policy would change. No tool runs."""
    from gateway.workbench.replay import Replay
    from gateway.workbench.replay_setup import replay_setup

    inputs = host_inputs(policy, tools, None, server, hook, store)
    changes: Counter[str] = Counter()
    with open_log(policy, logged_as, store) as (source, log):
        only = options.filter_of(source, context.params | {"policy": None})
        with replay_setup(policy, log, inputs) as setup:
            replay = Replay(setup, only)
            for finding in replay.findings():
                changes[f"{finding.was} → {finding.now}"] += finding.now is not None
                print_json(dataclasses.asdict(finding)) if as_json else _show(finding)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        _sum_up(replay, +changes)
        if guessed := sorted(log.fields.keys() & setup.undefined):
            say(f"Not checked: the own schemas of {', '.join(guessed)}. Pass them with --tools.")
    raise typer.Exit(FINDING if replay.changed or replay.unsure else 0)


@contextlib.contextmanager
def open_log(
    policy: Path, name: str | None, location: str | None
) -> Iterator[tuple[Store, PolicyLog]]:
    from gateway.workbench.replay_log import PolicyLog

    name = name or read_policy_file(policy).name
    with contextlib.closing(open_store(location)) as store, store.snapshot() as snapshot:
        yield store, PolicyLog(store, snapshot, name)


def _show(finding: Finding) -> None:
    when = display.local(finding.time, "%Y-%m-%d %H:%M:%S")
    now = (finding.now or "can't tell", _COLOURS.get(finding.now or "", "bold"))
    call = display.as_typed({"tool": finding.tool, "args": finding.args})
    say(f"{when}  {finding.id[-8:]}  {finding.was} → ", now, f"  {call}")
    if finding.now is None:
        say(f"    {finding.reason}")
    elif finding.rule:
        say(f"    `{finding.rule}`", f": {finding.reason}" if finding.reason else "")
    elif finding.was_rule:
        say(f"    `{finding.was_rule}` no longer applies.")


def _sum_up(replay: Replay, changes: Counter[str]) -> None:
    kinds = ", ".join(f"{number:,} {change}" for change, number in changes.most_common())
    changed = f"{replay.changed:,} would change ({kinds})" if kinds else "no verdict would change"
    if replay.unsure:
        changed += f", and {replay.unsure:,} can't be told from the log"
    say((f"Of {counted(replay.calls, 'call')}, {changed}.", "bold"))
    if replay.passed_over:
        number = counted(replay.passed_over, "call")
        say(f"Not judged again: {number} refused before any rule, as for broken JSON.")
