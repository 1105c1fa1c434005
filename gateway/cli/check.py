"""`gateway check`: all of a policy's load errors at once, and its likely slips."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from gateway.base.text import counted
from gateway.cli.common import FINDING, JsonOption, StoreOption, print_json
from gateway.cli.dry_options import (
    FunctionsOption,
    HookOption,
    PolicyArgument,
    ServerArgument,
    ToolsOption,
    say,
    host_inputs,
    where,
)


def check_command(
    policy: PolicyArgument,
    server: ServerArgument = None,
    tools: ToolsOption = None,
    functions: FunctionsOption = None,
    hook: HookOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Report a policy's errors, and warn of what is unlikely to be meant. No tool runs."""
    from gateway.workbench.check import check_policy

    remarks = check_policy(policy, host_inputs(policy, tools, functions, server, hook, store))
    errors = sum(remark.severity == "error" for remark in remarks)
    for remark in remarks:
        if as_json:
            print_json({"file": str(policy)} | dataclasses.asdict(remark))
        else:
            severity = (remark.severity, "red" if errors else "yellow")
            text = f": {remark.message} {remark.suggestion or ''}".rstrip()
            say(where(policy, remark.line), severity, text)
    if errors and not as_json:
        say((f"{policy} does not load: {counted(errors, 'error')}.", "red"))
        if any("Gateway(functions=" in (remark.suggestion or "") for remark in remarks):
            say("If the host supplies a function, name its file with --functions.")
    elif not as_json:
        warnings = counted(len(remarks), "warning") if remarks else "no warnings"
        say((f"{policy} loads, with {warnings}.", "green"))
    raise typer.Exit(FINDING if errors or (strict and remarks) else 0)
