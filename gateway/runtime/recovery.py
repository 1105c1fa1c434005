"""Settles what dead processes and absent callers leave behind, so no start needs manual repair."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from gateway.core import approval, wording
from gateway.core.decide import end_request
from gateway.core.refusals import Refusal
from gateway.core.types import Result, StoredRequest
from gateway.runtime import snapshot, writer
from gateway.store import Store, retention

_PAUSE = 0.1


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
    retention.delete_some(retention.expire_lapsed(store.database, store.expiry_time()))
    store.liveness.forget_the_dead()


def end_overdue_requests(store: Store, before: float) -> int:
    """End the pending calls whose time ran out by this moment. Returns how many there were."""

    def if_overdue(request: StoredRequest) -> Refusal | None:
        return approval.refusal_of(request, before) if request.expires <= before else None

    return sum(end_pending(store, id, if_overdue) for id in store.requests.overdue_ids(before))


def end_pending(store: Store, id: str, why: Callable[[StoredRequest], Refusal | None]) -> bool:
    """End a call without running it, if it is still pending and `why` gives a refusal."""
    with store.transaction(id):
        earlier = snapshot.find_by_id(store, id)
        if earlier is None or earlier.request is None or not (refusal := why(earlier.request)):
            return False
        content, tool = wording.refused(refusal), earlier.request.details["tool"]
        result = Result(id, tool, refusal.status, content, None, refusal.rule)
        writer.apply(store, end_request(earlier.request), writer.Target(earlier.call, result))
        names = store.sessions.user_fields(earlier.call.policy, earlier.call.session)
        store.log.append("outcome", id, {"status": result.status, "message": content, **names})
    return True
