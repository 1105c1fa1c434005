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
from gateway.cli.dry_options import FunctionsOption, PolicyArgument, ToolsOption, say, host_inputs

if TYPE_CHECKING:
    from gateway.adapters.clients import Connection
    from gateway.workbench.evaluate import EvalEngine, Trial
    from gateway.workbench.evaluate_cases import Cases

_INTERRUPTED = 130


@dataclass
class _Side:
    policy: Path
    engine: EvalEngine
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
    from gateway.workbench.evaluate import eval_engine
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
        sides = []
        for path in policies:
            inputs = host_inputs(path, tools, functions, None, False, store)
            for connection in connections:
                engine = stack.enter_context(eval_engine(path, inputs, live=live))
                label = [str(path)] * bool(against) + [connection.model] * (
                    len(models) > 1 or not against
                )
                sides.append(_Side(path, engine, connection, " ".join(label)))
        questions = read_cases(cases, [side.runtime.policy for side in sides])
        _say_what_runs(sides)
        try:
            _put_all(sides, questions, runs, as_json)
        except KeyboardInterrupt:
            if not as_json:
                _show_card(sides, questions)
            fail("Interrupted.", _INTERRUPTED)
    if not as_json:
        _show_card(sides, questions)
    short = any(100 * _successes(side.trials) < at_least * len(side.trials) for side in sides)
    raise typer.Exit(FINDING if short else 0)


def _for_each(
    option: str, given: list[str] | None, models: Sequence[object]
) -> Sequence[str | None]:
    if given and len(given) not in (1, len(models)):
        fail(f"Give {option} once, or once for each --model.")
    return [given[n % len(given)] if given else None for n in range(len(models))]


def _say_what_runs(sides: Sequence[_Side]) -> None:
    real = {name for side in sides for name in side.runtime.real}
    others = {
        name for side in sides for name in side.runtime.policy.tools.keys() - side.runtime.real
    }
    with contextlib.redirect_stdout(sys.stderr):
        if real:
            say(f"These tools really run: {', '.join(sorted(real))}.")
        if others:
            say(f"A stand-in answers for: {', '.join(sorted(others))}.")


def _put_all(sides: Sequence[_Side], cases: Cases, runs: int, as_json: bool) -> None:
    """The sides take turns, so that a slow hour or an interruption falls on them alike."""
    from gateway.workbench.evaluate import REQUEST_FAILED, put

    plan = [(n, one, side) for n in range(runs) for one in cases.questions for side in sides]
    with progress("Asking", printing=as_json) as advance:
        for done, (number, question, side) in enumerate(plan, 1):
            trial = put(side.runtime, side.connection, cases, question)
            if trial.failure == REQUEST_FAILED and not (side.trials or trial.tokens):
                fail(trial.detail, FINDING)
            side.trials.append(trial)
            if as_json:
                about = {"policy": str(side.policy), "model": side.connection.model}
                cost = None if trial.cost is None else f"{trial.cost:f}"
                where = {"question": question.title, "run": number + 1, "ok": not trial.failure}
                print_json(about | vars(trial) | where | {"cost": cost})
            if advance:
                advance(done, len(plan))


def _show_card(sides: Sequence[_Side], cases: Cases) -> None:
    print_table(["", *(side.label for side in sides)], _rows(sides, cases))
    for side in sides:
        examples = {(t.question.title, t.failure): t for t in reversed(side.trials) if t.failure}
        if examples:
            say()
            say((f"Failures of {side.label}, one of each kind for each question", "bold"))
        for trial in reversed(examples.values()):
            say(f"  {trial.question.title}: ", (str(trial.failure), "red"), f". {trial.detail}")


def _rows(sides: Sequence[_Side], cases: Cases) -> Iterator[list[str]]:
    def row(title: str, cell: Callable[[list[Trial]], object]) -> list[str]:
        return [title, *(str(cell(side.trials)) if side.trials else "-" for side in sides)]

    for question in cases.questions:
        own = ([trial for trial in side.trials if trial.question is question] for side in sides)
        yield [question.title, *(f"{_successes(trials)}/{len(trials)}" for trials in own)]
    yield row("Successes", lambda t: f"{_successes(t)}/{len(t)} ({_successes(t) / len(t):.0%})")
    kinds = [Counter(trial.failure for trial in side.trials if trial.failure) for side in sides]
    for kind, _ in sum(kinds, Counter[str]()).most_common():
        yield [f"  {kind}", *(str(counts[kind]) for counts in kinds)]
    yield row("Calls", lambda trials: sum(trial.statuses.total() for trial in trials))
    statuses = [sum((trial.statuses for trial in side.trials), Counter[str]()) for side in sides]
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
