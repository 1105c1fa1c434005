"""The pipeline's decision on one call, with what each rule made of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from gateway.core.refusals import Refusal
from gateway.core.types import Decision
from gateway.policy import evaluate
from gateway.policy.compiled import Rule
from gateway.runtime.evaluation import Assessment, Standing
from gateway.runtime.session import RuntimeSession


@dataclass(frozen=True)
class Finding:
    """`unmet`: it needs a fact that is not known. `broken`: it can't be evaluated. Both deny."""

    rule: Rule
    state: Literal["applies", "quiet", "unmet", "broken"]
    reason: str = ""

    @property
    def reached(self) -> bool:
        """Whether it did what it was written for."""
        return self.state == "applies" or (self.state == "unmet" and self.rule.kind == "require")


@dataclass(frozen=True)
class Trial:
    call: Assessment
    decision: Decision
    findings: list[Finding]  # empty if the call did not get as far as the rules
    standing: Standing | None
    refusal: Refusal | None

    @property
    def deciding(self) -> list[str]:
        """The rule that is reported, and any others that would give the same verdict."""
        kinds = {"deny": ("deny", "require")}.get(self.decision.verdict, (self.decision.verdict,))
        alike = [one.rule.id for one in self.findings if one.reached and one.rule.kind in kinds]
        asks = self.standing.asks if self.standing and self.decision.verdict == "ask" else ()
        return list(dict.fromkeys(filter(None, (self.decision.rule, *alike, *asks))))


def try_call(conversation: RuntimeSession, name: str, args: object) -> Trial:
    """As `session.check`: it has no effect."""
    call = Assessment(conversation.runtime, conversation.identity, name, args)
    call.judge(conversation.runtime.policy)
    findings = [_alone(call, rule) for rule in call.tool.rules] if call.tool and call.frozen else []
    try:
        return Trial(call, call.decision(), findings, call.consult(), None)
    except Refusal as refusal:
        return Trial(call, call.decision(), findings, None, refusal)


def _alone(call: Assessment, rule: Rule) -> Finding:
    assert call.tool is not None and call.frozen is not None
    tool = replace(call.tool, rules=(rule,), meters=(), effect="read")
    try:
        judgement = evaluate.judge(call.policy, call.identity, call.memory, tool, call.frozen.json)
    except Refusal as refusal:
        if refusal.reason == rule.reason:
            return Finding(rule, "applies", rule.reason)
        return Finding(rule, "broken" if refusal.broken else "unmet", refusal.reason)
    applies = judgement.asks or judgement.allowed_by
    return Finding(rule, "applies", rule.reason) if applies else Finding(rule, "quiet")
