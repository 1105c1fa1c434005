"""One logged decision, made again by the pipeline, with whatever stands in the way of certainty."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from gateway.audit.search import Record
from gateway.core.identity import Identity
from gateway.core.refusals import Refusal
from gateway.core.types import Decision
from gateway.policy import evaluate
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import Meter, ToolPolicy
from gateway.policy.evaluate import IRREVERSIBLE
from gateway.runtime import budgets
from gateway.runtime.admission import Admitted, admit
from gateway.runtime.evaluation import Assessment, Standing
from gateway.workbench.replay_gaps import MemoryGaps, Needs, hidden
from gateway.workbench.replay_setting import Setting


def stated(policy: Mapping[str, Any], tool: str, key: str) -> list[Any]:
    """What a logged policy has under this key: for this tool, and then by default."""
    owners = (policy.get("tools", {}).get(tool), policy.get("defaults"))
    return [owner[key] for owner in owners if isinstance(owner, dict) and key in owner]


class LoggedCall(Assessment):
    """`verdict` is None where the log does not hold enough, and `doubt` says why."""

    def __init__(
        self,
        setting: Setting,
        who: Identity,
        record: Record,
        then: Mapping[str, Any],
        context: Any,
        gaps: MemoryGaps,
    ) -> None:
        """`then` is the policy that it was logged under, as far as that is known."""
        self.record, self.then, self.gaps = record, then, gaps
        self._setting, self._context = setting, context
        super().__init__(setting.runtime, who, record["tool"], self._arguments())
        self.judge(setting.runtime.policy)
        self.made = self.decision()
        self.doubt = next(self._doubts(), "")

    @property
    def digest(self) -> str:
        # Masked arguments can look alike. The log's digest is of the whole ones.
        return str(self.record["args_digest"])

    @property
    def verdict(self) -> str | None:
        return None if self.doubt else self.made.verdict

    def needs(self, **more: Any) -> Needs:
        assert self.tool is not None
        args = self.frozen.json if self.frozen else self.record["args"]
        return Needs(
            self.policy,
            self.tool,
            self.identity,
            self.memory,
            self.gaps,
            self._setting.functions,
            args=args,
            context=self._context,
            **more,
        )

    def start(self) -> Admitted | None:
        """Reserve its spend, whatever the verdict: it may be going on only because it did then."""
        engine, tool, args = self._setting.runtime, self.tool, self.record["args"]
        if tool is None or not isinstance(args, dict):
            return None
        store, policy, who = engine.store, self.policy, self.identity
        self.frozen = self.frozen or Frozen(args, args, ())
        charges: list[evaluate.Charge] = []
        for meter in tool.meters:
            if missing := self._meter_needs(meter):
                why = f"an earlier call's spend needs {missing}"
                self._setting.unsure_spend[meter.budget, self._period(meter)] = why
                continue
            with contextlib.suppress(Refusal):
                alone = replace(tool, rules=(), meters=(meter,))
                charges += evaluate.judge(policy, who, self.memory, alone, self.frozen.json).charges
        with store.transaction():
            standing = Standing({}, budgets.look_up(store, policy, who, charges))
            standing.origin = store.calls.marks(who.root, lambda: self.digest).get("unknown")
            if policy.file.limits.calls:
                counter = budgets.calls_counter(policy.name, who.root)
                standing.calls_made = store.counters.used(counter)
            return admit(store, self.record["call"], self, standing, engine.script, False)[0]

    def _arguments(self) -> Any:
        args = self.record["args"]
        sent = self.record.get("sent", args)
        tool = self._setting.runtime.policy.by_any_name.get(self.record["tool"])
        if not (tool and tool.name in self._setting.undefined and isinstance(args, dict)):
            return sent
        # With no schema to repair them or fill defaults in, start from what that came to.
        named = sent or ()
        given = {name: value for name, value in args.items() if value is not None or name in named}
        return {name: value for name, value in given.items() if name not in tool.bind}

    def _doubts(self) -> Iterator[str]:
        tool = self.tool
        if tool is None:
            return
        needs = self.needs()
        for name, expression in tool.bind.items():
            if missing := needs.missing(expression):
                yield f"`bind.{name}` needs {missing}."
        yield from self._schema_doubts(tool)
        if self.frozen is None or self.made.rule == "schema":
            return
        rules = {rule.id: why for rule in tool.rules if (why := needs.missing(rule.expression))}
        meters = {meter.budget: why for meter in tool.meters if (why := self._meter_needs(meter))}
        if (rules or meters) and not self._settled_without(tool, rules, meters):
            yield from (f"The rule `{id}` needs {why}." for id, why in rules.items())
            yield from (f"The budget `{name}` needs {why}." for name, why in meters.items())
        if self.made.verdict == "deny":
            return
        if str(self.made.rule).startswith("grant ") and self._masked_under_grant():
            yield "A grant covers it only if an argument that is masked in the log is the same."
        for meter in tool.meters:
            if why := self._unsure_spend(meter):
                yield f"What is left of the budget `{meter.budget}` is not known: {why}."

    def _schema_doubts(self, tool: ToolPolicy) -> Iterator[str]:
        masked, added = hidden(self.raw), tool.entry.schema_ or {}
        as_then = added == next(iter(stated(self.then, tool.name, "schema")), {})
        if self.record["rule"] == "schema":
            if self.made.verdict == "deny" or not (masked or tool.name in self._setting.undefined):
                return
            if as_then:
                self.made = Decision("deny", "schema", self.record["reason"])
            else:
                yield "Its arguments did not fit, and the log can't show whether they would now."
        elif masked and self.made.rule == "schema":
            yield f"The schema needs an argument that {masked}."
        elif masked and not as_then and self.made.verdict != "deny":
            named = added.get("properties", {})
            wide = added.keys() - {"properties", "required", "type"}
            if wide or any(hidden(self.raw, (name,)) for name in named):
                yield f"The schema needs an argument that {masked}."

    def _settled_without(
        self, tool: ToolPolicy, rules: Collection[str], budget_names: Collection[str]
    ) -> bool:
        """Whether the rules that can be checked decide the call by themselves."""
        trial = Assessment(self._setting.runtime, self.identity, tool.name, self.raw)
        trial.frozen, trial.tool = (
            self.frozen,
            replace(
                tool,
                rules=tuple(rule for rule in tool.rules if rule.id not in rules),
                meters=tuple(meter for meter in tool.meters if meter.budget not in budget_names),
            ),
        )
        trial.judge(replace(self.policy, by_any_name={tool.name: trial.tool}))
        decision = trial.decision()
        kinds = {rule.kind for rule in tool.rules if rule.id in rules}
        may_deny = budget_names or kinds & {"deny", "require"}
        asks = decision.verdict == "ask" and decision.rule != IRREVERSIBLE and not may_deny
        if settled := (asks or decision.verdict == "deny"):
            self.made = decision
        return settled

    def _masked_under_grant(self) -> bool:
        grant, args = self.consult().grant, self.record["args"]
        return grant is not None and any(hidden(args, (name,)) for name in grant["pinned"])

    def _meter_needs(self, meter: Meter) -> str | None:
        return self.needs().missing(meter.amount, meter.by, meter.limit)

    def _unsure_spend(self, meter: Meter) -> str | None:
        period, pruned = self._period(meter), self._setting.pruned_before
        if meter.per == "session":
            partial = bool(self.gaps.start)
        else:
            partial = bool(pruned and budgets.window(meter.per, meter.zone, pruned)[0] == period)
        if partial:
            return "earlier calls may have been pruned"
        return self._setting.unsure_spend.get((meter.budget, period))

    def _period(self, meter: Meter) -> str:
        charge = evaluate.Charge(meter, "", Decimal(0), Decimal(0))
        store = self._setting.runtime.store
        return budgets.look_up(store, self.policy, self.identity, [charge])[0].counter[2]
