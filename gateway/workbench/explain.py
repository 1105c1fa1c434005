"""Each step of a decision, and each rule with the values that it saw."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten
from gateway.base.units import amount_text
from gateway.core import wording
from gateway.core.budgets import left_of
from gateway.core.decide import Admit
from gateway.core.refusals import Code
from gateway.core.types import Budget
from gateway.policy.cel.compiler import RuleError, Unmet
from gateway.policy.compiled import Rule, ToolPolicy
from gateway.policy.evaluate import refusal_for
from gateway.runtime.evaluation import Evaluation
from gateway.workbench.explain_terms import term_values
from gateway.workbench.rule_sources import source_rules
from gateway.workbench.trace import CallTrace

_EFFECTS = {"deny": "denies", "require": "denies", "ask": "asks", "allow": "allows"}
# The step at which a call stops, by the rule that refuses it before its arguments are accepted.
_STOPS_AT = {"parse": "parse", "allowlist": "allowlist", "pinned": "allowlist", "scopes": "scopes"}


@dataclass(frozen=True)
class RuleReport:
    id: str
    kind: str
    expression: str
    line: int | None
    outcome: str
    reason: str
    values: dict[str, Any]  # by the text of each term; secrets are masked
    missing: dict[str, str]  # the terms that have no value, and why


@dataclass(frozen=True)
class StepReport:
    step: str
    outcome: str  # pass, stop or ask
    detail: str
    rules: list[RuleReport] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    tool: str
    verdict: str
    rule: str | None
    reason: str
    steps: list[StepReport]


def explain(trace: CallTrace, is_hook: bool) -> Explanation:
    call, (verdict, rule, reason) = trace.call, trace.decision
    reason, steps = call.masker.knowing(call.sent).text(reason), []
    stops_at = _STOPS_AT.get(str(rule), "schema") if trace.refusal and not call.frozen else None
    for step in _steps(trace, reason, is_hook):
        steps.append(
            replace(step, outcome="stop", detail=reason) if step.step == stops_at else step
        )
        if steps[-1].outcome == "stop":
            break
    return Explanation(call.tool_name, verdict, rule, reason, steps)


def rule_reports(trace: CallTrace) -> list[RuleReport]:
    """Describe the tool's rules, in the order that they are written."""
    call = trace.call
    lines = {r.id: r.line for r in source_rules(call.policy) if call.tool_name in r.tools}
    reports = [_rule_report(call, rule, value, lines.get(rule.id)) for rule, value in trace.rules]
    return sorted(reports, key=lambda report: report.line or 0)


def _steps(trace: CallTrace, reason: str, is_hook: bool) -> Iterator[StepReport]:
    """Yield the steps in order. The caller stops at the step that refuses the call."""
    call, refusal = trace.call, trace.refusal
    yield StepReport("parse", "pass", "The arguments are a JSON object.")
    tool = call.policy.by_any_name.get(call.name)
    listed = f"`{tool.name}` is listed, with the effect {tool.effect}." if tool else ""
    yield StepReport("allowlist", "pass", listed)
    assert tool is not None
    held = f"`{call.identity.principal}` holds {', '.join(sorted(tool.scopes))}."
    yield StepReport("scopes", "pass", held if tool.scopes else "It needs none.")
    yield StepReport("schema", "pass", _arguments(call))
    rules = rule_reports(trace)
    if refusal and refusal.rule in {rule.id for rule in rules}:
        yield StepReport("rules", "stop", "A denial beats every other rule.", rules)
    outcome = "ask" if any(rule.outcome == "asks" for rule in rules) else "pass"
    yield StepReport("rules", outcome, "None denies it." if rules else "It has none.", rules)
    if refusal:
        is_limit = refusal.code is Code.CALL_LIMIT or refusal.rule.startswith("budgets.")
        yield StepReport("budgets" if is_limit else "approval", "stop", reason)
    spend = " ".join(map(_spend, trace.snapshot.budgets))
    yield StepReport("budgets", "pass", spend or "It draws on none.")
    if type(trace.verdict) is Admit:
        detail = "A grant covers it." if trace.verdict.approver else "Nobody is asked."
        yield StepReport("approval", "pass", detail)
    else:
        who = tool.quorum.for_user(call.identity.user) if tool.quorum.needs_names else "a person"
        detail = f"{reason} It waits up to {tool.approval_timeout:g} s for {who}."
        yield StepReport("approval", "ask", detail)
    yield StepReport("run", "pass", "Claude Code would run it." if is_hook else _how_it_runs(tool))


def _arguments(call: Evaluation) -> str:
    if call.frozen is None or call.tool is None:
        return ""
    final, sent = call.frozen.json, call.sent or {}
    masked = call.masker.for_record(final)
    groups = {
        "Bound by the host": [name for name in final if name in call.tool.bind],
        "By default": [name for name in final if name not in sent and name not in call.tool.bind],
        "Repaired or converted": [n for n in sent if n not in final or final[n] != sent[n]],
    }
    notes = [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
    return " ".join([shorten(dump_text(masked), 2000), *notes])


def _rule_report(
    call: Evaluation, rule: Rule, value: bool | RuleError, line: int | None
) -> RuleReport:
    assert call.tool is not None and call.frozen is not None
    if isinstance(value, RuleError):
        outcome = "denies" if isinstance(value, Unmet) else "denies, as it can't be checked"
        reason = wording.reason(refusal_for(call.tool, [(rule, value)], "").refusal)
    elif value is (rule.kind == "require"):
        outcome, reason = "is met" if value else "does not apply", ""
    else:
        outcome, reason = _EFFECTS[rule.kind], rule.reason
    text = " ".join(rule.expression.text.split())
    reason = call.masker.knowing(call.frozen.json).text(reason)
    return RuleReport(rule.id, rule.kind, text, line, outcome, reason, *term_values(call, rule))


def _spend(budget: Budget) -> str:
    amount, left, limit = map(amount_text, (budget.amount, left_of(budget), budget.limit))
    name, per = budget.name, budget.per
    return f"It takes {amount} from `{name}`, which has {left} left of {limit} per {per}."


def _how_it_runs(tool: ToolPolicy) -> str:
    settings, timeout = tool.entry.sandbox, tool.entry.timeout
    if tool.tool.runner:
        where = "on its MCP server"
    elif settings is None or not settings.confine:
        where = "unconfined"
    else:
        keys = ("read", "write", "network", "env")
        grants = [f"{key} {', '.join(given)}" for key in keys if (given := getattr(settings, key))]
        where = f"confined ({'; '.join(grants) or 'no grants'})"
    deadline = "with no deadline" if math.isinf(timeout) else f"for up to {timeout:g} s"
    later = "".join(f" `{rule.id}` may withhold its result." for rule in tool.withholds)
    return f"It would run {where}, {deadline}.{later}"
