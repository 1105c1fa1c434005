"""Running a policy's `tests`, and finding the rules that none of them reached."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.base.errors import SessionError
from gateway.base.jsonvalue import dump_text
from gateway.base.text import nearest, shorten
from gateway.policy.cases import VERDICTS, Case, Step
from gateway.policy.compiled import Policy
from gateway.workbench.dry import DryEngine
from gateway.workbench.explain import RuleAccount, rule_accounts
from gateway.workbench.playing import Played, Player
from gateway.workbench.written import WrittenRule, written_rules


@dataclass
class Outcome:
    name: str
    line: int | None  # of the step that failed, or else of the test
    failure: str | None = None
    doubts: list[str] = field(default_factory=list)  # why a pass may prove less than it seems
    rules: list[RuleAccount] = field(default_factory=list)  # as the call that failed found them


@dataclass(frozen=True)
class Report:
    outcomes: list[Outcome]
    rules: list[WrittenRule]
    unreached: list[WrittenRule]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]


def run_tests(engine: DryEngine) -> Report:
    """Each has a session of its own, and budgets that nothing has drawn on."""
    policy = engine.policy
    reached: set[tuple[str, str]] = set()
    outcomes = [_run(engine, index, case, reached) for index, case in enumerate(policy.file.tests)]
    rules = written_rules(policy)
    missed = [one for one in rules if not any((tool, one.id) in reached for tool in one.tools)]
    return Report(outcomes, rules, missed)


def title(case: Case, masked_by: Policy) -> str:
    if case.name:
        return case.name
    last = [step for step in case.sequence if step.call is not None][-1]
    entry = masked_by.by_any_name.get(str(last.call))
    args = (entry or masked_by).masker.for_record(last.args or {})
    return shorten(f"{last.call} {dump_text(args)}", 80)


def _run(engine: DryEngine, index: int, case: Case, reached: set[tuple[str, str]]) -> Outcome:
    policy = engine.policy
    outcome = Outcome(title(case, policy), policy.document.problem(("tests", index), "").line)
    try:
        player = Player(engine, case)
    except SessionError as error:
        outcome.failure = str(error)
        return outcome
    steps = case.sequence
    for number, step in enumerate(steps):
        played = player.play(step, run=number < len(steps) - 1 or _needs_running(step))
        if played is None:
            continue
        if failure := _failure(step, played, policy):
            place = ("tests", index, "steps", number - 1)
            outcome.line = policy.document.problem(place, "").line
            call = played.trial.call
            outcome.failure = (call.tool or policy).masker.knowing(call.sent).text(failure)
            with player.in_place():
                outcome.rules = rule_accounts(played.trial)
            break
        outcome.doubts += _doubts(step, played, player)
        ids = [finding.rule.id for finding in played.trial.findings if finding.reached]
        ids += filter(None, [_withheld_by(played)])
        reached.update((played.trial.call.tool_name, id) for id in ids)
    return outcome


def _needs_running(step: Step) -> bool:
    scripted = step.model_fields_set & {"result", "error", "approve"}
    return bool(scripted) or step.expect not in VERDICTS


def _withheld_by(played: Played) -> str | None:
    tool, result = played.trial.call.tool, played.result
    rules = tool.withholds if tool else ()
    return next((rule.id for rule in rules if result and rule.id == result.rule), None)


def _failure(step: Step, played: Played, policy: Policy) -> str | None:
    decision, result = played.trial.decision, played.result
    if step.call in policy.absent:
        return f"`{step.call}` has no definition. Name its file with --tools, or under `sources`."
    if step.expect in VERDICTS or result is None:
        wanted, got = str(step.expect), str(decision.verdict)
        rules, told = played.trial.deciding, decision.reason
    else:
        # A step that only sets the scene must go as written, or what follows proves nothing.
        wanted, got, told = step.expect or _implied(step), result.status, result.content
        rules = list(dict.fromkeys(filter(None, (result.rule, *played.trial.deciding))))
    if got != wanted:
        by = f" by `{rules[0]}`" if rules else ""
        hint = "Add `approve: true`, or `expect: ask`." if got == "pending" else shorten(told, 400)
        return f"Expected {wanted}, but got {got}{by}. {hint}".rstrip()
    if step.rule is not None and step.rule not in rules:
        by = " and ".join(f"`{rule}`" for rule in rules) or "no rule"
        return f"Expected {wanted} by `{step.rule}`, but it was by {by}."
    if step.says is not None and step.says not in told:
        return f"Expected it to say `{step.says}`, but it said: {shorten(told, 400) or 'nothing.'}"
    if step.approve is not None and decision.verdict != "ask":
        return f"`approve` answers a request, but the verdict was {decision.verdict}."
    return None


def _implied(step: Step) -> str:
    return "rejected" if step.approve is False else "ok" if step.error is None else "error"


def _doubts(step: Step, played: Played, player: Player) -> Iterator[str]:
    call, refusal = played.trial.call, played.trial.refusal
    if call.tool and "now" in call.tool.reads and not player.knows_the_time:
        yield f"The rules of `{call.tool.name}` read the time. Set it with `at`."
    if refusal is None or step.rule is not None or step.expect not in ("deny", "denied"):
        return
    misspelt = call.tool is None and refusal.rule == "allowlist"
    misspelt = misspelt and nearest(str(step.call), call.policy.tools) is not None
    if misspelt or refusal.broken or refusal.status == "invalid":
        fix = f"If that is meant, add `rule: {dump_text(refusal.rule)}`."
        yield f"It may be denied by a slip. {refusal.reason} {fix}"
