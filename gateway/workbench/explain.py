"""Each step of a decision, and each rule with the values that it saw."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten
from gateway.base.units import amount_text
from gateway.policy.compiled import ToolPolicy
from gateway.runtime import budgets
from gateway.runtime.evaluation import Assessment
from gateway.workbench.explain_terms import values_seen
from gateway.workbench.playing import Player
from gateway.workbench.trial import Finding, Trial
from gateway.workbench.written import written_rules

_EFFECTS = {"deny": "denies", "require": "denies", "ask": "asks", "allow": "allows"}
_STOPPED_AT = {"parse": "parse", "schema": "schema", "scopes": "scopes"}
_STOPPED_AT |= dict.fromkeys(("allowlist", "pinned"), "allowlist")


@dataclass(frozen=True)
class RuleAccount:
    id: str
    kind: str
    expression: str
    line: int | None
    outcome: str
    reason: str
    values: dict[str, Any]  # by the text of each term; secrets are masked
    missing: dict[str, str]  # the terms that have no value, and why


@dataclass(frozen=True)
class StepAccount:
    step: str
    outcome: str  # pass, stop or ask
    detail: str
    rules: list[RuleAccount] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    tool: str
    verdict: str
    rule: str | None
    reason: str
    steps: list[StepAccount]


def explain(player: Player, trial: Trial) -> Explanation:
    call, decision = trial.call, trial.decision
    masker = (call.tool or call.policy).masker.knowing(call.sent)
    steps = []
    with player.in_place():
        for step in _steps(player, trial):
            passed = step.outcome == "pass"
            steps.append(step if passed else replace(step, detail=masker.text(step.detail)))
            if step.outcome == "stop":
                break
    reason = masker.text(decision.reason)
    return Explanation(call.tool_name, decision.verdict, decision.rule, reason, steps)


def rule_accounts(trial: Trial) -> list[RuleAccount]:
    """In the order that they are written."""
    call = trial.call
    lines = {r.id: r.line for r in written_rules(call.policy) if call.tool_name in r.tools}
    accounts = [_account(call, finding, lines.get(finding.rule.id)) for finding in trial.findings]
    return sorted(accounts, key=lambda account: account.line or 0)


def _steps(player: Player, trial: Trial) -> Iterator[StepAccount]:
    call, refusal = trial.call, trial.refusal
    early = refusal and not call.frozen and _STOPPED_AT.get(refusal.rule, "schema")

    def step(name: str, detail: str) -> StepAccount:
        if refusal and early == name:
            return StepAccount(name, "stop", refusal.reason)
        return StepAccount(name, "pass", detail)

    yield step("parse", "The arguments are a JSON object.")
    tool = call.policy.by_any_name.get(call.name)
    yield step(
        "allowlist", f"`{tool.name}` is listed, with the effect {tool.effect}." if tool else ""
    )
    assert tool is not None
    held = f"`{call.identity.principal}` holds {', '.join(sorted(tool.scopes))}."
    yield step("scopes", held if tool.scopes else "It needs none.")
    yield step("schema", _arguments(call))
    accounts = rule_accounts(trial)
    if refusal and refusal.rule in {account.id for account in accounts}:
        yield StepAccount("rules", "stop", "A denial beats every other rule.", accounts)
    asking = any(account.outcome == "asks" for account in accounts)
    detail = "None denies it." if accounts else "It has none."
    yield StepAccount("rules", "ask" if asking else "pass", detail, accounts)
    if refusal:
        budgetary = refusal.rule.startswith("budgets.") or refusal.rule == budgets.CALLS
        yield StepAccount("budgets" if budgetary else "approval", "stop", refusal.reason)
    assert trial.standing is not None
    spend = " ".join(map(_spend, trial.standing.holds))
    yield StepAccount("budgets", "pass", spend or "It draws on none.")
    if trial.decision.verdict == "ask":
        who = tool.quorum if tool.quorum.needs_names else "a person"
        wait = f"It waits up to {tool.approval_timeout:g} s for {who}."
        yield StepAccount("approval", "ask", f"{trial.decision.reason} {wait}")
    else:
        granted = trial.standing.grant is not None
        yield StepAccount(
            "approval", "pass", "A grant covers it." if granted else "Nobody is asked."
        )
    yield StepAccount("run", "pass", _running(player, tool))


def _arguments(call: Assessment) -> str:
    if call.frozen is None or call.tool is None:
        return ""
    final, sent = call.frozen.json, call.sent or {}
    masked = call.tool.masker.for_record(final)
    groups = {
        "Bound by the host": [name for name in final if name in call.tool.bind],
        "By default": [name for name in final if name not in sent and name not in call.tool.bind],
        "Repaired or converted": [n for n in sent if n not in final or final[n] != sent[n]],
    }
    notes = [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
    return " ".join([shorten(dump_text(masked), 2000), *notes])


def _account(call: Assessment, finding: Finding, line: int | None) -> RuleAccount:
    assert call.tool is not None and call.frozen is not None
    rule, masker = finding.rule, call.tool.masker.knowing(call.frozen.json)
    outcome = {
        "applies": _EFFECTS[rule.kind],
        "quiet": "is met" if rule.kind == "require" else "does not apply",
        "unmet": "denies",
        "broken": "denies, as it can't be checked",
    }[finding.state]
    text = " ".join(rule.expression.text.split())
    reason = masker.text(finding.reason)
    return RuleAccount(rule.id, rule.kind, text, line, outcome, reason, *values_seen(call, rule))


def _spend(hold: budgets.Hold) -> str:
    charge = hold.charge
    amount, left, limit = map(amount_text, (charge.amount, hold.left, charge.limit))
    budget, per = charge.meter.budget, charge.meter.per
    return f"It takes {amount} from `{budget}`, which has {left} left of {limit} per {per}."


def _running(player: Player, tool: ToolPolicy) -> str:
    settings = tool.entry.sandbox
    if player.runtime.is_hook:
        return "Claude Code would run it."
    if tool.tool.runner:
        where = "on its MCP server"
    elif settings is None or not settings.confine:
        where = "unconfined"
    else:
        keys = ("read", "write", "network", "env")
        grants = [f"{key} {', '.join(given)}" for key in keys if (given := getattr(settings, key))]
        where = f"confined ({'; '.join(grants) or 'no grants'})"
    later = "".join(f" `{rule.id}` may withhold its result." for rule in tool.withholds)
    return f"It would run {where}, for up to {tool.entry.timeout:g} s.{later}"
