"""The fields of a call's decision records. Every value from outside is masked here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gateway.base.masking import Masker
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.execution import recorded_text
from gateway.policy.decide import Refusal
from gateway.store import Store
from gateway.store.log import timestamp

if TYPE_CHECKING:
    from gateway.pipeline.life import Origin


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
        fields["sent"] = masker.knowing(sent).for_record(sent)
    if frozen and frozen.repairs:
        fields["repairs"] = masker.for_record(list(frozen.repairs))
    if origin:
        fields["call_id"] = origin.call_id
    return fields


def asked(
    call: Assessment, origin: Origin | None, standing: Standing, expires: float
) -> dict[str, Any]:
    fields = decision(call, origin, _masker(call), "ask", next(iter(standing.asks)))
    return fields | {"reason": " ".join(standing.asks.values()), "expires": timestamp(expires)}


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


def repeat(store: Store, id: str, call: Assessment, how: str) -> None:
    store.log.append("repeat", id, {"session": call.identity.session, "how": how})


def _masker(call: Assessment) -> Masker:
    # A call refused early has no tool yet, but that tool's secret fields are secret all the same.
    named = call.policy.by_any_name.get(call.tool_name)
    masker = (named.masker if named else call.policy.masker).knowing(call.sent)
    return masker.knowing(call.frozen.json) if call.frozen else masker
