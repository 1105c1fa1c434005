"""Settling what a dead process left behind, so that no start needs repair by hand."""

from __future__ import annotations

import time

from gateway.base.jsonvalue import load
from gateway.base.units import amount_text
from gateway.pipeline import budgets, wording
from gateway.pipeline.memory import SessionMemory
from gateway.pipeline.messages import Result, Status
from gateway.policy.afterwards import FactChange
from gateway.store import Store
from gateway.store.effects import Running

# An owner that lives but is this far past its deadline has lost track of the call.
_GRACE = 300.0
_KEEP_PAST_PERIODS = 62 * 86400


def is_orphan(store: Store, work: Running) -> bool:
    return time.time() > work.deadline + _GRACE or not store.owners.is_alive(work.owner)


def settle_orphan(store: Store, work: Running) -> None:
    """Inside a transaction. The tool may have run, so its spend stays charged."""
    store.effects.stop(work.call)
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
    for fact in load(work.stale):
        SessionMemory(store, work.policy, work.root).change(FactChange(fact, None, (), False, None))
    store.effects.remember(work.call, Result(work.call, work.tool, status, content))
    store.log.append("outcome", work.call, {"status": status, "message": content, "spend": spend})


def tidy_up(store: Store) -> None:
    effects, requests, grants = store.effects, store.requests, store.grants
    with store.transaction():
        for work in effects.running():
            if is_orphan(store, work):
                settle_orphan(store, work)
        for request in requests.overdue():
            content = wording.refusal("expired", "approval", wording.NO_ANSWER)
            rule = next(iter(request.details["asks"]))
            result = Result(request.id, request.details["tool"], "expired", content, None, rule)
            effects.remember(request.id, result)
            requests.close(request.id)
            store.log.append("outcome", request.id, {"status": "expired", "message": content})
        grants.forget_expired()
        store.counters.forget_before(time.time() - _KEEP_PAST_PERIODS)
    store.owners.forget_the_dead()
