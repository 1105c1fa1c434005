"""The sentences for models and people: what happened, and what the model may do next.

Sentences are made here from codes and fields. No code reads one back to make a decision.
"""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten
from gateway.base.units import amount_text
from gateway.core.refusals import Code, Refusal

PENDING = "This call is waiting for a person's approval, and has not run yet."
NO_OUTPUT = "Done. The tool returned nothing."

# Why a person is asked.
IRREVERSIBLE = "It can't be undone, and no rule allows it without approval."
ALREADY_SUCCEEDED = "The identical call has already succeeded in this session."
UNDER_WAY = "The identical call is under way in this session."
AFTER_UNKNOWN = "The identical call may or may not have taken effect."
POSSIBLE_REPEAT = "Another session, which may be the same person's, has already sent this call."

_REASONS = {
    Code.BAD_JSON: "In the arguments, {detail}.",
    Code.TOO_LARGE: "In the arguments, {detail}. Send less at a time; the policy's "
    "`limits.argument_{measure}` sets this.",
    Code.NOT_AN_OBJECT: "The arguments must be a JSON object, not of type {type}.",
    Code.SCHEMA: "{detail}",
    Code.UNKNOWN_TOOL: "There is no tool `{tool}` that you may call. {hint}",
    Code.TOOL_NOT_GIVEN: "The policy lists `{tool}`, but the gateway was not given that tool.",
    Code.TOOL_NOT_OFFERED: "This agent has no tool `{tool}`.",
    Code.OTHER_TOOL: "The policy's `{tool}` is another tool.",
    Code.MISSING_SCOPE: "This session lacks the scope {scopes}.",
    Code.DEFINITION_CHANGED: "{detail}",
    Code.RULE: "{reason}",
    Code.RULE_ON_MEMORY: "{reason}",
    Code.RULE_ERROR: "The rule `{rule}` could not be checked: {detail}.",
    Code.SANDBOX_PATH: "The sandbox can't grant `{path}` to this session: {detail}.",
    Code.CALL_LIMIT: "The limit of {limit} calls for one user turn is reached. Answer the user.",
    Code.OVER_BUDGET: "It needs {amount} from the budget `{budget}`, which has {left} of {limit} "
    "left {per}.",
    Code.MODEL_BUDGET: "{detail}",
    Code.NO_USER: "It needs approval, and the policy's `approval.user` needs to know the session's "
    "user. The host must open the session with `user`.",
    Code.REJECTED: "Their reason: {reason}",
    Code.REJECTED_EARLIER: "{reason}",
    Code.APPROVER_FAILED: "The call needs approval, and the approver failed or its answer could "
    "not be used.",
    Code.NO_ANSWER: "No answer came in time.",
    Code.APPROVAL_LAPSED: "The call was approved, but too long ago.",
    Code.WITHDRAWN: "The call was cancelled.",
    Code.SESSION_ENDED: "This session has ended: it was idle for too long, or its user was erased.",
    Code.CANCELLED: "The call was cancelled.",
    Code.BREAKER_OPEN: "`{tool}` keeps failing, so it is switched off for the next {seconds} s or "
    "less. Do without it, or tell the user.",
    Code.STORE_FAILED: "It could not be recorded. {detail}",
    Code.NOT_STARTED: "The tool could not be started: {detail}.",
    Code.BLOCKED: "The call {call} must end first, and is far past its deadline. Its gateway may "
    "be frozen: tell the user.",
    Code.STILL_RUNNING: "This call was sent before, as {call}, and is still running far past its "
    "deadline. It may yet take effect.",
    Code.OWNER_CHANGED: "The session that asked for this call's approval has since been given "
    "another context.",
    Code.UNFINISHED_REPLY: "{detail}",
    Code.RUN_LIMIT: "{detail}",
}
_PERIODS = {"session": "in this session", "day": "today"}

# How the reason is put to the model: by its code if that is listed, and else by its status.
_FRAMES = {
    "invalid": "Invalid call; nothing ran. {} Correct it and call again.",
    "denied": "Denied; nothing ran. {} Repeating the same call will not help.",
    "over_budget": "Over budget; nothing ran. {} Stay within that, or tell the user.",
    "rejected": "A person rejected this call; nothing ran. {} Do not send it again unasked.",
    "expired": "Nobody approved this call; nothing ran. {} Tell the user that it needs approval.",
}
_FRAMES_BY_CODE = {
    Code.RULE_ON_MEMORY: "Denied; nothing ran. {}",
    Code.APPROVAL_LAPSED: "Nothing ran. {} If it is still wanted, send it again for a new "
    "approval.",
    Code.APPROVER_FAILED: "Nothing ran. {} Nobody said no. Send it again, or tell the user.",
    Code.DEFINITION_CHANGED: "Nothing ran. {}",
    Code.WITHDRAWN: "Nothing ran. {}",
    Code.CANCELLED: "Nothing ran. {}",
    Code.BREAKER_OPEN: "Nothing ran. {}",
    Code.STORE_FAILED: "Nothing ran. {}",
    Code.NOT_STARTED: "Nothing ran. {}",
    Code.BLOCKED: "Nothing ran. {}",
    Code.STILL_RUNNING: "It was not run again. {} Do not send it anew; tell the user.",
    Code.OWNER_CHANGED: "Nothing ran for this session. {} Send the call again.",
    Code.UNFINISHED_REPLY: "Nothing ran. {}",
}
_CHECK_FIRST = (
    "It may or may not have taken effect. Check before you repeat it; the identical call will "
    "need a person's approval."
)


def reason(refusal: Refusal) -> str:
    """Say why the call was refused. It is empty if a person rejected it and gave no reason."""
    fields = {
        name: amount_text(value) if isinstance(value, Decimal) else value
        for name, value in refusal.fields.items()
    }
    if refusal.code is Code.REJECTED and not fields["reason"]:
        return ""
    if refusal.code is Code.OVER_BUDGET:
        fields["per"] = _PERIODS.get(fields["per"], f"this {fields['per']}")
    if refusal.code in (Code.RULE_ERROR, Code.NOT_STARTED):
        fields["detail"] = fields["detail"].rstrip(".")
    return _REASONS[refusal.code].format(rule=refusal.rule, **fields)


def refused(refusal: Refusal) -> str:
    """Tell the model that nothing ran, why, and what it may do next."""
    frame, why = _FRAMES_BY_CODE.get(refusal.code) or _FRAMES[refusal.status], reason(refusal)
    return frame.format(_sentence(why)) if why else frame.replace(" {}", "")


def failure(status: str, what: str) -> str:
    if status == "unknown":
        return f"Outcome unknown: {_sentence(what)} {_CHECK_FIRST}"
    if status == "timeout":
        return f"Timed out: {_sentence(what)} Ask for less, or go on without it."
    return f"The tool failed: {_sentence(what)}"


def withheld(status: str, why: str) -> str:
    if status == "unknown":
        return failure(status, f"the result is withheld. {why}")
    openings = {"denied": "Denied: the", "ok": "The call succeeded, but its"}
    return f"{openings.get(status, 'The call failed, and its')} result is withheld. {why}"


def result_dropped(status: str) -> str:
    return (
        f"This call was made before and ended `{status}`. It was not run again, and its result is "
        "no longer kept."
    )


def edited(args: dict[str, Any]) -> str:
    return f"A person changed the arguments to {shorten(dump_text(args), 4000)}."


def bounded(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"\n[Cut short: the whole result has {len(text):,} characters. Ask for less.]"
    return text[: limit - len(note)] + note


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?", "。")) else f"{text}."
