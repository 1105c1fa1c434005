"""`gateway eval`: how well models use a policy's tools, on fixed questions."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.audit.display import progress
from gateway.cli.common import FINDING, JsonOption, StoreOption, fail, print_json, print_table
from gateway.cli.dry_options import FunctionsOption, PolicyArgument, ToolsOption, host_inputs, say

if TYPE_CHECKING:
    from gateway.adapters.clients import Connection
    from gateway.workbench.evaluate import Evaluator, Trial
    from gateway.workbench.evaluate_cases import Cases

_INTERRUPTED = 130


@dataclass
class _Column:
    policy: Path
    evaluator: Evaluator
    connection: Connection
    label: str
    trials: list[Trial] = field(default_factory=list)


def eval_command(
    policy: PolicyArgument,
    cases: Annotated[Path, typer.Argument(help="A YAML file of questions.")],
    runs: Annotated[int, typer.Option(min=1, max=1000, help="How often to put each one.")] = 5,
    model: Annotated[
        list[str] | None, typer.Option(help="The model. Repeat it to compare models.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="POLICY", help="Another policy, to compare schemas.")
    ] = None,
    provider: Annotated[
        list[str] | None, typer.Option(help="As for `run`: one for all models, or one for each.")
    ] = None,
    base_url: Annotated[
        list[str] | None, typer.Option(help="As for `run`: one for all models, or one for each.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Also run the tools that change things, for real.")
    ] = False,
    at_least: Annotated[
        float, typer.Option(min=0, max=100, help="Exit with 1 below this percentage of successes.")
    ] = 100,
    tools: ToolsOption = None,
    functions: FunctionsOption = None,
    as_json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """Put fixed questions to a model, and print its successes, failures and cost."""
    from gateway.adapters.clients import connect
    from gateway.workbench.evaluate import Evaluator
    from gateway.workbench.evaluate_cases import read_cases

    models: Sequence[str | None] = model or [None]
    places = (
        _for_each("--provider", provider, models),
        models,
        _for_each("--base-url", base_url, models),
    )
    connections = list(map(connect, *places))
    policies = [policy, against] if against else [policy]
    with contextlib.ExitStack() as stack:
        columns = []
        for path in policies:
            inputs = host_inputs(path, tools, functions, None, False, store)
            for connection in connections:
                evaluator = Evaluator(path, inputs, live=live)
                stack.enter_context(evaluator.dry)
                if not evaluator.policy.tools:
                    fail(f"{path} has no tools. Add `sources`, or name a file with --tools.")
                label = [str(path)] * bool(against) + [connection.model] * (
                    len(models) > 1 or not against
                )
                columns.append(_Column(path, evaluator, connection, " ".join(label)))
        questions = read_cases(cases, [column.evaluator.policy for column in columns])
        _say_what_runs(columns)
        try:
            _ask_all(columns, questions, runs, as_json)
        except KeyboardInterrupt:
            if not as_json:
                _show_card(columns, questions)
            fail("Interrupted.", _INTERRUPTED)
    if not as_json:
        _show_card(columns, questions)
    short = any(
        100 * _successes(column.trials) < at_least * len(column.trials) for column in columns
    )
    raise typer.Exit(FINDING if short else 0)


def _for_each(
    option: str, given: list[str] | None, models: Sequence[object]
) -> Sequence[str | None]:
    if given and len(given) not in (1, len(models)):
        fail(f"Give {option} once, or once for each --model.")
    return [given[n % len(given)] if given else None for n in range(len(models))]


def _say_what_runs(columns: Sequence[_Column]) -> None:
    tools = [(one.evaluator, t) for one in columns for t in one.evaluator.policy.tools.values()]
    real = {tool.name for evaluator, tool in tools if evaluator.really_runs(tool)}
    others = {tool.name for evaluator, tool in tools if not evaluator.really_runs(tool)}
    with contextlib.redirect_stdout(sys.stderr):
        if real:
            say(f"These tools really run: {', '.join(sorted(real))}.")
        if others:
            say(f"A stand-in answers for: {', '.join(sorted(others))}.")


def _ask_all(columns: Sequence[_Column], cases: Cases, runs: int, as_json: bool) -> None:
    """The columns take turns, so that a slow hour or an interruption affects all equally."""
    from gateway.workbench.evaluate import REQUEST_FAILED, ask

    plan = [(n, one, column) for n in range(runs) for one in cases.questions for column in columns]
    with progress("Asking", printing=as_json) as advance:
        for done, (number, question, column) in enumerate(plan, 1):
            trial = ask(column.evaluator, column.connection, cases, question)
            if trial.failure == REQUEST_FAILED and not (column.trials or trial.tokens):
                fail(trial.detail, FINDING)
            column.trials.append(trial)
            if as_json:
                about = {"policy": str(column.policy), "model": column.connection.model}
                cost = None if trial.cost is None else f"{trial.cost:f}"
                where = {"question": question.title, "run": number + 1, "ok": not trial.failure}
                print_json(about | vars(trial) | where | {"cost": cost})
            if advance:
                advance(done, len(plan))


def _show_card(columns: Sequence[_Column], cases: Cases) -> None:
    print_table(["", *(column.label for column in columns)], _rows(columns, cases))
    for column in columns:
        examples = {(t.question.title, t.failure): t for t in reversed(column.trials) if t.failure}
        if examples:
            say()
            say((f"Failures of {column.label}, one of each kind for each question", "bold"))
        for trial in reversed(examples.values()):
            say(f"  {trial.question.title}: ", (str(trial.failure), "red"), f". {trial.detail}")


def _rows(columns: Sequence[_Column], cases: Cases) -> Iterator[list[str]]:
    def row(title: str, cell: Callable[[list[Trial]], object]) -> list[str]:
        return [title, *(str(cell(column.trials)) if column.trials else "-" for column in columns)]

    for question in cases.questions:
        own = (
            [trial for trial in column.trials if trial.question is question] for column in columns
        )
        yield [question.title, *(f"{_successes(trials)}/{len(trials)}" for trials in own)]
    yield row("Successes", lambda t: f"{_successes(t)}/{len(t)} ({_successes(t) / len(t):.0%})")
    kinds = [
        Counter(trial.failure for trial in column.trials if trial.failure) for column in columns
    ]
    for kind, _ in sum(kinds, Counter[str]()).most_common():
        yield [f"  {kind}", *(str(counts[kind]) for counts in kinds)]
    yield row("Calls", lambda trials: sum(trial.statuses.total() for trial in trials))
    statuses = [
        sum((trial.statuses for trial in column.trials), Counter[str]()) for column in columns
    ]
    for status in sorted({status for counts in statuses for status in counts} - {"ok"}):
        yield [f"  {status}", *(str(counts[status]) for counts in statuses)]
    yield row("Tokens", lambda trials: f"{sum(trial.tokens for trial in trials):,}")
    yield row("Seconds a run", lambda t: f"{sum(trial.seconds for trial in t) / len(t):.1f}")
    yield row("Cost", lambda trials: _cost(trials, 1))
    yield row("Cost a success", lambda trials: _cost(trials, _successes(trials)))


def _successes(trials: Sequence[Trial]) -> int:
    return sum(trial.failure is None for trial in trials)


def _cost(trials: Sequence[Trial], shares: int) -> str:
    if any(trial.cost is None for trial in trials):
        return "not known"
    total = sum((trial.cost or Decimal(0) for trial in trials), Decimal(0))
    return f"${total / shares:.4f}" if shares else "-"
