"""`gateway test`: run a policy's `tests`, and list the rules that none reached."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.text import counted
from gateway.cli.common import FINDING, JsonOption, StoreOption, fail, print_json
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
from gateway.cli.explain import show_rules

if TYPE_CHECKING:
    from gateway.workbench.policy_tests import Report


def test_command(
    policy: PolicyArgument,
    server: ServerArgument = None,
    tools: ToolsOption = None,
    functions: FunctionsOption = None,
    hook: HookOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail on a warning, or a rule not reached.")
    ] = False,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Run the policy's tests. No tool runs, and nothing is recorded."""
    from gateway.workbench.dry import DryRuntime
    from gateway.workbench.policy_tests import run_tests

    with DryRuntime(policy, host_inputs(policy, tools, functions, server, hook, store)) as dry:
        report = run_tests(dry)
    (_print_json if as_json else _show)(policy, report)
    if not report.results:
        example = "tests: [{call: TOOL, args: {…}, expect: deny}]"
        fail(f"The policy has no tests. Add some, as in `{example}`.", FINDING)
    has_warnings = report.unreached or any(result.warnings for result in report.results)
    raise typer.Exit(FINDING if report.failed or (strict and has_warnings) else 0)


def _show(policy: Path, report: Report) -> None:
    for result in report.results:
        place = where(policy, result.line)
        if result.failure:
            say(place, ("failed", "red"), f": {result.name}")
            say(f"  {result.failure}")
            show_rules(result.rules, "  ")
        for warning in dict.fromkeys(result.warnings):
            say(place, ("warning", "yellow"), f": {warning}")
    for rule in report.unreached:
        tools = ", ".join(rule.tools[:3]) + (", …" if len(rule.tools) > 3 else "")
        say(where(policy, rule.line), ("not reached", "yellow"), f": `{rule.id}` ({tools})")
    total, failed, rules = len(report.results), len(report.failed), len(report.rules)
    reach = (
        f" {rules - len(report.unreached)} of {counted(rules, 'rule')} reached." if rules else ""
    )
    if total:
        passed = f"{total - failed} of {counted(total, 'test')} passed."
        say((passed, "red" if failed else "green"), reach)


def _print_json(policy: Path, report: Report) -> None:
    for result in report.results:
        about = {"kind": "test", "file": str(policy), "line": result.line, "name": result.name}
        ending = {"passed": not result.failure, "failure": result.failure}
        print_json(about | ending | {"warnings": result.warnings})
    for rule in report.unreached:
        place = {"kind": "unreached", "file": str(policy), "line": rule.line}
        print_json(place | {"rule": rule.id, "tools": rule.tools})
