"""The fields of the records that calls and turns leave.

Every value from outside is masked here. The log cuts long fields afterwards (store/truncation.py).
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import dump_text
from gateway.base.masking import MASK, Masker
from gateway.base.text import shorten
from gateway.core import wording
from gateway.core.decide import Admit, Ask, Deny
from gateway.core.failures import is_tool_error
from gateway.core.identity import Identity
from gateway.core.refusals import Code, Refusal
from gateway.core.settle import CallOutcome
from gateway.core.types import StoredRequest
from gateway.policy.compiled import Policy
from gateway.policy.evaluate import PolicyRefusal, parse_arguments, printable
from gateway.runtime import budgets
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.messages import ReplayKey, Turn
from gateway.store.keys import Keys
from gateway.store.log import timestamp
from gateway.store.truncation import SAME, share

if TYPE_CHECKING:
    from gateway.runtime.execution import Run

Fields = dict[str, Any]

RECORDED_LENGTH = 4000

_SPARE = 8192
_FEW_ARGUMENTS = 32
_DEEPEST = 150  # the parser that reads the log gives up at 200 levels


def admitted(
    call: Evaluation,
    key: ReplayKey | None,
    admit: Admit,
    process: str,
    isolation: str,
    client: str | None,
) -> Fields:
    assert call.tool is not None
    masker = call.masker.knowing(call.result.args) if key else call.masker
    fields = _decision(call, key, masker, "allow", admit.rule, admit.request)
    fields["isolation"], fields["owner"] = isolation, process
    if admit.budgets:
        fields["spend"] = budgets.spend_field(admit.budgets, [one.amount for one in admit.budgets])
    if admit.approver:
        fields["approver"] = admit.approver
    if admit.client_must_ask:
        reason = recorded_text(_masker(call), " ".join(admit.client_must_ask.values()))
        fields |= {"asked_by": client, "reason": reason}
    return fields


def asked(
    call: Evaluation, key: ReplayKey | None, ask: Ask, expires: float, before: StoredRequest | None
) -> Fields:
    masker = _masker(call)
    fields = _decision(call, key, masker, "ask", next(iter(ask.asks)), before)
    reason = recorded_text(masker, " ".join(ask.asks.values()))
    return fields | {"reason": reason, "expires": timestamp(expires)}


def refused(call: Evaluation, key: ReplayKey | None, deny: Deny) -> Fields:
    masker, refusal, request = _masker(call), deny.refusal, deny.request
    fields = _decision(call, key, masker, "deny", refusal.rule, request)
    fields |= {"status": refusal.status, "reason": recorded_text(masker, wording.reason(refusal))}
    if refusal.is_policy_fault:
        fields["rule_error"] = True
    if refusal.code is Code.APPROVER_FAILED:
        fields["approver_failed"] = True
    if request and request.answered_by:
        fields["approver"] = request.answered_by
    return fields


def _decision(
    call: Evaluation,
    key: ReplayKey | None,
    masker: Masker,
    verdict: str,
    rule: str | None,
    request: StoredRequest | None,
) -> Fields:
    """`masker` knows the values of the call's secret fields. `request` is the call's last."""
    frozen, sent, who = call.frozen, call.as_sent, call.identity
    # The arguments get a masker that does not, or a model could hide one by sending it twice.
    own = call.masker if call.tool and frozen else _cautious(call)
    if frozen:
        args = own.for_arguments(frozen.json)
    elif not isinstance(sent, str):
        args = own.for_arguments(sent)
    else:
        args = MASK if _has_secret_fields(call) else recorded_text(own, sent)
    if type(args) is dict and len(args) > _FEW_ARGUMENTS:
        args = _declared_first(call, args)
    fields: Fields = {
        "policy": call.policy.name,
        "policy_digest": call.policy.digest,
        "session": who.session,
        "principal": who.principal,
        **who.user_fields(),
        "tool": call.tool.name if call.tool else masker.text(call.tool_name),
        "args": args,
        "args_digest": call.digest(),
        "verdict": verdict,
        "rule": rule,
    }
    if not frozen and isinstance(sent, str) and len(sent) > RECORDED_LENGTH and args != MASK:
        fields["cut"] = {"args": {}}  # they were never read whole, so they have no length or digest
    if call.tool:
        fields["effect"] = call.tool.effect
    if frozen and frozen.json != sent:
        fields["sent"], same = share(own.for_arguments(sent), args)
        if same:
            fields["same"] = {"sent": same}
    if frozen and frozen.repairs:
        fields["repairs"] = list(
            map(masker.knowing(frozen.json).knowing(sent).text, frozen.repairs)
        )
    if key:
        fields["call_id"] = masker.text(key.call_id)
    if request:
        fields["continues"] = True
        _, same = share(frozen and frozen.json, request.details["args"])
        if same := [name for name in same if name in args]:  # a name may have been masked
            fields["args"] = args | dict.fromkeys(same, SAME)
            fields.setdefault("same", {})["args"] = same
    if who.folder:  # `gateway replay` needs these to judge the paths in a client's call
        places = {"folder": who.folder, "project": who.context.get("project")}
        fields |= call.policy.masker.for_record(places)
    return fields


def outcome(
    run: Run, ended: CallOutcome, text: str, value: Any, masker: Masker, keys: Keys
) -> Fields:
    """`text` and `value` are what the tool gave, even if a rule withholds that from the model."""
    attempts, last = run.attempts, run.attempts[-1]
    fields: Fields = {"status": ended.status, "duration_ms": round(run.seconds * 1e3, 3)}
    if ended.rule:
        fields["rule"] = ended.rule
    if last.kind != "returned" or ended.status == "unknown":
        fields["message"] = recorded_text(masker, text)
    elif len(text) <= RECORDED_LENGTH and not _is_too_deep(value, text):
        fields["result"] = masker.for_record(value)
    else:
        start = masker.for_record(_start_of(value))
        start = start if isinstance(start, str) else dump_text(start)
        fields["result_start"], fields["result_length"] = shorten(start, RECORDED_LENGTH), len(text)
    if last.kind == "returned":
        fields["result_digest"] = keys.digest(text.encode())
    else:
        is_refusal = last.failure and is_tool_error(last.failure)
        fields["cause"] = "tool_error" if is_refusal else last.kind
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
    if ended.withheld:
        fields["withheld"] = True
    return fields


def turn(policy: Policy, who: Identity, reply: Turn) -> Fields:
    """Record what the model said, so that a session can be read as a conversation."""
    # The model may say aloud the password that it is about to send.
    masker = policy.masker.knowing_all(_arguments_in(policy, reply))
    return about_session(policy.name, who) | {
        "state": reply.state,
        "stop": masker.text(printable(reply.stop)),
        "text": recorded_text(masker, printable(reply.text, 3 * RECORDED_LENGTH)),
    }


def repeat(sender: Identity, how: str, withheld_by: Refusal | None = None) -> Fields:
    """Record that a session has joined a call, or has been given its stored result."""
    fields = {"session": sender.session, **sender.user_fields(), "how": how}
    return fields | {"withheld_by": withheld_by.rule} if withheld_by else fields


def session_event(policy: str, who: Identity, event: str) -> Fields:
    """Record what is not a call, but changes later verdicts."""
    return {"policy": policy, "session": who.session, **who.user_fields(), "event": event}


def about_session(policy: str, who: Identity) -> Fields:
    return {
        "policy": policy,
        "session": who.session,
        "principal": who.principal,
        **who.user_fields(),
    }


def recorded_text(masker: Masker, text: str, length: int = RECORDED_LENGTH) -> str:
    # It is masked before it is cut, and with room to spare, so that no secret is left in half.
    return shorten(masker.text(text[: length + _SPARE]), length)


def _arguments_in(policy: Policy, reply: Turn) -> Iterator[tuple[Masker, Any]]:
    for call in reply.calls:
        named = policy.by_any_name.get(call.name) if isinstance(call.name, str) else None
        with contextlib.suppress(PolicyRefusal):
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


def _declared_first(call: Evaluation, args: Fields) -> Fields:
    """Cutting keeps the first arguments, so a model can't push a real one out with made-up ones."""
    named = call.policy.by_any_name.get(call.tool_name)
    declared = _declared(named.tool.schema) if named else ()
    return {name: args[name] for name in declared if name in args} | args


def _masker(call: Evaluation) -> Masker:
    if call.tool and call.frozen:
        return call.masker.knowing([call.sent, call.frozen.json])
    return _cautious(call).knowing(call.sent)


def _cautious(call: Evaluation) -> Masker:
    """For arguments that were not accepted, in which a secret's name or its tool's may be wrong."""
    named = call.policy.by_any_name.get(call.tool_name)
    if named is None:
        names = (name for tool in call.policy.tools.values() for name in tool.masker.names)
        return call.policy.masker.naming(names)
    if not _has_secret_fields(call):
        return named.masker.with_secrets(call.credentials)
    sent = {key for fields in _objects(call.sent) for key in fields}
    undeclared = sent - set(_declared(named.tool.schema))
    return named.masker.with_secrets(call.credentials).naming(undeclared)


def _has_secret_fields(call: Evaluation) -> bool:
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
