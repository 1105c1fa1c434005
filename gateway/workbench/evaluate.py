"""Putting fixed questions to a model, through the pipeline."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from gateway.adapters import loop
from gateway.adapters.clients import Connection, explain
from gateway.approval.request import Request
from gateway.base.caller import Caller
from gateway.base.errors import GatewayError, LimitReached
from gateway.base.jsonvalue import dump_text, load
from gateway.base.running import CallInfo, Outcome
from gateway.core.types import Result
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.evaluate import printable
from gateway.runtime import sources
from gateway.runtime.evaluation import Assessment
from gateway.runtime.messages import Observer, ToolCall
from gateway.runtime.runtime import Loaded, Runtime
from gateway.runtime.session import RuntimeSession, open_session
from gateway.store import Store
from gateway.workbench.dry import DryEngine, HostInputs
from gateway.workbench.evaluate_cases import Cases, Made, Question, mark

REQUEST_FAILED = "request failed"
_STATES = {"cut_short": "cut short", "refused": "refused"}


@dataclass(frozen=True)
class Trial:
    """One run of one question."""

    question: Question
    failure: str | None
    detail: str
    answer: str
    statuses: Counter[str]  # of its calls
    tokens: int
    cost: Decimal | None
    seconds: float


class EvalEngine(DryEngine):
    """Reads run as they always would. Unless `live`, a stand-in answers for every other tool.

    Real effects must be recorded and capped, so a live run uses the real store.
    """

    question: Question

    def __init__(self, policy: Path, inputs: HostInputs, scratch: Path, *, live: bool) -> None:
        self._live = live
        self.real: set[str] = set()
        super().__init__(policy, replace(inputs, hook=False), self._answer, scratch)

    def next_question(self, question: Question) -> None:
        """Runs can't hinder each other, but what the model has cost stays counted."""
        self.question = question
        if self._live:
            return
        metered = {meter.budget for meter in self.latest.model_meters}
        spent = [one for one in self.store.counters.current() if one.counter[1] in metered]
        self.start_afresh()
        with self.store.transaction():
            for counter, label, limit, used in spent:
                self.store.counters.put(counter, used, limit, label, None)

    def runs(self, tool: str) -> bool:
        return tool in self.real and tool not in self.question.results

    def _opened_store(self) -> Store:
        return Runtime._opened_store(self) if self._live else super()._opened_store()

    def _answer(self, request: Request) -> bool:
        """Unless the question says, yes only to what will not really happen."""
        stated = self.question.approve
        return not self.runs(request.tool) if stated is None else stated

    def _put_in_force(self, policy: Policy, *, record: bool = True) -> None:
        real = {
            name: tool
            for name, tool in policy.tools.items()
            if (self._live or tool.effect == "read") and _has_code(tool)
        }
        self._stand_in = None
        try:
            super()._put_in_force(replace(policy, tools=real), record=record)
        finally:
            self._stand_in = self.script
        self.real, runners = set(real), self._loaded.runners
        switches = {
            name: _Switch(self, tool, runners.get(name)) for name, tool in policy.tools.items()
        }
        self._loaded = Loaded(policy, switches)


def _has_code(tool: ToolPolicy) -> bool:
    return getattr(tool.tool.handler, "__module__", None) != sources.__name__


class _Switch:
    def __init__(self, engine: EvalEngine, tool: ToolPolicy, runner: Any) -> None:
        self._runtime, self._tool, self._runner = engine, tool, runner

    @property
    def isolation(self) -> str:
        return self._runner.isolation if self._runtime.runs(self._tool.name) else "stand-in"

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        if self._runtime.runs(self._tool.name):
            outcome: Outcome = await self._runner.run(arguments, call, deadline, caller)
            return outcome
        value = self._runtime.question.results.get(self._tool.name, "Done.")
        if self._tool.tool.reply:
            text = value if isinstance(value, str) else dump_text(value)
            value = {"content": [{"type": "text", "text": text}]}
        return Outcome("returned", value)


@contextlib.contextmanager
def eval_engine(policy: Path, inputs: HostInputs, *, live: bool) -> Iterator[EvalEngine]:
    with (
        tempfile.TemporaryDirectory(prefix="gateway-eval-") as scratch,
        contextlib.closing(EvalEngine(policy, inputs, Path(scratch), live=live)) as engine,
    ):
        if not engine.policy.tools:
            raise GatewayError(
                f"{policy} has no tools. Add `sources`, or name a file with --tools."
            )
        yield engine


def principal_for(cases: Cases, policy: Policy) -> str | None:
    if cases.principal is None and len(policy.principals) > 1:
        raise GatewayError(
            f"Add `as:` to the questions, with one of {', '.join(policy.principals)}."
        )
    return cases.principal or next(iter(policy.principals), None)


def put(engine: EvalEngine, connection: Connection, cases: Cases, question: Question) -> Trial:
    engine.next_question(question)
    principal = principal_for(cases, engine.policy)
    conversation = open_session(engine, principal, None, None, cases.context)
    calls: list[tuple[ToolCall, Result]] = []
    with engine.store.snapshot() as snapshot:
        ((position,),) = snapshot.rows("SELECT coalesce(max(position), 0) FROM records")
    started, answer = time.monotonic(), ""
    try:
        run = loop.run(
            conversation,
            connection.client,
            question.ask,
            model=connection.model,
            format=connection.format,
            system=cases.system,
            observer=Observer(lambda _: None, lambda *ended: calls.append(ended)),
        )
        answer, cost = run.text, run.cost
        made = [Made(_as_judged(conversation, call), result) for call, result in calls]
        ended = (_STATES[run.state], run.stop) if run.state in _STATES else None
        failure = ended or mark(question, made, answer)
    except LimitReached as error:
        failure, cost = ("limit reached", str(error)), vars(error)["cost"]
    except Exception as error:
        if (line := explain(error, connection.client)) is None:
            raise
        failure, cost = (REQUEST_FAILED, line), vars(error)["cost"]
    kind, detail = failure or (None, "")
    statuses = Counter[str](result.status for _, result in calls)
    masked = (engine.policy.masker.text(printable(text, 4000)) for text in (detail, answer))
    used = (_tokens_since(conversation, position), cost, time.monotonic() - started)
    return Trial(question, kind, next(masked), next(masked), statuses, *used)


def _as_judged(conversation: RuntimeSession, call: ToolCall) -> Any:
    judged = Assessment(conversation.runtime, conversation.identity, call.name, call.args)
    judged.judge(conversation.runtime.policy)
    return judged.frozen.json if judged.frozen else judged.as_sent


def _tokens_since(conversation: RuntimeSession, position: int) -> int:
    with conversation.runtime.store.snapshot() as snapshot:
        rows = snapshot.rows("SELECT body FROM records WHERE position > ?", (position,))
        records = [load(body) for (body,) in rows]
    session = conversation.identity.session
    counts = (one.get("tokens", {}) for one in records if one.get("session") == session)
    return sum(one.get("input_tokens", 0) + one.get("output_tokens", 0) for one in counts)
