"""The one function that decides what happens to a call next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.core import approval, wording
from gateway.core.budgets import over_budget
from gateway.core.ordering import blockers
from gateway.core.refusals import Code, Refusal
from gateway.core.states import CallState, RequestState
from gateway.core.types import (
    NOTHING,
    RAN,
    Budget,
    Call,
    Earlier,
    PolicyResult,
    Result,
    Running,
    Snapshot,
    StoredRequest,
    ToolTraits,
)
from gateway.core.writes import (
    Abandon,
    ClaimKey,
    CloseRequest,
    CountCall,
    MoveCall,
    OpenRequest,
    ReceiveResult,
    ReleaseKeys,
    Reserve,
    SetMark,
    Write,
)


class Deny(NamedTuple):
    """The call ends without running."""

    id: str
    refusal: Refusal
    writes: Sequence[Write] = ()
    request: StoredRequest | None = None  # the request that this closes


class Ask(NamedTuple):
    """The call waits for a person. With no writes, its request is open already."""

    id: str
    asks: Mapping[str, str]
    writes: Sequence[Write] = ()


class Wait(NamedTuple):
    """Nothing is decided yet. Decide again: at once, or when the blockers have ended."""

    blockers: Sequence[Running] = ()
    writes: Sequence[Write] = ()
    joins: str | None = None  # from now on, the submission stands for this identical call


class Replay(NamedTuple):
    """The call has ended before, and does not run again."""

    result: Result
    withheld_by: Refusal | None  # the sender learns how it ended, but gets none of its content
    writes: Sequence[Write] = ()


class Admit(NamedTuple):
    """The tool may start, once the writes and the record are committed."""

    id: str
    rule: str | None  # what allowed it
    writes: Sequence[Write]
    budgets: Sequence[Budget]
    idempotency_key: str  # its id, or the key of the identical call that ended `unknown`
    has_row: bool  # it is in the table `calls`, where other processes can see it
    keeps_result: bool  # somebody may come back for its result
    approver: str | None = None
    request: StoredRequest | None = None  # the request that this closes
    client_must_ask: Mapping[str, str] = NOTHING  # the reasons for the client to ask its user


Verdict = Deny | Ask | Wait | Replay | Admit


def decide(call: Call, policy: PolicyResult, snapshot: Snapshot) -> Verdict:
    """Decide the next step of a call, and the writes that go with that step.

    The order of the checks is part of the design: the first one that applies wins.
    """
    earlier, running = snapshot.earlier, snapshot.running
    request = earlier.request if earlier else None

    # 1. Settle the calls of dead processes first, since they change what the snapshot says.
    if running and (dead := [Abandon(one.call) for one in running if one.process == "dead"]):
        return Wait(writes=dead)

    # 2. A call that has ended or started is never started again, and is shown only to its owner.
    if earlier and not _is_owner(call, earlier):
        return Deny(call.id, Refusal(Code.OWNER_CHANGED, "owner"))
    if earlier and earlier.result:
        return _replay(call, policy, earlier) if call.based_on == earlier.version else Wait()
    if call.cancelled:
        return _cancel(call, request)
    if earlier and earlier.call.state is CallState.RUNNING:
        if running[0].is_overdue:
            return Deny(call.id, Refusal(Code.STILL_RUNNING, "blocked", {"call": earlier.call.id}))
        return Wait(running)

    # 3. A call that has a request is judged as the request has it, with any edit.
    if earlier and call.based_on != earlier.version:
        return Wait()
    if request and (refusal := approval.refusal_of(request, snapshot.now)):
        return _deny(call, refusal, request)
    if call.refusal:
        return _deny(call, call.refusal, request)

    # 4. Calls that could change the verdict end first, and the rules must have seen their effects.
    tool = policy.tool
    if tool and running and (ahead := blockers(call, tool, running)):
        return _wait_for(call, ahead, request)
    if snapshot.memory_changed:
        return Wait()

    # 5. No approval or grant overrides the policy, a breaker, a limit or a budget.
    refusal = policy.refusal or snapshot.breaker or _over_limit(policy, snapshot)
    if refusal:
        return _deny(call, refusal, request)
    assert tool is not None, "the policy refuses a call that has no tool"

    # 6. Admit the call, or find somebody's approval for it.
    if not (asks := reasons_to_ask(tool, policy, snapshot)):
        return admit_call(call, tool, policy, snapshot, policy.allowed_by)
    return _seek_approval(call, tool, policy, snapshot, asks)


def reasons_to_ask(tool: ToolTraits, policy: PolicyResult, snapshot: Snapshot) -> Mapping[str, str]:
    """Return the policy's reasons to ask a person, after the gateway's own."""
    asks, marks = policy.asks, snapshot.marks
    if tool.effect == "irreversible":
        if "succeeded" in marks:
            asks = {approval.ALREADY_SUCCEEDED: wording.ALREADY_SUCCEEDED, **asks}
        elif snapshot.running and any(one.is_identical for one in snapshot.running):
            asks = {approval.ALREADY_SUCCEEDED: wording.UNDER_WAY, **asks}
    request = snapshot.earlier.request if snapshot.earlier else None
    was_asked = request is not None and approval.POSSIBLE_REPEAT in request.details["asks"]
    if was_asked or (snapshot.may_be_repeat and tool.effect != "read"):
        asks = {approval.POSSIBLE_REPEAT: wording.POSSIBLE_REPEAT, **asks}
    if "unknown" in marks:
        asks = {approval.AFTER_UNKNOWN: wording.AFTER_UNKNOWN, **asks}
    return asks


def _is_owner(call: Call, earlier: Earlier) -> bool:
    """A session with no user changes owner with its context, and its pending calls go with it."""
    stored = call.sender.owns(earlier.call.root, earlier.call.subject)
    return stored and call.sender.owns(call.maker.root, call.maker.subject)


def _replay(call: Call, policy: PolicyResult, earlier: Earlier) -> Replay | Deny:
    """Hand out a stored result, as far as the policy in force lets the sender see that result."""
    assert earlier.result is not None
    if earlier.result.status not in RAN:
        return Replay(earlier.result, None)
    if policy.refusal and earlier.call.effect == "read":
        return Deny(call.id, policy.refusal)
    # Any other call has had its effect. A plain denial would tell the model that nothing ran.
    return Replay(earlier.result, policy.refusal, [ReceiveResult(earlier.call)])


def _cancel(call: Call, request: StoredRequest | None) -> Deny | Ask:
    if request is None:
        return Deny(call.id, Refusal(Code.CANCELLED, "cancelled"))
    if call.may_withdraw:
        return _deny(call, Refusal(Code.WITHDRAWN, "cancelled"), request)
    return Ask(request.id, request.details["asks"])


def _wait_for(call: Call, ahead: Sequence[Running], request: StoredRequest | None) -> Wait | Deny:
    """Wait for running calls. Only the death of its process ends a call, and no clock does."""
    for other in ahead:
        if other.is_overdue:
            return _deny(call, Refusal(Code.BLOCKED, "blocked", {"call": other.call.id}), request)
    return Wait(ahead)


def _over_limit(policy: PolicyResult, snapshot: Snapshot) -> Refusal | None:
    if policy.call_limit and snapshot.calls_made >= policy.call_limit:
        return Refusal(Code.CALL_LIMIT, "limits.calls", {"limit": policy.call_limit})
    return over_budget(snapshot.budgets) if snapshot.budgets else None


def _seek_approval(
    call: Call, tool: ToolTraits, policy: PolicyResult, snapshot: Snapshot, asks: Mapping[str, str]
) -> Verdict:
    request = snapshot.earlier.request if snapshot.earlier else None
    if "rejected" in snapshot.marks:
        rule, reason = snapshot.marks["rejected"]
        return _deny(call, Refusal(Code.REJECTED_EARLIER, rule, {"reason": reason}), request)

    if tool.quorum.for_user(call.maker.user).lacks_user:
        return _deny(call, Refusal(Code.NO_USER, "approval.user"), request)

    question = approval.question_for(call.maker, tool, policy.args, asks)
    if request and approval.approval_covers(request, question, tool):
        return admit_call(call, tool, policy, snapshot, next(iter(asks)))
    for grant in snapshot.grants:
        if approval.grant_covers(grant, question, tool.quorum):
            admit = admit_call(call, tool, policy, snapshot, f"grant {grant['id']}")
            return admit._replace(approver=admit.approver or grant["by"])

    if request and request.state is RequestState.OPEN:
        return Ask(request.id, request.details["asks"])
    if request:
        again = MoveCall(CallState.PENDING, CallState.PENDING)
        return Ask(request.id, asks, [again, OpenRequest(asks, snapshot.budgets, request)])
    # A client's own prompt can't tell who answered, so it will not do where names matter.
    if call.client_asks and not tool.quorum.needs_names:
        admit = admit_call(call, tool, policy, snapshot, next(iter(asks)))
        return admit._replace(client_must_ask=asks)
    if identical := snapshot.joinable:
        return Wait(writes=_claim_key(call, identical.id), joins=identical.id)
    opening: list[Write] = [
        MoveCall(CallState.NEW, CallState.PENDING),
        OpenRequest(asks, snapshot.budgets, None),
    ]
    return Ask(call.id, asks, [*opening, *_claim_key(call, call.id)])


def admit_call(
    call: Call, tool: ToolTraits, policy: PolicyResult, snapshot: Snapshot, rule: str | None
) -> Admit:
    request, budgets = snapshot.earlier.request if snapshot.earlier else None, snapshot.budgets
    keeps_result = request is not None or call.has_key
    # A plain read needs no row: nobody waits for it, and a crash leaves nothing to settle.
    has_row = keeps_result or tool.exclusive or bool(budgets)
    id, approver = (request.id, request.answered_by) if request else (call.id, None)
    writes: list[Write] = []
    if request:
        writes += (MoveCall(CallState.PENDING, CallState.RUNNING), CloseRequest(request))
    elif has_row:
        writes += (MoveCall(CallState.NEW, CallState.RUNNING), *_claim_key(call, id))
    if budgets:
        writes.append(Reserve(budgets))
    if policy.call_limit:
        writes.append(CountCall(snapshot.calls_made + 1, policy.call_limit))
    idempotency_key = snapshot.marks.get("unknown") or id
    return Admit(
        id, rule, writes, budgets, idempotency_key, has_row, keeps_result, approver, request
    )


def _deny(call: Call, refusal: Refusal, request: StoredRequest | None) -> Deny:
    if request is None:
        if refusal.is_temporary or not call.has_key:
            return Deny(call.id, refusal)
        refuse = MoveCall(CallState.NEW, CallState.REFUSED, keeps_result=True)
        return Deny(call.id, refusal, [refuse, ClaimKey(call.id)])
    writes = end_request(request)
    if refusal.is_temporary:
        writes.append(ReleaseKeys())
    if refusal.code is Code.REJECTED:
        note = [refusal.rule, wording.reason(refusal)]
        writes += (SetMark(root, "rejected", note) for root in {call.maker.root, call.sender.root})
    return Deny(request.id, refusal, writes, request)


def end_request(request: StoredRequest) -> list[Write]:
    """Return the writes that end a pending call without running it."""
    refuse = MoveCall(CallState.PENDING, CallState.REFUSED, keeps_result=True)
    return [refuse, CloseRequest(request)]


def _claim_key(call: Call, id: str) -> list[Write]:
    return [ClaimKey(id)] if call.has_key else []
