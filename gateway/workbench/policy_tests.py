"""Runs a policy's `tests`, and finds the rules that no test reached."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import SessionError, ToolError
from gateway.base.jsonvalue import dump_text
from gateway.base.text import nearest, shorten
from gateway.core.refusals import Code
from gateway.core.types import Result
from gateway.policy.cases import VERDICTS, Case, Step
from gateway.policy.compiled import Policy
from gateway.policy.permissions import resolve
from gateway.runtime.messages import NO_WAIT
from gateway.runtime.session import RuntimeSession, open_session
from gateway.workbench.dry import DryRuntime, going_by
from gateway.workbench.explain import RuleReport, rule_reports
from gateway.workbench.rule_sources import SourceRule, source_rules
from gateway.workbench.trace import CallTrace, trace_call

_POLICY_FOLDER = "${POLICY_FOLDER}"


@dataclass
class CaseResult:
    name: str
    line: int | None  # of the step that failed, or else of the test
    failure: str | None = None
    warnings: list[str] = field(default_factory=list)  # why a pass may prove less than it seems
    rules: list[RuleReport] = field(default_factory=list)  # for the call that failed


class Report(NamedTuple):
    results: list[CaseResult]
    rules: list[SourceRule]
    unreached: list[SourceRule]

    @property
    def failed(self) -> list[CaseResult]:
        return [result for result in self.results if result.failure]


class ScriptedSession:
    """A session that plays the steps of one test. Use it under `going_by(session.clock)`."""

    def __init__(self, dry: DryRuntime, case: Case) -> None:
        """Raises SessionError."""
        dry.reset()
        self._dry, self._policy_folder = dry, dry.runtime.policy.document.folder.resolve()
        # The clock stands still, so that no budget's period can end in the middle of a test.
        self._now, self.is_time_set = time.time(), False
        folder = str(resolve(self._policy_folder, self._expand(case.cwd)))
        context = (dry.hook_context(folder) if dry.is_hook else {}) | self._expand(case.context)
        identity = open_session(
            dry.runtime,
            case.principal,
            scopes=case.scopes,
            context=context,
            user=case.user_id,
            tenant=case.tenant,
        ).identity
        self._session = RuntimeSession(dry.runtime, replace(identity, folder=folder))

    def clock(self) -> float:
        return self._now

    def play(self, step: Step, *, run: bool = True) -> tuple[CallTrace | None, Result | None]:
        """Return the trace if the step has a call, and the result if that call was also run."""
        self._now = (self._now if step.at is None else step.at) + (step.after or 0)
        self.is_time_set |= step.at is not None
        self._dry.function_results |= step.functions
        if step.user is not None:
            self._session.new_turn()
            self._session.trust(self._expand(step.user))
        if step.call is None:
            return None, None
        args = self._expand(step.args)
        trace = trace_call(self._session, step.call, args)
        if not run:
            return trace, None
        error = None if step.error is None else ToolError(step.error)
        self._dry.tool_results[trace.call.tool_name] = error or self._expand(step.result)
        result = run_blocking(self._session.submit(step.call, args, Caller(), None, NO_WAIT)).result
        if result.status == "pending" and step.approve is not None:
            self._dry.answer(result.id, step.approve)
            result = run_blocking(self._session.resume(result.id, Caller(), NO_WAIT)).result
        return trace, result

    def _expand(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._expand(member) for member in value]
        if isinstance(value, str):
            return value.replace(_POLICY_FOLDER, str(self._policy_folder))
        return value


def run_tests(dry: DryRuntime) -> Report:
    """Run each test in a session of its own, with budgets that nothing has drawn on."""
    policy = dry.runtime.policy
    reached: set[tuple[str, str]] = set()
    results = [_run(dry, index, case, reached) for index, case in enumerate(policy.file.tests)]
    rules = source_rules(policy)
    missed = [one for one in rules if not any((tool, one.id) in reached for tool in one.tools)]
    return Report(results, rules, missed)


def _title(case: Case, policy: Policy) -> str:
    last = [step for step in case.sequence if step.call is not None][-1]
    args = policy.by_any_name.get(str(last.call), policy).masker.for_record(last.args or {})
    return shorten(f"{last.call} {dump_text(args)}", 80)


def _run(dry: DryRuntime, index: int, case: Case, reached: set[tuple[str, str]]) -> CaseResult:
    policy, steps = dry.runtime.policy, case.sequence
    name, line = (
        case.name or _title(case, policy),
        policy.document.problem(("tests", index), "").line,
    )
    try:
        session = ScriptedSession(dry, case)
    except SessionError as error:
        return CaseResult(name, line, str(error))
    warnings: list[str] = []
    with going_by(session.clock):
        for number, step in enumerate(steps):
            is_scripted = bool(step.model_fields_set & {"result", "error", "approve"})
            must_run = number < len(steps) - 1 or is_scripted or step.expect not in VERDICTS
            trace, result = session.play(step, run=must_run)
            if trace is None:
                continue
            call = trace.call
            if failure := _failure(step, trace, result):
                line = policy.document.problem(("tests", index, "steps", number - 1), "").line
                failure = call.masker.knowing(call.sent).text(failure)
                return CaseResult(name, line, failure, warnings, rule_reports(trace))
            warnings += _warnings(step, trace, session)
            withholds = call.tool.withholds if call.tool else ()
            withholding = [rule for rule in withholds if result and rule.id == result.rule]
            reached.update((call.tool_name, rule.id) for rule in trace.reached_rules + withholding)
    return CaseResult(name, line, None, warnings)


def _failure(step: Step, trace: CallTrace, result: Result | None) -> str | None:
    decision = trace.decision
    if step.call in trace.call.policy.absent:
        return f"`{step.call}` has no definition. Name its file with --tools, or under `sources`."
    if step.expect in VERDICTS or result is None:
        wanted, got = str(step.expect), str(decision.verdict)
        rules, told = trace.deciding_rules, decision.reason
    else:
        # A step with no `expect` must go as written, or the later steps prove nothing.
        implied = "rejected" if step.approve is False else "ok" if step.error is None else "error"
        wanted, got, told = step.expect or implied, result.status, result.content
        rules = list(dict.fromkeys(filter(None, (result.rule, *trace.deciding_rules))))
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


def _warnings(step: Step, trace: CallTrace, session: ScriptedSession) -> Iterator[str]:
    call, refusal = trace.call, trace.refusal
    if call.tool and "now" in call.tool.reads and not session.is_time_set:
        yield f"The rules of `{call.tool.name}` read the time. Set it with `at`."
    if refusal is None or step.rule is not None or step.expect not in ("deny", "denied"):
        return
    is_misspelt = refusal.code is Code.UNKNOWN_TOOL and nearest(str(step.call), call.policy.tools)
    if is_misspelt or refusal.is_policy_fault or refusal.status == "invalid":
        fix = f"If that is meant, add `rule: {dump_text(refusal.rule)}`."
        yield f"It may be denied by a slip. {trace.decision.reason} {fix}"
