"""One logged call, decided and settled again by the core, as far as the log allows."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from gateway.audit.search import Record
from gateway.base.errors import ToolError
from gateway.base.failure import Failure, describe
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Outcome, Reply
from gateway.core.approval import POSSIBLE_REPEAT
from gateway.core.decide import Admit, Verdict, admit_call, decide
from gateway.core.identity import Identity
from gateway.core.states import CallState
from gateway.core.types import Call, Decision, PolicyResult, Result, StoredCall
from gateway.core.writes import MoveCall, Write
from gateway.policy import evaluate
from gateway.policy.arguments import Frozen
from gateway.policy.cel.compiler import Compiler, Expression
from gateway.policy.compiled import Memo, Meter, Rule, ToolPolicy
from gateway.policy.values import parsed_result
from gateway.runtime import budgets, results, snapshot, writer
from gateway.runtime.breaker import Breakers
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.execution import Run
from gateway.workbench.replay_gaps import GapFinder, MemoryGaps, unknown_value, why_hidden
from gateway.workbench.replay_setup import ReplaySetup

_CLOSED_BREAKERS = Breakers()  # breakers go by the real clock, so a replay leaves them out
_VERSION_1_MESSAGE = re.compile(
    r"(?:The tool failed|Outcome unknown|Timed out): (\w+(?:[:.]| \(after))?"
)


class LoggedCall:
    """The decision on a logged call. If `doubt` is set, it says why that is not certain."""

    def __init__(
        self, setup: ReplaySetup, who: Identity, record: Record, context: Any, gaps: MemoryGaps
    ) -> None:
        """`context` is the session's, or an `unknown_value` if the store has lost it."""
        self.record, self.gaps, self._setup, self._context = record, gaps, setup, context
        self._runtime = runtime = setup.dry.runtime
        self.call = Evaluation(runtime.store, who, record["tool"], self._arguments())
        self.call.evaluate_policy(runtime.loader.loaded)
        self.verdict = self._decide(self.call)
        self.decision = snapshot.as_decision(self.verdict)
        self.doubt = next(self._doubts(self.call.tool), "") if self.call.tool else ""
        self.unchecked: list[tuple[Rule, str]] = []  # `withhold` rules, each with what it needs
        self._admit: Admit | None = None

    def start(self) -> bool:
        """Reserve the call's spend whatever its verdict, since it may go on only because it did."""
        call, store, args = self.call, self._runtime.store, self.record["args"]
        if (tool := call.tool) is None or not isinstance(args, dict):
            return False
        call.frozen = call.frozen or Frozen(args, args, ())
        charges: list[evaluate.Charge] = []
        call.charges, args, who = charges, call.frozen.json, call.identity
        for meter in tool.meters:
            if missing := self._meter_needs(meter):
                self._lose_spend(meter, f"an earlier call's spend needs {missing}")
                continue
            with contextlib.suppress(evaluate.PolicyRefusal):
                alone = replace(tool, rules=(), meters=(meter,))
                charges += evaluate.apply_rules(call.policy, who, call.memory, alone, args)[2]
        traits = call.loaded.traits[tool.name]
        call.result = PolicyResult(traits, args, call_limit=call.policy.file.limits.calls)
        with store.transaction():
            read = snapshot.load_snapshot(store, _CLOSED_BREAKERS, call)
            new = Call(self.record["call"], who, who)
            self._admit = admit_call(new, traits, call.result, read, None)
            self._write(self._admit.writes)
        return True

    def settle(self, record: Record | None) -> Result:
        """End the call as its `outcome` record says. With no record, the call did not run then.

        Where an expression can't be evaluated on what the log holds, its logged effect stands.
        """
        call, tool, attempt, record = self.call, self.call.tool, attempt_of(record), record or {}
        assert tool is not None and self._admit is not None
        finder = self._gap_finder(result=parsed_result(attempt.result))
        if attempt.kind == "returned":
            if finder.missing(tool.failed):
                tool = replace(tool, failed=self._constant(record.get("rule") == "failed"))
            tool = replace(tool, withholds=tuple(self._withholds(tool, finder, record)))
            if tool.trusted and (why := why_hidden(attempt.value)):
                self.gaps.trust = f"the result of `{tool.name}`, which {why}"
            call.charges = list(self._charges(finder, record.get("spend", {})))
        call.tool = replace(tool, remember=tuple(self._memos(tool, finder)))
        settlement = results.conclude(self._runtime, call, None, self._admit, Run([attempt]))
        with self._runtime.store.transaction():
            self._write(settlement.writes)
            for update in settlement.memory_updates:
                update()
        return settlement.result

    @property
    def row(self) -> StoredCall:
        id, call, who = self.record["call"], self.call, self.call.identity
        names = (call.policy.name, who.session, who.root, who.subject, call.tool_name, "")
        return StoredCall(id, CallState.NEW, *names, self.record["args_digest"])

    def _write(self, writes: Iterable[Write]) -> None:
        """Make the writes that later verdicts depend on. A replay keeps no row for a call."""
        kept = [write for write in writes if type(write) is not MoveCall]
        writer.apply(self._runtime.store, kept, writer.Target(self.row))

    def _decide(self, call: Evaluation) -> Verdict:
        # Masked arguments can look alike, but the log's digest is of the whole arguments.
        call.use_digest(self.record["args_digest"])
        # The log does not hold replay keys, so only the logged rule shows a possible repeat.
        may_be_repeat = self.record["rule"] == POSSIBLE_REPEAT
        store = self._runtime.store
        self._snapshot = snapshot.load_snapshot(store, _CLOSED_BREAKERS, call, None, may_be_repeat)
        return decide(Call("", call.identity, call.identity), call.result, self._snapshot)

    def _arguments(self) -> Any:
        args = self.record["args"]
        sent = self.record.get("sent", args)
        tool = self._runtime.policy.by_any_name.get(self.record["tool"])
        if not (tool and tool.name in self._setup.undefined and isinstance(args, dict)):
            return sent
        # There is no schema to repair the arguments or add defaults, so start from the final ones.
        named = sent or ()
        given = {name: value for name, value in args.items() if value is not None or name in named}
        return {name: value for name, value in given.items() if name not in tool.bind}

    def _gap_finder(self, **more: Any) -> GapFinder:
        args = self.call.frozen.json if self.call.frozen else self.record["args"]
        variables = {"args": args, "context": self._context, **more}
        return GapFinder(self.call, self.gaps, self._setup.dry.function_names, variables)

    def _doubts(self, tool: ToolPolicy) -> Iterator[str]:
        finder = self._gap_finder()
        for name, expression in tool.bind.items():
            if missing := finder.missing(expression):
                yield f"`bind.{name}` needs {missing}."
        yield from self._schema_doubts(tool)
        if self.call.frozen is None or self.decision.rule == "schema":
            return
        rules = {rule.id: why for rule in tool.rules if (why := finder.missing(rule.expression))}
        meters = {meter.budget: why for meter in tool.meters if (why := self._meter_needs(meter))}
        if (rules or meters) and not self._is_decided_without(tool, rules, meters):
            yield from (f"The rule `{id}` needs {why}." for id, why in rules.items())
            yield from (f"The budget `{name}` needs {why}." for name, why in meters.items())
        if self.decision.verdict == "deny":
            return
        used = (one for one in self._snapshot.grants if self.decision.rule == f"grant {one['id']}")
        if any(why_hidden(self.record["args"], (name,)) for one in used for name in one["pinned"]):
            yield "A grant covers it only if an argument that is masked in the log is the same."
        for meter in tool.meters:
            if why := self._why_spend_is_unknown(meter):
                yield f"What is left of the budget `{meter.budget}` is not known: {why}."

    def _schema_doubts(self, tool: ToolPolicy) -> Iterator[str]:
        masked, added = why_hidden(self.call.raw), tool.entry.schema_ or {}
        is_unchanged = added == next(iter(self._setup.log.stated(self.record, "schema")), {})
        is_denied = self.decision.verdict == "deny"
        if self.record["rule"] == "schema":
            if is_denied or not (masked or tool.name in self._setup.undefined):
                return
            if is_unchanged:
                self.decision = Decision("deny", "schema", self.record["reason"])
            else:
                yield "Its arguments did not fit, and the log can't show whether they would now."
        elif masked and self.decision.rule == "schema":
            yield f"The schema needs an argument that {masked}."
        elif masked and not is_unchanged and not is_denied:
            named = added.get("properties", {})
            covers_all = added.keys() - {"properties", "required", "type"}
            if covers_all or any(why_hidden(self.call.raw, (name,)) for name in named):
                yield f"The schema needs an argument that {masked}."

    def _is_decided_without(
        self, tool: ToolPolicy, rules: Collection[str], budget_names: Collection[str]
    ) -> bool:
        """Whether the rules and budgets that can be checked decide the call by themselves."""
        call = self.call
        checked = tuple(rule for rule in tool.rules if rule.id not in rules)
        meters = tuple(meter for meter in tool.meters if meter.budget not in budget_names)
        tools = {tool.name: replace(tool, rules=checked, meters=meters)}
        other = Evaluation(self._runtime.store, call.identity, tool.name, call.raw)
        other.evaluate_policy(call.loaded._replace(policy=replace(call.policy, by_any_name=tools)))
        verdict = self._decide(other)
        decision = snapshot.as_decision(verdict)
        may_deny = budget_names or any(
            rule.id in rules and rule.kind in ("deny", "require") for rule in tool.rules
        )
        asks = decision.verdict == "ask" and decision.rule != evaluate.IRREVERSIBLE and not may_deny
        if is_decided := (asks or decision.verdict == "deny"):
            self.verdict, self.decision = verdict, decision
        return is_decided

    def _meter_needs(self, meter: Meter) -> str | None:
        return self._gap_finder().missing(meter.amount, meter.by, meter.limit)

    def _period(self, meter: Meter, moment: float | None = None) -> str:
        return budgets.period_of(meter, self.call.identity, moment or self._runtime.store.now())[0]

    def _lose_spend(self, meter: Meter, why: str, period: str | None = None) -> None:
        self._setup.unknown_spend[meter.budget, period or self._period(meter)] = why

    def _why_spend_is_unknown(self, meter: Meter) -> str | None:
        period, pruned = self._period(meter), self._setup.log.pruned_before
        is_cut = pruned and self._period(meter, pruned) == period
        if self.gaps.start if meter.per == "session" else is_cut:
            return "earlier calls may have been pruned"
        return self._setup.unknown_spend.get((meter.budget, period))

    def _withholds(self, tool: ToolPolicy, finder: GapFinder, record: Record) -> Iterator[Rule]:
        for rule in tool.withholds:
            if missing := finder.missing(rule.expression):
                self.unchecked.append((rule, missing))
                rule = replace(rule, expression=self._constant(record.get("rule") == rule.id))
            yield rule

    def _memos(self, tool: ToolPolicy, finder: GapFinder) -> Iterator[Memo]:
        for memo in tool.remember:
            if missing := finder.missing(memo.key):
                self.gaps.keys[memo.fact] = f"the fact `{memo.fact}`, whose key needs {missing}"
                continue
            if (missing := finder.missing(memo.value)) and not finder.only_selects(memo.value):
                memo = replace(memo, value=self._constant(unknown_value(f"needs {missing}")))
            yield memo

    def _charges(self, finder: GapFinder, spend: Mapping[str, str]) -> Iterator[evaluate.Charge]:
        assert self._admit is not None
        for charge, budget in zip(self.call.charges, self._admit.budgets, strict=True):
            if finder.missing(charge.meter.actual):
                if (logged := spend.get(budget.name)) is None:
                    why = "the cost of an earlier call is not in the log"
                    self._lose_spend(charge.meter, why, budget.counter[2])
                actual = None if logged is None else self._constant(float(logged))
                charge = charge._replace(meter=replace(charge.meter, actual=actual))
            yield charge

    def _constant(self, value: Any) -> Expression:
        return _compiled(self.call.policy.compiler, dump_text(value))


def attempt_of(record: Record | None) -> Outcome:
    """Rebuild a call's last attempt. With no record, it succeeds with a result that is unknown."""
    if record is None:
        return Outcome("returned", unknown_value("would have come from a call that did not run"))
    status, message = record["status"], record.get("message", "")
    if "result_digest" in record:
        value = record.get("result", unknown_value("is cut short in the log"))
        is_error = status == "error" and "rule" not in record  # only a server's `isError` ends so
        return Outcome(
            "returned", value, reply=Reply(str(value), value, True) if is_error else None
        )
    if status == "denied":
        return Outcome("not_started", detail=message)
    cause = record.get("cause") or _cause_in_version_1(message)
    if cause == "tool_error":
        return Outcome("raised", failure=describe(ToolError(message)))
    if cause != "raised" and not record.get("blocked"):
        return Outcome("crashed" if status == "error" else "timeout")
    is_refunded = status == "error" and not any(map(Decimal, (record.get("spend") or {}).values()))
    return Outcome("raised", failure=Failure(("Exception",), message, nothing_changed=is_refunded))


def _cause_in_version_1(message: str) -> str:
    """Read the cause from the message. The group matches an exception's name, and no phrase."""
    found = _VERSION_1_MESSAGE.match(message)
    return "tool_error" if found is None else "raised" if found[1] else "crashed"


@functools.lru_cache(maxsize=64)
def _compiled(compiler: Compiler, text: str) -> Expression:
    return compiler.compile(text, {})
