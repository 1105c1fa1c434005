"""The fields of the records that calls and turns leave. Every value from outside is masked here."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gateway.base.masking import Masker
from gateway.base.running import Outcome
from gateway.base.text import shorten
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.ending import Ending
from gateway.pipeline.messages import Turn
from gateway.policy.compiled import Policy
from gateway.policy.decide import Identity, Refusal, parse_arguments, printable
from gateway.store import Store
from gateway.store.keys import Keys
from gateway.store.log import timestamp

if TYPE_CHECKING:
    from gateway.pipeline.life import Origin

RECORDED_LENGTH = 4000


def decision(
    call: Assessment, origin: Origin | None, masker: Masker, verdict: str, rule: str | None
) -> dict[str, Any]:
    frozen, sent = call.frozen, call.as_sent
    fields: dict[str, Any] = {
        "policy": call.policy.name,
        "policy_digest": call.policy.digest,
        "session": call.identity.session,
        "principal": call.identity.principal,
        "tool": call.tool.name if call.tool else masker.text(call.tool_name),
        "args": recorded_text(masker, sent)
        if isinstance(sent, str)
        else masker.for_record(frozen.json if frozen else sent),
        "args_digest": call.digest,
        "verdict": verdict,
        "rule": rule,
    }
    if call.tool:
        fields["effect"] = call.tool.effect
    if frozen and frozen.json != sent:
        masker = masker.knowing(sent)
        fields["sent"] = masker.for_record(sent)
    if frozen and frozen.repairs:
        fields["repairs"] = [masker.text(repair) for repair in frozen.repairs]
    if origin:
        fields["call_id"] = masker.text(origin.call_id)
    return fields


def asked(
    call: Assessment, origin: Origin | None, standing: Standing, expires: float
) -> dict[str, Any]:
    masker = _masker(call)
    fields = decision(call, origin, masker, "ask", next(iter(standing.asks)))
    reason = recorded_text(masker, " ".join(standing.asks.values()))
    return fields | {"reason": reason, "expires": timestamp(expires)}


def refused(
    call: Assessment, origin: Origin | None, refusal: Refusal, approver: str | None
) -> dict[str, Any]:
    masker = _masker(call)
    fields = decision(call, origin, masker, "deny", refusal.rule)
    fields |= {"status": refusal.status, "reason": recorded_text(masker, refusal.reason)}
    if refusal.broken:
        fields["rule_error"] = True
    if approver:
        fields["approver"] = approver
    return fields


def outcome(
    attempts: Sequence[Outcome], ending: Ending, duration: float, masker: Masker, keys: Keys
) -> dict[str, Any]:
    last = attempts[-1]
    fields: dict[str, Any] = {"status": ending.status, "duration_ms": round(duration * 1e3, 3)}
    if ending.rule:
        fields["rule"] = ending.rule
    if last.kind != "returned" or ending.status == "unknown":
        fields["message"] = recorded_text(masker, ending.content)
    elif len(ending.content) <= RECORDED_LENGTH:
        fields["result"] = masker.for_record(ending.content if last.reply else ending.value)
    else:
        fields["result_start"] = recorded_text(masker, ending.content)
        fields["result_length"] = len(ending.content)
    if last.kind == "returned":
        fields["result_digest"] = keys.digest(ending.content.encode())
    if len(attempts) > 1:
        fields["attempts"] = [
            recorded_text(masker, f"{one.failure.name}: {one.failure.message}", 300)
            if one.failure
            else one.kind
            for one in attempts
        ]
    if last.still_running:
        fields["still_running"] = True
    if last.output:
        fields["output"] = recorded_text(masker, last.output)
    if last.blocked:
        fields["blocked"] = [
            masker.for_record({"tried": one.tried, "grant": one.grant}) for one in last.blocked
        ]
    if last.notes:
        fields["notes"] = [masker.text(note) for note in last.notes]
    return fields


def turn(store: Store, policy: Policy, identity: Identity, reply: Turn) -> None:
    """What the model said, so that a session can be read as a story."""
    if reply.text or not reply.calls:
        masker = policy.masker
        for call in reply.calls:  # it may say aloud the password that it is about to send
            named = policy.by_any_name.get(call.name) if isinstance(call.name, str) else None
            with contextlib.suppress(Refusal):
                masker = masker.knowing(
                    parse_arguments(policy, call.args), named.masker if named else None
                )
        fields = {
            "policy": policy.name,
            "session": identity.session,
            "principal": identity.principal,
            "state": reply.state,
            "stop": masker.text(printable(reply.stop)),
            "text": recorded_text(masker, printable(reply.text, 3 * RECORDED_LENGTH)),
        }
        store.log.append("turn", None, fields)


def repeat(store: Store, id: str, call: Assessment, how: str) -> None:
    store.log.append("repeat", id, {"session": call.identity.session, "how": how})


def recorded_text(masker: Masker, text: str, length: int = RECORDED_LENGTH) -> str:
    # Masked before it is cut, and with room to spare, so that no secret is left in half.
    return shorten(masker.text(text[: length + 8192]), length)


def _masker(call: Assessment) -> Masker:
    # A call refused early has no tool yet, but that tool's secret fields are secret all the same.
    named = call.policy.by_any_name.get(call.tool_name)
    masker = (named.masker if named else call.policy.masker).knowing(call.sent)
    return masker.knowing(call.frozen.json) if call.frozen else masker
