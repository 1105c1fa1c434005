"""`gateway learn`: a tighter policy, drafted from the log and printed as a diff."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated

import typer

from gateway.base.text import counted
from gateway.cli.audit import options
from gateway.cli.common import JsonOption, StoreOption, print_json
from gateway.cli.dry_options import (
    HookOption,
    PolicyArgument,
    ServerArgument,
    ToolsOption,
    host_inputs,
    say,
)
from gateway.cli.replay import LoggedAs, open_log

_COLOURS = {"+": "green", "-": "red", "@": "bold"}


def learn_command(
    policy: PolicyArgument,
    server: ServerArgument = None,
    since: options.Since = None,
    until: options.Until = None,
    approvals: Annotated[
        int, typer.Option(min=1, help="How many approvals, with no objection, make an allow rule.")
    ] = 5,
    logged_as: LoggedAs = None,
    tools: ToolsOption = None,
    hook: HookOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Draft a least-privilege policy from the log. It prints a diff, and changes nothing."""
    from gateway.workbench.learn import learn
    from gateway.workbench.yaml_writer import diff

    inputs = host_inputs(policy, tools, None, server, hook, store)
    with open_log(policy, logged_as, store) as (source, log):
        learned = learn(
            policy,
            log,
            inputs,
            options.filter_of(source, {"since": since, "until": until}),
            approvals,
        )
    patch = diff(policy, learned.before, learned.draft)
    if as_json:
        print_json({"diff": patch, "policy": learned.policy, "notes": learned.notes})
    elif sys.stdout.isatty():
        for line in patch.splitlines():
            say((line, _COLOURS.get(line[:1], "")))
    else:
        sys.stdout.buffer.write(patch.encode())  # byte for byte, or it would not apply
        sys.stdout.flush()
    with contextlib.redirect_stdout(sys.stderr):
        for note in learned.notes:
            say(note)
        basis = f"{counted(learned.calls, 'call')} to {counted(learned.tools, 'tool')}"
        ending = "Nothing was changed." if patch else "The policy needs no change."
        say(f"Learnt from {basis}. {ending}")
