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
    say,
    supplies_for,
    where,
)
from gateway.cli.explain import show_rules

if TYPE_CHECKING:
    from gateway.workbench.cases import Report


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
    from gateway.workbench.cases import run_tests
    from gateway.workbench.dry import dry_engine

    with dry_engine(policy, supplies_for(policy, tools, functions, server, hook, store)) as engine:
        report = run_tests(engine)
    (_print_json if as_json else _show)(policy, report)
    if not report.outcomes:
        example = "tests: [{call: TOOL, args: {…}, expect: deny}]"
        fail(f"The policy has no tests. Add some, as in `{example}`.", FINDING)
    doubtful = report.unreached or any(outcome.doubts for outcome in report.outcomes)
    raise typer.Exit(FINDING if report.failed or (strict and doubtful) else 0)


def _show(policy: Path, report: Report) -> None:
    for outcome in report.outcomes:
        place = where(policy, outcome.line)
        if outcome.failure:
            say(place, ("failed", "red"), f": {outcome.name}")
            say(f"  {outcome.failure}")
            show_rules(outcome.rules, "  ")
        for doubt in dict.fromkeys(outcome.doubts):
            say(place, ("warning", "yellow"), f": {doubt}")
    for rule in report.unreached:
        tools = ", ".join(rule.tools[:3]) + (", …" if len(rule.tools) > 3 else "")
        say(where(policy, rule.line), ("not reached", "yellow"), f": `{rule.id}` ({tools})")
    total, failed, rules = len(report.outcomes), len(report.failed), len(report.rules)
    reach = (
        f" {rules - len(report.unreached)} of {counted(rules, 'rule')} reached." if rules else ""
    )
    if total:
        passed = f"{total - failed} of {counted(total, 'test')} passed."
        say((passed, "red" if failed else "green"), reach)


def _print_json(policy: Path, report: Report) -> None:
    for outcome in report.outcomes:
        about = {"kind": "test", "file": str(policy), "line": outcome.line, "name": outcome.name}
        ending = {"passed": not outcome.failure, "failure": outcome.failure}
        print_json(about | ending | {"warnings": outcome.doubts})
    for rule in report.unreached:
        place = {"kind": "unreached", "file": str(policy), "line": rule.line}
        print_json(place | {"rule": rule.id, "tools": rule.tools})
