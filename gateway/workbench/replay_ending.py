"""Ending a replayed call as the log says that it ended, for the session to learn from."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

from gateway.audit.search import Record
from gateway.base.caller import Caller
from gateway.base.errors import ToolError
from gateway.base.failure import Failure, describe
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Outcome, Reply
from gateway.core.types import Result
from gateway.policy.cel.compiler import Compiler, Expression
from gateway.policy.compiled import Memo, Rule
from gateway.runtime.admission import Admitted
from gateway.runtime.breaker import Breakers
from gateway.runtime.execution import Execution
from gateway.runtime.runtime import Runtime
from gateway.workbench.replay_gaps import MemoryGaps, Needs, gone, hidden

_GATEWAYS_WORDS = re.compile(r"(?:The tool failed|Outcome unknown|Timed out): ")
# An exception's name comes next. The gateway's own phrases start with a word and a space.
_EXCEPTION = re.compile(r"\w+(?::|\.| \(after)")


def outcome_of(record: Record | None) -> Outcome:
    """With no record, the call did not run then. It is taken to succeed, with no known result."""
    if record is None:
        return Outcome("returned", gone("would have come from a call that did not run"))
    status, message = record["status"], record.get("message", "")
    if "result_digest" in record:
        value = record.get("result", gone("is cut short in the log"))
        outcome = Outcome("returned", value)
        if status == "error" and "rule" not in record:  # only a server's `isError` ends so
            outcome.reply = Reply(str(value), value, is_error=True)
        return outcome
    if status == "denied":
        return Outcome("not_started", detail=message)
    opening = _GATEWAYS_WORDS.match(message)
    if opening is None:
        return Outcome("raised", failure=describe(ToolError(message)))
    if not (_EXCEPTION.match(message, opening.end()) or record.get("blocked")):
        return Outcome("timeout" if status == "timeout" else "crashed")
    spend = record.get("spend")
    released = status == "error" and not any(map(Decimal, (spend or {}).values()))
    return Outcome("raised", failure=Failure(("Exception",), message, nothing_changed=released))


class _Played(Execution):
    def __init__(self, call: Admitted, engine: Runtime, outcome: Outcome) -> None:
        super().__init__(call, engine, Caller())
        self._outcome = outcome

    def _attempt(self) -> Outcome:
        self._attempts.append(self._outcome)
        return self._outcome


class Ending:
    """Where an expression can't be evaluated on what the log holds, what happened then stands."""

    def __init__(self, call: Admitted, record: Record | None, needs: Needs) -> None:
        self._call, self._record, self._needs = call, record or {}, needs
        self.unchecked: list[tuple[Rule, str]] = []  # `withhold` rules, each with what it needs
        self.unsettled: list[tuple[str, str]] = []  # budgets and periods whose spend is not known

    def play(self, engine: Runtime, outcome: Outcome, gaps: MemoryGaps) -> Result:
        call, tool = self._call, self._call.tool
        if outcome.kind == "returned":
            failed = tool.failed
            if self._needs.missing(failed):
                failed = self._constant(self._record.get("rule") == "failed")
            tool = replace(tool, failed=failed, withholds=tuple(self._withholds()))
            if tool.trusted and (why := hidden(outcome.value)):
                gaps.trust = f"the result of `{tool.name}`, which {why}"
            self._settle_as_logged()
        call.tool = replace(tool, remember=tuple(self._memos(gaps)))
        try:
            return _Played(call, engine, outcome).finish()
        finally:
            engine.breakers = Breakers()  # they go by the real clock, and are no part of a verdict

    def _withholds(self) -> Iterator[Rule]:
        for rule in self._call.tool.withholds:
            if missing := self._needs.missing(rule.expression):
                self.unchecked.append((rule, missing))
                rule = replace(rule, expression=self._constant(self._record.get("rule") == rule.id))
            yield rule

    def _memos(self, gaps: MemoryGaps) -> Iterator[Memo]:
        for memo in self._call.tool.remember:
            if missing := self._needs.missing(memo.key):
                gaps.keys[memo.fact] = f"the fact `{memo.fact}`, whose key needs {missing}"
                continue
            missing = self._needs.missing(memo.value)
            if missing and not self._needs.passes_masks_on(memo.value):
                memo = replace(memo, value=self._constant(gone(f"needs {missing}")))
            yield memo

    def _settle_as_logged(self) -> None:
        for hold in self._call.holds:
            meter = hold.charge.meter
            if self._needs.missing(meter.actual):
                logged = self._record.get("spend", {}).get(meter.budget)
                if logged is None:
                    self.unsettled.append(hold.counter[1:3])
                actual = None if logged is None else self._constant(float(logged))
                hold.charge.meter = replace(meter, actual=actual)

    def _constant(self, value: Any) -> Expression:
        return _compiled(self._call.policy.compiler, dump_text(value))


@functools.lru_cache(maxsize=64)
def _compiled(compiler: Compiler, text: str) -> Expression:
    return compiler.compile(text, {})
