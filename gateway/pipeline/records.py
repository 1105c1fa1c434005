"""The fields of the records that calls and turns leave. Every value from outside is masked here."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import dump_text
from gateway.base.masking import MASK, Masker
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

_SPARE = 8192
_DEEPEST = 150  # the parser that reads the log gives up at 200 levels


def decision(
    call: Assessment, origin: Origin | None, masker: Masker, verdict: str, rule: str | None
) -> dict[str, Any]:
    """`masker` knows the values of the call's secret fields."""
    frozen, sent = call.frozen, call.as_sent
    # The arguments get a masker that doesn't, or a model could blank one by sending it twice.
    own = call.tool.masker if call.tool and frozen else _cautious(call)
    if frozen:
        args = own.for_arguments(frozen.json)
    elif not isinstance(sent, str):
        args = own.for_arguments(sent)
    else:
        args = MASK if _has_secret_fields(call) else recorded_text(own, sent)
    fields: dict[str, Any] = {
        "policy": call.policy.name,
        "policy_digest": call.policy.digest,
        "session": call.identity.session,
        "principal": call.identity.principal,
        "tool": call.tool.name if call.tool else masker.text(call.tool_name),
        "args": args,
        "args_digest": call.digest,
        "verdict": verdict,
        "rule": rule,
    }
    if call.tool:
        fields["effect"] = call.tool.effect
    if frozen and frozen.json != sent:
        fields["sent"] = own.for_arguments(sent)
    if frozen and frozen.repairs:
        fields["repairs"] = list(map(masker.knowing(sent).text, frozen.repairs))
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
    result = ending.content if ending.as_text else ending.value
    if last.kind != "returned" or ending.status == "unknown":
        fields["message"] = recorded_text(masker, ending.content)
    elif len(ending.content) <= RECORDED_LENGTH and not _is_too_deep(result, ending.content):
        fields["result"] = masker.for_record(result)
    else:
        start = masker.for_record(_start_of(result))
        text = start if isinstance(start, str) else dump_text(start)
        fields["result_start"] = shorten(text, RECORDED_LENGTH)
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
        # It may say aloud the password that it is about to send.
        masker = policy.masker.knowing_all(_arguments_in(policy, reply))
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
    return shorten(masker.text(text[: length + _SPARE]), length)


def _arguments_in(policy: Policy, reply: Turn) -> Iterator[tuple[Masker, Any]]:
    for call in reply.calls:
        named = policy.by_any_name.get(call.name) if isinstance(call.name, str) else None
        with contextlib.suppress(Refusal):
            yield (named or policy).masker, parse_arguments(policy, call.args)


def _is_too_deep(value: Any, text: str) -> bool:
    if len(text) < 2 * _DEEPEST or text.count("[") + text.count("{") < _DEEPEST:
        return False
    level = [value]
    for _ in range(_DEEPEST):
        members = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := list(itertools.chain.from_iterable(members))):
            return False
    return True


def _start_of(value: Any) -> Any:
    """Enough of a large value to fill a record, with its structure, by which fields are masked."""
    room = RECORDED_LENGTH + _SPARE

    def start(item: Any) -> Any:
        nonlocal room
        if type(item) is dict:
            members = itertools.takewhile(lambda _: room > 0, item.items())
            return {start(key): start(member) for key, member in members}
        if type(item) is list:
            room -= 2
            return [start(one) for one in itertools.takewhile(lambda _: room > 0, item)]
        if type(item) is str:
            item = item[: max(room, 0) + _SPARE]
        room -= len(item) + 3 if type(item) is str else 2
        return item

    return start(value)


def _masker(call: Assessment) -> Masker:
    if call.tool and call.frozen:
        return call.tool.masker.knowing([call.sent, call.frozen.json])
    return _cautious(call).knowing(call.sent)


def _cautious(call: Assessment) -> Masker:
    """For arguments that were not accepted, in which a secret's name or its tool's may be wrong."""
    named = call.policy.by_any_name.get(call.tool_name)
    if named is None:
        names = (name for tool in call.policy.tools.values() for name in tool.masker.names)
        return call.policy.masker.naming(names)
    if not _has_secret_fields(call):
        return named.masker
    sent = {key for fields in _objects(call.sent) for key in fields}
    return named.masker.naming(sent - set(_declared(named.tool.schema)))


def _has_secret_fields(call: Assessment) -> bool:
    named = call.policy.by_any_name.get(call.tool_name)
    return named is not None and any(map(named.masker.is_secret, _declared(named.tool.schema)))


def _declared(schema: Any) -> Iterator[str]:
    parts = (part.get("properties") for part in _objects(schema))
    return (name for properties in parts if isinstance(properties, dict) for name in properties)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
