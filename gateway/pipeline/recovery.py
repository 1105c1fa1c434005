"""Settling what a dead process left behind, so that no start needs repair by hand."""

from __future__ import annotations

import functools
import time

from gateway.base.jsonvalue import load
from gateway.base.units import amount_text
from gateway.pipeline import budgets, wording
from gateway.pipeline.memory import SessionMemory, counts_at_stake
from gateway.pipeline.messages import Result, Status
from gateway.policy.afterwards import FactChange
from gateway.store import Store
from gateway.store.effects import Running

# An owner that lives but is this far past its deadline has lost track of the call.
_GRACE = 300.0
_PAUSE = 0.1
_KEEP_PAST_PERIODS = 62 * 86400


def is_orphan(store: Store, work: Running) -> bool:
    return _is_overdue(store, work) or store.liveness.is_dead(work.owner)


def settle_orphan(store: Store, work: Running) -> None:
    """Inside a transaction. The tool may have run, so its spend stays charged."""
    if not store.effects.stop(work.call):
        return
    held = budgets.held_amounts(work.held)
    spend = {budget: amount_text(amount) for (_, budget, _, _), amount in held.items()}
    if work.effect == "model":
        fields = {"policy": work.policy, "session": work.session, "model": work.tool}
        cost = next(iter(spend.values()), None)
        store.log.append("model", None, fields | {"cost": cost, "estimated": True})
        return
    status: Status = "error" if work.effect == "read" else "unknown"
    content = wording.failure(status, "the gateway stopped while the call was running")
    if status == "unknown":
        store.effects.mark("", work.digest, "unknown", work.origin)
        _unsettle_memory(store, work)
    store.effects.remember(work.call, Result(work.call, work.tool, status, content))
    store.log.append("outcome", work.call, {"status": status, "message": content, "spend": spend})


def _unsettle_memory(store: Store, work: Running) -> None:
    memory, stake = SessionMemory(store, work.policy, work.root), load(work.stale)
    for fact in stake.get("facts", ()):
        memory.change(FactChange(fact, None, (), False, None))
    if "counts" in stake and memory.note_call(work.call):
        for key in counts_at_stake(store, work):
            memory.count(work.tool, key, succeeded=False)


def start_up(store: Store) -> None:
    """Wait to learn whether those who have just gone missing are dead, then tidy up."""
    owners = store.liveness
    unsure = {work.owner for work in store.effects.running()}
    while unsure := {one for one in unsure if not (owners.is_dead(one) or owners.is_alive(one))}:
        time.sleep(_PAUSE)
    tidy_up(store)


def tidy_up(store: Store) -> None:
    """Each in a transaction of its own, so that no call waits for the whole."""
    effects, requests, grants = store.effects, store.requests, store.grants
    is_dead = functools.cache(store.liveness.is_dead)
    for work in effects.running():
        if _is_overdue(store, work) or is_dead(work.owner):
            with store.transaction(work.digest, ("session", work.root)):
                settle_orphan(store, work)
    for request in requests.overdue():
        status, reason = wording.unrun(request.state, request.answer)
        store.end_request(request, status, wording.refusal(status, "approval", reason))
    with store.transaction("tidying"):
        grants.forget_expired()
        store.counters.forget_before(store.true_time() - _KEEP_PAST_PERIODS)
    store.liveness.forget_the_dead()


def _is_overdue(store: Store, work: Running) -> bool:
    return store.true_time() > work.deadline + _GRACE
