"""Each step of a decision, and each rule with the values that it saw."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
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
from gateway.policy.cel.analysis import ExpressionFault
from gateway.policy.cel.compiler import RuleError, Unmet
from gateway.policy.compiled import Rule, ToolPolicy
from gateway.policy.evaluate import refusal_for
from gateway.policy.values import Values
from gateway.runtime.evaluation import Evaluation
from gateway.tooling.shape import Shape
from gateway.workbench.rule_sources import source_rules
from gateway.workbench.trace import CallTrace

_EFFECTS = {"deny": "denies", "require": "denies", "ask": "asks", "allow": "allows"}
# The step at which a call stops, by the rule that refuses it before its arguments are accepted.
_STOPS_AT = {"parse": "parse", "allowlist": "allowlist", "pinned": "allowlist", "scopes": "scopes"}
TOKEN = re.compile(
    r"""[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"|[A-Za-z_]\w*|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|&&|\|\||[<>=!]=|\S",
    re.DOTALL,
)
_ROOTS = ("args", "context", "session", "now")
_OPEN = Shape.of({"type": "object", "additionalProperties": True})
_VARIABLES = dict.fromkeys(_ROOTS, _OPEN) | {"now": Shape.typed("timestamp")}
_LONGEST_TERM = 100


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
    return RuleReport(rule.id, rule.kind, text, line, outcome, reason, *_term_values(call, rule))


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


def _term_values(call: Evaluation, rule: Rule) -> tuple[dict[str, Any], dict[str, str]]:
    """Return each term's masked value and, for a term with no value, the reason."""
    tool, policy = call.tool, call.policy
    assert tool is not None and call.frozen is not None
    args = call.frozen.json
    masker = call.masker
    values, missing = {}, {}
    for term in dict.fromkeys(_terms(rule.expression.text, policy.compiler.is_host_function)):
        try:
            expression = policy.compiler.compile(term, _VARIABLES)
        except ExpressionFault:
            continue  # it reads a loop's variable, so it has no one value
        label = shorten(" ".join(term.split()), _LONGEST_TERM)
        seen = Values(
            policy, call.identity, call.memory, expression.reads, args, None, tool.arguments.shape
        )
        try:
            value = expression.evaluate_as_json(seen)
        except RuleError as error:
            missing[label] = masker.knowing(args).text(str(error))
            continue
        # Mask the value under its own name, since the name is what marks a secret.
        secret = next(filter(masker.is_secret, re.findall(r"\w+", term)), "")
        name = secret if not isinstance(value, bool) else ""
        (values[label],) = masker.for_record({name: value}).values()
    return values, missing


def _terms(text: str, is_function: Callable[[str], bool]) -> Iterator[str]:
    tokens = list(TOKEN.finditer(text))
    words = [token[0] for token in tokens] + ["", "", ""]
    closing, opened = {}, []
    for at, word in enumerate(words):
        if word in ("(", "["):
            opened.append(at)
        elif word in (")", "]") and opened:
            closing[opened.pop()] = at
    for start, word in enumerate(words):
        called = is_function(word) and words[start + 1 : start + 2] == ["("]
        if not (called or word in _ROOTS) or words[start - 1] == ".":
            continue
        end = closing.get(start + 1, start) if called else start
        while True:
            if end + 1 in closing and words[end + 1] == "[":
                end = closing[end + 1]
            elif words[end + 1] != "." or not words[end + 2].isidentifier():
                break
            elif words[end + 3] != "(":
                end += 2
            elif word == "now" and end + 3 in closing:
                end = closing[end + 3]
            else:
                break
        yield text[tokens[start].start() : tokens[end].end()]
