"""Reads what `decide` needs from the store.

The reads follow the lock order in docs/architecture.md: a call's id, then the rows of requests,
and the counters last, because every call that draws on a budget waits for those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gateway.core import ownership, wording
from gateway.core.decide import Admit, Ask, Deny, Verdict, decide, reasons_to_ask
from gateway.core.identity import Identity
from gateway.core.refusals import SESSION_ENDED
from gateway.core.states import FINAL_STATES, CallState, RequestState
from gateway.core.types import (
    NOTHING,
    Budget,
    Call,
    Decision,
    Earlier,
    Running,
    Snapshot,
    StoredCall,
    StoredRequest,
)
from gateway.runtime import budgets
from gateway.runtime.breaker import Breakers
from gateway.runtime.evaluation import Evaluation
from gateway.store import Store


def find_by_id(store: Store, id: str) -> Earlier | None:
    call = store.calls.find(id)
    return call and _with_request_or_result(store, call)


def find_by_key(store: Store, keys: Sequence[str], sender: Identity) -> tuple[Earlier | None, bool]:
    """Return the sender's call under a replay key, and whether it may have sent it as another."""
    calls = [call for key in keys for call in store.calls.under_key(key, sender.subject)]
    call, may_be_repeat = ownership.find_earlier(sender, calls)
    return call and _with_request_or_result(store, call), may_be_repeat


def process_of(store: Store, call: StoredCall) -> Literal["alive", "missing", "dead"]:
    if store.liveness.is_alive(call.process):
        return "alive"
    return "dead" if store.liveness.is_dead(call.process) else "missing"


def running_near(store: Store, call: Evaluation) -> list[Running]:
    """Return the running calls of this root session, and identical calls of failed processes."""
    root, digest, near = call.identity.root, call.digest(), []
    for other in store.calls.running_near(call.policy.name, root, digest):
        process = process_of(store, other)
        if process != "alive" or other.root == root:
            traits = call.loaded.traits.get(other.tool)
            near.append(Running(other, process, traits, other.digest == digest))
    return near


def load_snapshot(
    store: Store,
    breakers: Breakers,
    call: Evaluation,
    earlier: Earlier | None = None,
    may_be_repeat: bool = False,
    running: Sequence[Running] = (),
    memory_changed: bool = False,
) -> Snapshot:
    """Add to what is known already the limits, marks, budgets and grants that bear on the call."""
    now, result, who, tool = store.now(), call.result, call.identity, call.tool
    if result.refusal or result.tool is None or tool is None or memory_changed:
        return Snapshot(now, earlier, may_be_repeat, running, memory_changed)
    policy, calls_made = call.policy.name, 0
    if result.call_limit:
        calls_made = int(store.counters.used(budgets.calls_counter(policy, who.root)))
    marks = NOTHING
    if tool.effect != "read" or result.asks:
        marks = store.calls.marks(who.root, who.unknown_scope(tool.effect), call.digest)
    known = (now, earlier, may_be_repeat, running, False, breakers.refusal(tool, who), calls_made)
    joinable = None
    grants: Sequence[Mapping[str, Any]] = ()
    may_ask = result.asks or marks or earlier or may_be_repeat or running
    if may_ask and reasons_to_ask(result.tool, result, Snapshot(*known, marks)):
        if earlier is None and store.database.in_transaction:
            joinable = _joinable(store, call)
        grants = store.grants.for_call(policy, tool.name, who)
    drawn_on: Sequence[Budget] = ()
    if call.charges:
        masker = call.masker.knowing(result.args)
        drawn_on = budgets.look_up(store, call.policy, who, call.charges, now, masker)
    return Snapshot(*known, marks, joinable, drawn_on, grants)


def try_call(store: Store, breakers: Breakers, call: Evaluation) -> tuple[Verdict, Snapshot]:
    """Decide an evaluated call as if it were new and alone, with no lock, write or record."""
    snapshot = load_snapshot(store, breakers, call)
    who, exact = call.identity, bool(call.tool and call.tool.recalls)
    refusal = None if store.sessions.use(call.policy.name, who.root, exact=exact) else SESSION_ENDED
    return decide(Call("", who, who, False, None, refusal), call.result, snapshot), snapshot


def as_decision(verdict: Verdict) -> Decision:
    """Turn a verdict of `try_call` into what `check` returns."""
    if type(verdict) is Admit:
        return Decision("allow", verdict.rule)
    if type(verdict) is Ask:
        return Decision("ask", next(iter(verdict.asks)), " ".join(verdict.asks.values()))
    assert type(verdict) is Deny, "a new call that is alone has nothing to wait for or to replay"
    return Decision("deny", verdict.refusal.rule, wording.reason(verdict.refusal))


def _with_request_or_result(store: Store, call: StoredCall) -> Earlier:
    if call.state in FINAL_STATES:
        return Earlier(call, None, *store.calls.result(call))
    return Earlier(call, store.requests.find(call.id) if call.state is CallState.PENDING else None)


def _joinable(store: Store, call: Evaluation) -> StoredRequest | None:
    """Return an open request for the identical call, or this session's own even if answered."""
    for request in store.requests.identical(call.joining_key()):
        if request.details["root"] == call.identity.root:
            return request
        # The session that made the request may have been given another context since.
        stored = store.sessions.find(request.policy, request.session)
        if request.state is not RequestState.OPEN or stored is None or stored.context is None:
            continue
        if store.sessions.identity(request.session, stored).owner == call.identity.owner:
            return request
    return None
