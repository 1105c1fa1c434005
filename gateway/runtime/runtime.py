"""What all the sessions of one gateway share."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from gateway.approval.manager import Approvals
from gateway.approval.request import Approver
from gateway.base import threads
from gateway.policy.compiled import Policy
from gateway.policy.document import Document
from gateway.runtime import recovery, spans
from gateway.runtime.approval_wait import ApprovalWaiter
from gateway.runtime.breaker import Breakers
from gateway.runtime.loading import Client, DryRun, Functions, PolicyLoader, PolicySource
from gateway.runtime.queue import SessionQueue
from gateway.runtime.resources import Resources
from gateway.store import Location, Store, locate
from gateway.store.location import option_for
from gateway.store.log import new_id

if TYPE_CHECKING:
    from gateway.mcp.upstream import Proxying, Upstreams

__all__ = ["Client", "DryRun", "Functions", "PolicySource", "Runtime"]

_CLOSING_SECONDS = 2.0
_MOST_REMEMBERED = 10_000


class _Recent(set[str]):
    def add(self, member: str) -> None:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        super().add(member)


class Runtime:
    """None of its parts refers back to it, so it closes them as soon as its last user lets go."""

    def __init__(
        self,
        policy: PolicySource | Document,
        tools: Iterable[Any] = (),
        functions: Functions = (),
        store: Location = None,
        approver: Approver | None = None,
        *,
        proxying: Proxying | None = None,
        client: Client | None = None,
        dry_run: DryRun | None = None,
        open_store: Callable[[], Store] | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError("`approver` must be a function that takes a request.")
        location = locate(store)
        resources = Resources(location, open_store or partial(Store, location), proxying)
        loader = PolicyLoader(policy, tools, functions, resources, client, dry_run)
        try:
            loader.start(lambda: recovery.start_up(resources.opened_store()))
        except BaseException:
            resources.close()
            raise
        self.loader, self.resources, self.store = loader, resources, resources.opened_store()
        self.name = loader.loaded.policy.name
        self.queue, self.breakers = SessionQueue(), Breakers()
        approvals = Approvals(self.store, self.name, lambda: loader.current().policy)
        self.approval_waiter = ApprovalWaiter(self.store, approvals, approver, option_for(store))
        self.tainted_sessions = _Recent()  # root sessions whose taint is known to be stored
        # A call that somebody waits for is looked up often, so other calls don't push it out.
        self._first_seen = lru_cache(_MOST_REMEMBERED)(lambda _id: time.monotonic())
        self.tracer = spans.tracer()
        self.first_id = new_id()  # the ids of calls from before this gateway sort before it
        self._finalizer = weakref.finalize(self, _close_dropped, resources)
        self._finalizer.atexit = False

    @property
    def policy(self) -> Policy:
        """The policy in force, without a look at its file."""
        return self.loader.loaded.policy

    def current_policy(self) -> Policy:
        """Return the policy in force, after loading its file again if that has changed."""
        return self.loader.current().policy

    @property
    def approvals(self) -> Approvals:
        """Lists and answers this policy's requests. It keeps the runtime open."""
        return Approvals(self.store, self.name, self.current_policy)

    @property
    def upstreams(self) -> Upstreams | None:
        return self.resources.upstreams

    def seconds_seen_running(self, id: str) -> float:
        """Return how long ago this process first saw the call running, by a steady clock."""
        first_seen = self._first_seen(id)
        return time.monotonic() - first_seen

    def recover(self) -> None:
        """Settle the calls of dead processes, and end the requests that have run out of time."""
        recovery.recover(self.store)

    def close(self) -> None:
        self._finalizer.detach()
        self.resources.close()


def _close_dropped(resources: Resources) -> None:
    """Close on another thread, because a finalizer can run while this one holds any lock."""
    closed = threading.Event()
    threads.start_or_run(resources.close, lambda *_: closed.set())
    closed.wait(_CLOSING_SECONDS)
