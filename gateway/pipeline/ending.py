"""How a call's attempts add up: its status, what the model is told, and what is charged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from gateway.base.diagnostics import log
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Outcome
from gateway.pipeline import retry, wording
from gateway.pipeline.admission import Admitted
from gateway.pipeline.messages import Status
from gateway.policy import afterwards, decide
from gateway.policy.cel.compiler import RuleError
from gateway.policy.values import Values
from gateway.tooling.images import illustrated


@dataclass(slots=True)
class Ending:
    status: Status
    content: str
    value: Any = None
    rule: str | None = None
    released: bool = False  # nothing changed, so its spend is given back
    succeeded: bool = False  # even if its result is withheld
    withheld: str | None = None  # then: what the model is told in place of `content`
    as_text: bool = False  # `content` stands for it in the log, as its value is an envelope
    taints: bool = False  # the model is shown text that it should not trust


def conclude(
    call: Admitted, attempts: Sequence[Outcome], values: Values, cancelled: bool
) -> Ending:
    tool, last = call.tool, attempts[-1]
    earlier_harmless = len(attempts) == 1 or all(_is_harmless(call, one) for one in attempts[:-1])
    unsure: Status = "error" if tool.repeatable else "unknown"
    if last.kind == "returned":
        ending = _returned(call, _as_judged(last) if tool.withholds else last, values, unsure)
        ending.released &= earlier_harmless
        ending.taints = not tool.trusted
        if tool.withholds:
            _withhold(call, ending, values)
        return ending
    harmless = earlier_harmless and _is_harmless(call, last)
    status: Status = "error" if harmless else unsure
    if last.failure is not None:
        if retry.is_tool_error(last.failure):
            content = last.failure.message or "The tool failed."
            return Ending("error", content, released=harmless, taints=not tool.trusted)
        what = ": ".join(filter(None, (last.failure.name, last.failure.message)))
    elif last.kind == "not_started" and len(attempts) == 1:
        rule = "cancelled" if cancelled else last.stopped_by or "sandbox"
        reason = f"The tool could not be started: {last.detail.rstrip('.')}."
        return Ending("denied", wording.refusal("denied", rule, reason), None, rule, released=True)
    elif last.kind in ("timeout", "cancelled"):
        timed_out = last.kind == "timeout"
        status = "unknown" if tool.effect != "read" else "timeout" if timed_out else "error"
        what = f"it took over {tool.entry.timeout:g} s" if timed_out else "it was cancelled"
        what += ", and may still be running" if last.still_running else ", and was stopped"
    else:
        what = last.detail or "its worker crashed"
    if len(attempts) > 1:
        what += f" (after {len(attempts)} attempts)"
    ending = Ending(status, wording.failure(status, what), released=harmless)
    if last.failure is not None and tool.withholds:
        # It may quote the very data that the rules would have withheld.
        ending.withheld = wording.failure(status, f"{last.failure.name}, whose message is withheld")
    else:  # even a trusted tool does not choose the words of an exception
        ending.taints = last.failure is not None or bool(last.blocked)
    return ending


def amounts(call: Admitted, ending: Ending, values: Values) -> list[Decimal]:
    """What each budget is charged in the end."""
    charged = []
    for hold in call.holds:
        amount = Decimal(0) if ending.released else hold.charge.amount
        if ending.succeeded and (actual := hold.charge.meter.actual):
            try:
                amount = decide.amount_of(actual, values)
            except RuleError as error:
                warn(call, f"it is charged its reserve, as {error}.")
        charged.append(amount)
    return charged


def warn(call: Admitted, text: str) -> None:
    log("warning", call.masker.text(f"`{call.tool.name}`: {text}"), call=call.id)


def _is_harmless(call: Admitted, attempt: Outcome) -> bool:
    """Whether this attempt certainly changed nothing."""
    if attempt.failure is not None:
        return retry.changed_nothing(attempt.failure, call.tool.entry.errors)
    return attempt.kind == "not_started"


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


def _returned(call: Admitted, outcome: Outcome, values: Values, unsure: Status) -> Ending:
    shown = call.policy.masker.for_model(outcome.value)
    ending = Ending("ok", wording.NO_OUTPUT, shown)
    if outcome.reply:
        ending.content = call.policy.masker.for_model(outcome.reply.text) or ending.content
        ending.as_text = True
    elif type(shown) is str:
        ending.content = shown or ending.content
    elif pictures := illustrated(shown):
        # Adapters send the images beside the text, from the value.
        ending.content, ending.as_text = pictures.text, True
    elif shown is not None:
        ending.content = dump_text(shown)
    try:
        if outcome.reply and outcome.reply.is_error:
            ending.status = "error"
        elif call.tool.failed and call.tool.failed.holds(values):
            ending.status, ending.rule, ending.released = "error", "failed", True
        else:
            ending.succeeded = True
    except RuleError as error:
        what = f"the policy's `failed` can't tell whether it worked, as {error}"
        warn(call, f"{what}.")
        ending.status = unsure
        ending.content = f"{wording.failure(unsure, what)}\nIt returned: {ending.content}"
    return ending


def _withhold(call: Admitted, ending: Ending, values: Values) -> None:
    rule = afterwards.withholding(call.tool, values)
    if rule is None:
        return
    if rule.trouble:
        warn(call, f"its result is withheld, as `{rule.id}` could not be checked: {rule.trouble}.")
    # A read's result is all that it does. Of anything else, the model must learn how it went.
    if call.tool.effect == "read" and ending.succeeded:
        ending.status, ending.succeeded = "denied", False
    ending.withheld = wording.withheld(ending.status, rule.reason)
    ending.rule, ending.taints = rule.id, False
