"""Promises, locks and background jobs, for code that waits only through its `Caller`."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gateway.base import threads
from gateway.base.caller import Caller, Event, run_blocking, subscribe, unsubscribe

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Job = Callable[[Caller], Coroutine[Any, Any, object]]


class Abandoned(Exception):
    """The deadline passed, or the caller cancelled."""

    def __init__(self, *, still_running: bool = False) -> None:
        self.still_running = still_running  # the server has the request, and has not replied


class Promise(Event, Generic[T]):
    """An event that carries a value. Only the first value counts."""

    __slots__ = ("value",)

    value: T

    def resolve(self, value: T) -> None:
        if not self.is_set:
            self.value = value
            self.set()


class Mutex:
    """A lock that blocking and async callers can share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: deque[Event] = deque()

    async def acquire(
        self, caller: Caller, deadline: float = math.inf, *, cancellable: bool = True
    ) -> bool:
        """Return False if the deadline or cancellation came first."""
        while not self._lock.acquire(blocking=False):
            self._waiters.append(released := Event())
            left = deadline - time.monotonic()
            if self._lock.locked() and not await caller.wait(
                released, left, cancellable=cancellable
            ):
                return False
        return True

    def release(self) -> None:
        self._lock.release()
        for _ in range(len(self._waiters)):
            with contextlib.suppress(IndexError):  # the next holder is waking the waiters too
                self._waiters.popleft().set()

    @contextlib.asynccontextmanager
    async def held(self, caller: Caller) -> AsyncIterator[None]:
        """Hold the lock for a block. Raises Abandoned if the caller cancels first."""
        if not await self.acquire(caller):
            raise Abandoned
        try:
            yield
        finally:
            self.release()


async def wait_for_any(caller: Caller, events: Sequence[Event], deadline: float) -> bool:
    """Wait for any of the events, the deadline or cancellation. Return whether an event is set."""
    woken = Event()
    try:
        return subscribe(events, woken.set) or await caller.wait(woken, deadline - time.monotonic())
    finally:
        unsubscribe(events, woken.set)


def start_job(job: Job, stop: Caller | None = None, loop: AbstractEventLoop | None = None) -> bool:
    """Start a job on `loop`, or else on a thread. Cancelling `stop` cancels the job.

    Returns False if the job could not start, because the loop has closed or no thread is left.
    """
    stop = stop or Caller()
    try:
        if loop is None:
            threads.start(lambda: run_blocking(job(stop)), lambda *_: None)
        else:
            loop.call_soon_threadsafe(lambda: loop.create_task(_run_async(job, stop)))
    except RuntimeError:
        return False
    return True


async def _run_async(job: Job, stop: Caller) -> None:
    from gateway.base.async_caller import AsyncCaller

    with AsyncCaller() as caller, stop.on_cancel(caller.cancel):
        await job(caller)
