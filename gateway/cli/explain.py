"""`gateway explain`: each step of the decision on one call."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.text import json_text, shorten, suggest
from gateway.cli.common import (
    JsonOption,
    StoreOption,
    context_entry,
    fail,
    only_principal,
    print_json,
)
from gateway.cli.dry_options import (
    FunctionsOption,
    HookOption,
    PolicyArgument,
    ServerArgument,
    ToolsOption,
    host_inputs,
    say,
)

if TYPE_CHECKING:
    from gateway.policy.cases import Case
    from gateway.policy.compiled import Policy
    from gateway.workbench.explain import Explanation, RuleReport

_COLOURS = {"pass": "green", "allow": "green", "allows": "green", "ask": "yellow", "asks": "yellow"}
_COLOURS |= {"is met": "", "does not apply": ""}
_LONGEST_VALUE = 300


def explain_command(
    policy: PolicyArgument,
    tool: Annotated[str, typer.Argument(help="The tool that a model asks for.")],
    args: Annotated[str, typer.Argument(help="Its arguments as JSON, or - for stdin.")] = "{}",
    server: ServerArgument = None,
    principal: Annotated[
        str | None, typer.Option("--as", help="The principal. Default: the policy's only one.")
    ] = None,
    user_id: Annotated[
        str | None, typer.Option(metavar="ID", help="What rules see as `session.user`.")
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="ID", help="What rules see as `session.tenant`.")
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Text for rules to read; KEY:=JSON for other data."),
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="TEXT", help="What the user said.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="As 2027-01-04T09:30Z.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="TEST", help="Play this test first, in the same session.")
    ] = None,
    tools: ToolsOption = None,
    functions: FunctionsOption = None,
    hook: HookOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Show how a call would be decided, with the values that each rule sees. Nothing runs."""
    from gateway.policy.cases import Case, Step, parse_moment
    from gateway.workbench.dry import DryRuntime, going_by
    from gateway.workbench.explain import explain
    from gateway.workbench.policy_tests import ScriptedSession

    try:
        moment = None if at is None else parse_moment(at)
    except ValueError as error:
        fail(f"--at: {error}")
    values = dict(map(context_entry, context or ()))
    sent = sys.stdin.buffer.read() if args == "-" else args
    with DryRuntime(policy, host_inputs(policy, tools, functions, server, hook, store)) as dry:
        loaded = dry.runtime.policy
        if tool in loaded.absent:
            fail(f"`{tool}` has no definition. Name its file with --tools, or under `sources`.")
        if after:
            case = _named_test(loaded, after)
            principal = principal or case.principal
        else:
            case = Case.model_construct(cwd=os.getcwd())
            principal = principal or only_principal(list(loaded.principals))
        changes = {"principal": principal, "context": case.context | values}
        changes |= {"user_id": user_id or case.user_id, "tenant": tenant or case.tenant}
        session = ScriptedSession(dry, case.model_copy(update=changes))
        with going_by(session.clock):
            for step in case.sequence:
                session.play(step)
            asked = Step.model_construct(call=tool, args=sent, user=user, at=moment)
            trace, _ = session.play(asked, run=False)
            assert trace is not None
            explanation = explain(trace, dry.is_hook)
    if as_json:
        print_json(dataclasses.asdict(explanation))
    else:
        _show(explanation)


def _named_test(policy: Policy, name: str) -> Case:
    named = {case.name: case for case in policy.file.tests if case.name}
    if name not in named:
        fail(f"No test has the `name` {name!r}. {suggest(name, named)}")
    return named[name]


def _show(explanation: Explanation) -> None:
    for step in explanation.steps:
        say(f"{step.step:<11}", (f"{step.outcome:<6}", _colour(step.outcome)), step.detail)
        show_rules(step.rules, "    ")
    by = f" by `{explanation.rule}`" if explanation.rule else ""
    verdict = explanation.verdict
    say()
    say("Verdict: ", (verdict, _colour(verdict)), f"{by}. {explanation.reason}".rstrip())


def show_rules(rules: Sequence[RuleReport], margin: str) -> None:
    for rule in rules:
        written = f"{rule.kind}: {rule.expression}"
        named = not rule.id.startswith(f"{rule.kind}: ")
        title = (rule.id if named else written, "bold")
        say(margin, title, f" (line {rule.line}) ", (rule.outcome, _colour(rule.outcome)))
        if named:
            say(f"{margin}    {written}")
        for term, value in rule.values.items():
            say(f"{margin}    {term} = {shorten(json_text(value), _LONGEST_VALUE)}")
        for term, why in rule.missing.items():
            say(f"{margin}    {term} has no value: {why}")


def _colour(outcome: str) -> str:
    return _COLOURS.get(outcome, "red")
