"""The core's verdict on one call, with the result of each rule."""

from __future__ import annotations

from typing import NamedTuple

from gateway.core.decide import Ask, Deny, Verdict
from gateway.core.refusals import Refusal
from gateway.core.types import Decision, Snapshot
from gateway.policy.cel.compiler import RuleError, Unmet
from gateway.policy.compiled import Rule
from gateway.policy.evaluate import rule_results, values_for
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.session import RuntimeSession
from gateway.runtime.snapshot import as_decision, try_call

_KINDS = {"deny": ("deny", "require"), "ask": ("ask",), "allow": ("allow",)}


class CallTrace(NamedTuple):
    call: Evaluation
    verdict: Verdict
    snapshot: Snapshot
    rules: list[tuple[Rule, bool | RuleError]]  # empty if the call did not reach the rules

    @property
    def decision(self) -> Decision:
        return as_decision(self.verdict)

    @property
    def refusal(self) -> Refusal | None:
        return self.verdict.refusal if type(self.verdict) is Deny else None

    @property
    def reached_rules(self) -> list[Rule]:
        """The rules that did what they were written for."""
        return [
            rule
            for rule, value in self.rules
            if value is (rule.kind != "require")
            or (rule.kind == "require" and isinstance(value, Unmet))
        ]

    @property
    def deciding_rules(self) -> list[str]:
        """The rule that is reported, and any others that would give the same verdict."""
        verdict, reported, _ = self.decision
        alike = [rule.id for rule in self.reached_rules if rule.kind in _KINDS[verdict]]
        asks = self.verdict.asks if type(self.verdict) is Ask else ()
        return list(dict.fromkeys(filter(None, (reported, *alike, *asks))))


def trace_call(session: RuntimeSession, name: str, args: object) -> CallTrace:
    """Decide a call as `session.check` does, with no effect."""
    runtime, rules = session.runtime, []
    call = Evaluation(runtime.store, session.identity, name, args)
    call.evaluate_policy(runtime.loader.loaded)
    if call.tool and call.frozen:
        values = values_for(call.policy, call.identity, call.memory, call.tool, call.frozen.json)
        rules = list(zip(call.tool.rules, rule_results(call.tool, values), strict=True))
    return CallTrace(call, *try_call(runtime.store, runtime.breakers, call), rules)
