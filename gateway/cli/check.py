"""`gateway check` finds a policy's mistakes, and `gateway schema` lets an editor find some."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from gateway.base.text import counted, json_text
from gateway.cli.common import FINDING, JsonOption, StoreOption, print_json
from gateway.cli.dry_options import (
    FunctionsOption,
    HookOption,
    PolicyArgument,
    ServerArgument,
    ToolsOption,
    host_inputs,
    say,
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

    issues = check_policy(policy, host_inputs(policy, tools, functions, server, hook, store))
    errors = sum(issue.severity == "error" for issue in issues)
    for issue in issues:
        if as_json:
            print_json({"file": str(policy)} | dataclasses.asdict(issue))
        else:
            severity = (issue.severity, "red" if errors else "yellow")
            text = f": {issue.message} {issue.suggestion or ''}".rstrip()
            say(where(policy, issue.line), severity, text)
    if errors and not as_json:
        say((f"{policy} does not load: {counted(errors, 'error')}.", "red"))
        if any("Gateway(functions=" in (issue.suggestion or "") for issue in issues):
            say("If the host supplies a function, name its file with --functions.")
    elif not as_json:
        warnings = counted(len(issues), "warning") if issues else "no warnings"
        say((f"{policy} loads, with {warnings}.", "green"))
    raise typer.Exit(FINDING if errors or (strict and issues) else 0)


def schema_command() -> None:
    """Print the JSON Schema of the policy format."""
    from gateway.policy.model import PolicyFile

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json_text(dialect | PolicyFile.model_json_schema(), 2))
