"""From a call's attempts to its settlement: the result for the model, the writes and the record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from gateway.base import diagnostics
from gateway.base.jsonvalue import dump_text
from gateway.base.masking import Masker
from gateway.base.running import Outcome
from gateway.core import failures, wording
from gateway.core.budgets import ZERO
from gateway.core.decide import Admit
from gateway.core.settle import CallOutcome, ResultCheck, classify_outcome, settle
from gateway.core.types import Result, StoredCall
from gateway.core.writes import Write
from gateway.policy import evaluate
from gateway.policy.cel.compiler import RuleError
from gateway.policy.compiled import Rule, ToolPolicy
from gateway.policy.values import Values
from gateway.runtime import budgets, memory_updates, records, requests
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.messages import Receipt
from gateway.runtime.writer import Target
from gateway.tooling.images import illustrated

if TYPE_CHECKING:
    from gateway.runtime.execution import Run
    from gateway.runtime.runtime import Runtime

Warn = Callable[[str], None]


@dataclass(slots=True)
class Settlement:
    """All that ending a call takes. Working it out may evaluate rules, so that is done first."""

    evaluation: Evaluation
    outcome: CallOutcome
    result: Result
    writes: Sequence[Write]
    target: Target | None
    memory_updates: Sequence[Callable[[], object]]
    record: dict[str, Any]
    lock_keys: Sequence[object]
    is_plain: bool  # see `Receipt`
    superseded_by: Result | None = None  # set if another process has abandoned the call


def conclude(
    runtime: Runtime, call: Evaluation, row: StoredCall | None, admit: Admit, run: Run
) -> Settlement:
    attempts = run.attempts
    tool, traits, who, policy = call.tool, call.result.tool, call.identity, call.policy
    assert tool is not None and traits is not None and call.frozen is not None
    last, args = attempts[-1], call.frozen.json
    masker = call.masker.knowing(args)
    values = Values(
        policy, who, call.memory, tool.reads_afterwards, args, last.result, tool.arguments.shape
    )

    def warn(problem: str) -> None:
        about = {"tool": tool.name, "call": admit.id}
        diagnostics.warning(
            "call_problem", "`{tool}`: {problem}", problem=masker.text(problem), **about
        )

    check, rule, trouble = _check_result(tool, last, values, warn)
    outcome = classify_outcome(traits, attempts, check, bool(tool.withholds))
    if last.kind == "returned":
        text, value, logged = _shown(call, _as_judged(last) if tool.withholds else last)
        if trouble:
            text = f"{wording.failure(outcome.status, trouble)}\nIt returned: {text}"
    else:
        text, value, logged = _failure_text(tool, outcome, attempts), None, None
    result = _result(call, admit, outcome, last, (text, value), rule)
    if last.blocked or last.notes:
        _report(tool, admit.id, last, masker, warn)

    record = records.outcome(run, outcome, text, logged, masker, runtime.store.keys)
    record |= who.user_fields()
    costs = _costs(call, outcome, values, warn) if admit.budgets else ()
    if costs:
        record["spend"] = budgets.spend_field(admit.budgets, costs)
    is_tainted = who.root in runtime.tainted_sessions
    updates = memory_updates.after_call(
        call, result, outcome, values, last.result, is_tainted, warn
    )
    was_cut_short = last.kind == "cancelled" or last.stopped_by in ("cancelled", "store")
    if not (was_cut_short or run.paused):
        runtime.breakers.call_ended(tool, who, is_outage=failures.is_outage(traits, last))

    writes = settle(admit, who, traits, outcome, costs, run.paused)
    # Whoever resumes a call sends no arguments, so the rules need them beside the stored result.
    kept_args = args if admit.request else None
    target = row and Target(row, result, args=kept_args)
    lock_keys = (call.digest(), who.lock_key) if traits.exclusive or updates else ()
    is_plain = result.content == text
    return Settlement(call, outcome, result, writes, target, updates, record, lock_keys, is_plain)


def deliver(runtime: Runtime, settlement: Settlement, is_written: bool) -> Receipt:
    """Return the receipt for a settled call. `is_written` is false if its write is still queued."""
    call, outcome = settlement.evaluation, settlement.outcome
    root = call.identity.root
    if outcome.taints and is_written:
        runtime.tainted_sessions.add(root)
    elif outcome.taints and call.policy.follows_data and root not in runtime.tainted_sessions:
        is_read = call.tool is not None and call.tool.effect == "read"
        return Receipt(held_back(settlement.result, is_read=is_read))
    result = settlement.superseded_by or settlement.result
    return Receipt(result, outcome.refusal, is_plain=settlement.is_plain)


def held_back(result: Result, *, is_read: bool) -> Result:
    """Withhold a result whose taint is not stored, as other processes would miss that taint."""
    status = "denied" if is_read and result.ok else result.status
    content = wording.withheld(status, "The store can't be written at the moment.")
    return result._replace(status=status, content=content, value=None, rule="store")


_PASSED = (ResultCheck(), None, "")


def _check_result(
    tool: ToolPolicy, last: Outcome, values: Values, warn: Warn
) -> tuple[ResultCheck, Rule | None, str]:
    """Evaluate `failed` and `withhold`. Also returns the rule that withholds, and any trouble."""
    if last.kind != "returned" or not (tool.failed or tool.withholds):
        return _PASSED
    failed: bool | None = False
    trouble = ""
    try:
        if tool.failed and not (last.reply and last.reply.is_error):
            failed = tool.failed.holds(values)
    except RuleError as error:
        failed, trouble = None, f"the policy's `failed` can't tell whether it worked, as {error}"
        warn(f"{trouble}.")
    rule = evaluate.withholding(tool.withholds, values)
    if rule and rule.trouble:
        warn(f"its result is withheld, as `{rule.id}` could not be checked: {rule.trouble}.")
    return ResultCheck(failed, rule.id if rule else None), rule, trouble


def _as_judged(outcome: Outcome) -> Outcome:
    """Rules see an MCP result's structured content, so that takes the place of its text."""
    value, reply = outcome.value, outcome.reply
    if not (reply and type(value) is dict and value.get("structuredContent", ...) is reply.result):
        return outcome
    text, blocks = dump_text(reply.result), value.get("content")
    media = [
        block
        for block in (blocks if type(blocks) is list else ())
        if type(block) is dict and block.get("type") in ("image", "audio")
    ]
    value = value | {"content": [{"type": "text", "text": text}, *media]}
    return replace(outcome, value=value, reply=replace(reply, text=text))


def _shown(call: Evaluation, outcome: Outcome) -> tuple[str, Any, Any]:
    """Return the text for the model, the value for the host, and the one of them to record."""
    masker = call.masker
    value = masker.for_model(outcome.value)
    if outcome.reply:  # the value is a protocol's envelope
        text = masker.for_model(outcome.reply.text) or wording.NO_OUTPUT
        return text, value, text
    if type(value) is str or value is None:
        return value or wording.NO_OUTPUT, value, value
    if pictures := illustrated(value):  # adapters take the images from the value
        return pictures.text, value, pictures.text
    return dump_text(value), value, value


def _failure_text(tool: ToolPolicy, outcome: CallOutcome, attempts: Sequence[Outcome]) -> str:
    last = attempts[-1]
    if outcome.refusal:
        return wording.refused(outcome.refusal)
    if last.failure and failures.is_tool_error(last.failure):
        return last.failure.message or "The tool failed."
    if last.failure:
        what = ": ".join(filter(None, (last.failure.name, last.failure.message)))
    elif last.kind in ("timeout", "cancelled"):
        timed_out = last.kind == "timeout"
        what = f"it took over {tool.entry.timeout:g} s" if timed_out else "it was cancelled"
        what += ", and may still be running" if last.still_running else ", and was stopped"
    else:
        what = last.detail or "its worker crashed"
    if len(attempts) > 1:
        what += f" (after {len(attempts)} attempts)"
    return wording.failure(outcome.status, what)


def _result(
    call: Evaluation,
    admit: Admit,
    outcome: CallOutcome,
    last: Outcome,
    shown: tuple[str, Any],
    rule: Rule | None,
) -> Result:
    (content, value), masker, status = shown, call.masker, outcome.status
    if rule:
        content, value = wording.withheld(status, rule.reason), None
    elif outcome.withheld and last.failure:
        content = wording.failure(status, f"{last.failure.name}, whose message is withheld")
    if last.kind != "returned":
        content = masker.for_model(content)
    content = wording.bounded(content, call.policy.file.limits.result_length)
    if admit.request or last.notes or last.blocked:
        remarks = list(last.notes)
        # What the tool tried may have been read out of a result that is withheld.
        if last.blocked and status != "ok" and not outcome.withheld:
            tried = "; ".join(blocked.tried for blocked in last.blocked[:5])
            remarks.append(f"The sandbox does not allow this: {tried}. Trying again will not help.")
        notice = masker.for_model(requests.edit_notice(call, admit.request))
        content = "\n".join(filter(None, (notice, content, *map(masker.for_model, remarks))))
    rule_id = outcome.rule or admit.rule
    return Result(admit.id, call.tool_name, status, content, value, rule_id, admit.approver)


def _costs(call: Evaluation, outcome: CallOutcome, values: Values, warn: Warn) -> list[Decimal]:
    """Return what each budget is charged in the end."""
    costs = []
    for charge in call.charges:
        cost = ZERO if outcome.changed_nothing else charge.amount
        if outcome.succeeded and charge.meter.actual:
            try:
                cost = evaluate.amount_of(charge.meter.actual, values)
            except RuleError as error:
                warn(f"it is charged its reserve, as {error}.")
        costs.append(cost)
    return costs


def _report(tool: ToolPolicy, id: str, last: Outcome, masker: Masker, warn: Warn) -> None:
    """Tell the operator what the sandbox stopped or noted."""
    for blocked in last.blocked:
        fields = {"tool": tool.name, "tried": masker.text(blocked.tried), "call": id}
        message = "The sandbox stopped `{tool}`: {tried}."
        if blocked.grant:
            whom = "its server's source (or `defaults`)" if tool.tool.confinement else "the tool"
            message += f" To allow it, give {whom} `{{grant}}`."
            fields["grant"] = masker.text(blocked.grant)
        diagnostics.warning("sandbox_blocked", message, **fields)
    for note in last.notes:
        warn(note)
