"""Asks a model fixed questions, with its calls going through the gateway."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from gateway.adapters import loop
from gateway.adapters.clients import Connection, explain
from gateway.adapters.turns import CallEnded
from gateway.approval.request import Request
from gateway.base.errors import GatewayError, LimitReached
from gateway.base.jsonvalue import dump_text, load
from gateway.policy.compiled import ToolPolicy
from gateway.policy.evaluate import printable
from gateway.runtime import sources
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.session import RuntimeSession, open_session
from gateway.workbench.dry import DryRuntime, HostInputs
from gateway.workbench.evaluate_cases import Cases, MadeCall, Question, mark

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


class Evaluator:
    """Asks questions under one policy. Reads really run, and other tools only if `live`.

    Real effects must be recorded and capped, so a live run uses the real store.
    """

    def __init__(self, path: Path, inputs: HostInputs, *, live: bool) -> None:
        self._live = live
        self._approve: bool | None = None
        self.dry = DryRuntime(
            path, inputs, self._answer, really_runs=self.really_runs, uses_real_store=live
        )
        self.policy = self.dry.runtime.policy

    def really_runs(self, tool: ToolPolicy) -> bool:
        has_code = getattr(tool.tool.handler, "__module__", None) != sources.__name__
        return has_code and (self._live or tool.effect == "read")

    def open_session(self, cases: Cases, question: Question) -> RuntimeSession:
        """Earlier runs can't hinder the new session, but what the model has cost stays counted."""
        policy, results, self._approve = self.policy, self.dry.tool_results, question.approve
        if cases.principal is None and len(policy.principals) > 1:
            names = ", ".join(policy.principals)
            raise GatewayError(f"Add `as:` to the questions, with one of {names}.")
        if not self._live:
            self.dry.reset([meter.budget for meter in policy.model_meters])
        results.clear()
        for name, tool in policy.tools.items():
            if name in question.results or not self.really_runs(tool):
                value = question.results.get(name, "Done.")
                text = value if isinstance(value, str) else dump_text(value)
                envelope = {"content": [{"type": "text", "text": text}]}
                results[name] = envelope if tool.tool.reply else value
        principal, user = cases.principal or next(iter(policy.principals), None), cases.user_id
        return open_session(
            self.dry.runtime, principal, context=cases.context, user=user, tenant=cases.tenant
        )

    def _answer(self, request: Request) -> bool:
        """Unless the question gives an answer, approve only what will not really happen."""
        approve = request.tool in self.dry.tool_results if self._approve is None else self._approve
        if request.quorum.needs_names and not self._live:  # the real log gets no made-up names
            self.dry.answer(request.id, approve)
        return approve


def ask(evaluator: Evaluator, connection: Connection, cases: Cases, question: Question) -> Trial:
    session = evaluator.open_session(cases, question)
    calls: list[CallEnded] = []
    with session.runtime.store.snapshot() as snapshot:
        ((position,),) = snapshot.rows("SELECT coalesce(max(position), 0) FROM records")
    started, answer = time.monotonic(), ""
    try:
        run = loop.run(
            session,
            connection.client,
            question.ask,
            model=connection.model,
            format=connection.format,
            system=cases.system,
            on_event=lambda event: calls.append(event) if isinstance(event, CallEnded) else None,
        )
        answer, cost = run.text, run.cost
        made = [MadeCall(_checked_arguments(session, call), call.result) for call in calls]
        ended = (_STATES[run.state], run.stop) if run.state in _STATES else None
        failure = ended or mark(question, made, answer)
    except LimitReached as error:
        failure, cost = ("limit reached", str(error)), vars(error)["cost"]
    except Exception as error:
        if (line := explain(error, connection.client)) is None:
            raise
        failure, cost = (REQUEST_FAILED, line), vars(error)["cost"]
    kind, detail = failure or (None, "")
    statuses = Counter[str](call.result.status for call in calls)
    detail, answer = (evaluator.policy.masker.text(printable(s, 4000)) for s in (detail, answer))
    used = (_tokens_since(session, position), cost, time.monotonic() - started)
    return Trial(question, kind, detail, answer, statuses, *used)


def _checked_arguments(session: RuntimeSession, call: CallEnded) -> Any:
    evaluation = Evaluation(session.runtime.store, session.identity, call.tool, call.args)
    evaluation.evaluate_policy(session.runtime.loader.loaded)
    return evaluation.frozen.json if evaluation.frozen else evaluation.as_sent


def _tokens_since(session: RuntimeSession, position: int) -> int:
    with session.runtime.store.snapshot() as snapshot:
        rows = snapshot.rows("SELECT body FROM records WHERE position > ?", (position,))
        records = [load(body) for (body,) in rows]
    id = session.identity.session
    counts = (one.get("tokens", {}) for one in records if one.get("session") == id)
    return sum(one.get("input_tokens", 0) + one.get("output_tokens", 0) for one in counts)
