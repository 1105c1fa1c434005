"""Settles what dead processes and absent callers leave behind, so no start needs manual repair."""

from __future__ import annotations

import functools
import time

from gateway.core import approval, wording
from gateway.core.decide import end_request
from gateway.core.types import Result
from gateway.runtime import snapshot, writer
from gateway.store import Store

_PAUSE = 0.1
_KEEP_PAST_PERIODS = 62 * 86400


def start_up(store: Store) -> None:
    """Wait to learn whether processes that have just gone missing are dead, and then recover."""
    unsure = list({call.process: call for call in store.calls.running()}.values())
    while unsure := [call for call in unsure if snapshot.process_of(store, call) == "missing"]:
        time.sleep(_PAUSE)
    recover(store)


def recover(store: Store) -> None:
    """Each step has a transaction of its own, so that no call waits for the whole."""
    is_dead = functools.cache(store.liveness.is_dead)
    for call in store.calls.running():
        if is_dead(call.process):
            with store.transaction(call.digest, ("session", call.root)):
                writer.abandon(store, call.id)
    end_overdue_requests(store, store.now())
    with store.transaction("tidying"):
        store.grants.forget_expired()
        store.counters.forget_before(store.true_time() - _KEEP_PAST_PERIODS)
    store.liveness.forget_the_dead()


def end_overdue_requests(store: Store, before: float) -> int:
    """End the pending calls whose time ran out by this moment. Returns how many there were."""
    return sum(_end_if_overdue(store, id, before) for id in store.requests.overdue_ids(before))


def _end_if_overdue(store: Store, id: str, now: float) -> bool:
    with store.transaction(id):
        earlier = snapshot.find_by_id(store, id)
        if earlier is None or earlier.request is None or earlier.request.expires > now:
            return False
        refusal = approval.refusal_of(earlier.request, now)
        assert refusal is not None
        content, tool = wording.refused(refusal), earlier.request.details["tool"]
        result = Result(id, tool, refusal.status, content, None, refusal.rule)
        writer.apply(store, end_request(earlier.request), writer.Target(earlier.call, result))
        names = store.sessions.user_fields(earlier.call.policy, earlier.call.session)
        store.log.append("outcome", id, {"status": result.status, "message": content, **names})
    return True
