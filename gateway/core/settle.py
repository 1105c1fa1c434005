"""How a running call ends: its status, what it is charged, and the writes that settle it."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from gateway.base.running import Outcome
from gateway.core import failures
from gateway.core.budgets import adjustments
from gateway.core.decide import Admit
from gateway.core.identity import Identity
from gateway.core.refusals import Code, Refusal, Status
from gateway.core.states import CallState
from gateway.core.types import StoredCall, ToolTraits
from gateway.core.writes import Adjust, ClearUnknown, MoveCall, ReleaseKeys, SetMark, Write


class ResultCheck(NamedTuple):
    """What the policy says of the value that a tool returned."""

    failed: bool | None = False  # the value of the tool's `failed`; None if that had an error
    withheld_by: str | None = None  # the `withhold` rule that applies


class CallOutcome(NamedTuple):
    """What a call's attempts add up to."""

    status: Status
    succeeded: bool = False  # it had its effect, even if its result is withheld
    changed_nothing: bool = False  # so its spend is given back
    taints: bool = False  # the model is shown text that it should not trust
    rule: str | None = None  # what decided the status, if that was not the tool
    withheld: bool = False  # the model gets no result, or not the message of the exception
    refusal: Refusal | None = None  # why the tool never started


def classify_outcome(
    tool: ToolTraits, attempts: Sequence[Outcome], check: ResultCheck, has_withhold_rules: bool
) -> CallOutcome:
    last = attempts[-1]
    unsure: Status = "error" if tool.repeatable else "unknown"
    earlier_harmless = len(attempts) == 1 or all(_is_harmless(tool, one) for one in attempts[:-1])
    if last.kind == "returned":
        if last.reply and last.reply.is_error:
            outcome = CallOutcome("error", taints=not tool.trusted)
        elif check.failed is None:
            outcome = CallOutcome(unsure, taints=not tool.trusted)
        elif check.failed:
            outcome = CallOutcome("error", False, earlier_harmless, not tool.trusted, "failed")
        else:
            outcome = CallOutcome("ok", True, False, not tool.trusted)
        return _withhold(tool, outcome, check.withheld_by) if check.withheld_by else outcome

    harmless = earlier_harmless and _is_harmless(tool, last)
    status: Status = "error" if harmless else unsure
    if last.failure and failures.is_tool_error(last.failure):
        return CallOutcome("error", changed_nothing=harmless, taints=not tool.trusted)
    if last.kind == "not_started" and len(attempts) == 1:
        refusal = Refusal(Code.NOT_STARTED, last.stopped_by or "sandbox", {"detail": last.detail})
        return CallOutcome("denied", changed_nothing=True, rule=refusal.rule, refusal=refusal)
    if last.kind == "timeout":
        status = "timeout" if tool.effect == "read" else "unknown"
    elif last.kind == "cancelled":
        status = "error" if tool.effect == "read" else "unknown"
    if last.failure and has_withhold_rules:
        # The exception's message may quote the very data that the rules would have withheld.
        return CallOutcome(status, changed_nothing=harmless, withheld=True)
    # Even a trusted tool does not choose the words of an exception.
    return CallOutcome(status, changed_nothing=harmless, taints=bool(last.failure or last.blocked))


def settle(
    admit: Admit,
    maker: Identity,
    tool: ToolTraits,
    outcome: CallOutcome,
    costs: Sequence[Decimal],
    paused: bool,
) -> list[Write]:
    """Return the writes that end a call in the process that ran it.

    `costs` has the real cost for each of `admit.budgets`. `paused` means that the tool raised a
    framework's signal to pause, so the framework will make the same call again.

    If another process has abandoned the call meanwhile, the first write finds that the call is not
    RUNNING. Then none of the writes is made, and the stored `unknown` stays its one result.
    """
    if not admit.has_row:
        return []
    writes: list[Write] = [MoveCall(CallState.RUNNING, CallState.FINISHED, admit.keeps_result)]
    if admit.keeps_result and (paused or outcome.refusal):
        writes.append(ReleaseKeys())
    if admit.budgets and (changes := adjustments(admit.budgets, costs)):
        writes.append(Adjust(changes))
    if outcome.status == "unknown":
        writes.append(SetMark(maker.unknown_scope(tool.effect), "unknown", admit.idempotency_key))
    if outcome.succeeded and tool.effect == "irreversible":
        writes.append(SetMark(maker.root, "succeeded"))
    if outcome.succeeded and admit.idempotency_key != admit.id:
        writes.append(ClearUnknown(maker.unknown_scope(tool.effect)))
    return writes


def abandon(call: StoredCall) -> tuple[Status, list[Write]]:
    """Return the status and the writes for a running call whose process has died.

    The tool may or may not have started. So the reservation stays spent, and unless the call is a
    read, an identical call needs approval from now on.
    """
    writes: list[Write] = [MoveCall(CallState.RUNNING, CallState.ABANDONED, call.effect != "model")]
    if call.effect in ("read", "model"):
        return "error", writes
    return "unknown", [*writes, SetMark(call.unknown_scope, "unknown", call.idempotency_key)]


def _withhold(tool: ToolTraits, outcome: CallOutcome, rule: str) -> CallOutcome:
    outcome = outcome._replace(rule=rule, withheld=True, taints=False)
    # A read does nothing but give a result. Of any other call, the model must learn how it ended.
    if tool.effect == "read" and outcome.succeeded:
        return outcome._replace(status="denied", succeeded=False)
    return outcome


def _is_harmless(tool: ToolTraits, attempt: Outcome) -> bool:
    """Whether this attempt certainly changed nothing."""
    if attempt.failure:
        return failures.changed_nothing(attempt.failure, tool.errors)
    return attempt.kind == "not_started"
