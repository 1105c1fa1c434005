"""The caller of a call, and the blocking driver for code that waits.

Code that may wait is written once, as a coroutine that takes a `Caller` and waits only through
that caller's methods. A plain `Caller` blocks its thread in each wait, so the coroutine never
suspends and `run_blocking` finishes it in one step. An `AsyncCaller` (async_caller.py) suspends
in each wait, so it holds no thread.

Cancellation never raises inside such a coroutine. A wait returns early and `caller.cancelled` is
true, so the code can always settle what it started.
"""

from __future__ import annotations

import contextlib
import functools
import math
import select
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.base import threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from contextvars import Context

    from gateway.base.async_caller import AsyncCaller

T = TypeVar("T")
Callback = Callable[[], object]

_LONGEST_PARK = 3600.0  # the system refuses very long timeouts, so a wait is made of shorter ones
_POLL_SLICE = 0.05


class Event:
    """A flag that any thread can set, and that blocking and async callers can both wait for."""

    __slots__ = ("is_set", "wakers")

    def __init__(self) -> None:
        self.is_set = False
        self.wakers: list[Callback] = []

    def set(self) -> None:
        self.is_set = True
        for wake in self.wakers[:]:
            wake()

    def clear(self) -> None:
        self.is_set = False


class Caller:
    """Whoever waits for a call. This class blocks the current thread in each wait."""

    __slots__ = ("_callbacks", "_cancellation", "_lock", "cancelled", "loop")

    is_async = False
    lends_thread = True  # a tool with `timeout: none` may run on its thread

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        """`loop` is where the host's async functions run. It must be another thread's loop."""
        self.loop = loop
        self.cancelled = False
        self._cancellation = Event()
        self._callbacks: list[Callback] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        """Give up on the call. Any thread may do so."""
        with self._lock:
            self.cancelled = True
            for callback in self._callbacks:
                callback()
        self._cancellation.set()

    @contextlib.contextmanager
    def on_cancel(self, callback: Callback) -> Iterator[None]:
        """Call `callback` if the caller gives up inside the `with` block. It must not block."""
        with self._lock:
            self._callbacks.append(callback)
            if self.cancelled:
                callback()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)

    async def wait(
        self, event: Event, timeout: float = math.inf, *, cancellable: bool = True
    ) -> bool:
        """Wait for the event, the timeout or cancellation. Returns whether the event is set."""
        events = (event, self._cancellation) if cancellable else (event,)
        deadline = time.monotonic() + timeout
        while not (event.is_set or (cancellable and self.cancelled)):
            if (left := deadline - time.monotonic()) <= 0:
                break
            await self._park(events, min(left, _LONGEST_PARK))
        return event.is_set

    async def sleep(self, seconds: float) -> None:
        """Sleep, but wake at once on cancellation."""
        await self.wait(Event(), seconds)

    async def wait_for_io(
        self, descriptors: Mapping[int, int], timeout: float
    ) -> list[tuple[int, int]]:
        """Wait until a descriptor is ready for its `select.POLLIN` or `select.POLLOUT` events.

        It may return earlier, and does so soon after cancellation. Only one caller at a time may
        wait for a descriptor. Returns the ready descriptors and their events, as `poll` does.
        """
        poll = select.poll()
        for descriptor, events in descriptors.items():
            poll.register(descriptor, events)
        return poll.poll(max(min(timeout, _POLL_SLICE), 0) * 1000)

    async def offload(self, work: Callable[[], T], pool: threads.BoundedPool | None = None) -> T:
        """Run a function that blocks. Cancellation does not end the wait for it."""
        return work()

    async def offload_blocking(self, work: Callable[[Caller], T]) -> T:
        """Like `offload`, for a function that waits through a blocking caller of its own."""
        return work(self)

    async def gather(self, jobs: Sequence[Callable[[], Awaitable[object]]]) -> None:
        """Run the jobs at the same time. Once all have ended, raise the first error if any."""
        ended: SimpleQueue[BaseException | None] = SimpleQueue()
        for job in jobs:
            threads.start_or_run(partial(_finish, job), lambda _, error: ended.put(error))
        for error in [ended.get() for _ in jobs]:
            if error is not None:
                raise error

    def start(
        self,
        function: Callable[[], Any],
        done: threads.Done,
        context: Context | None = None,
        is_async: bool = False,
    ) -> Callback:
        """Start a function of the host's, and call `done(value, error)` when it ends.

        Returns a function that cancels it, if it is async. Raises RuntimeError if it needs a thread
        and the system refuses one. `is_async` says that calling it only makes a coroutine.
        """
        return threads.HostTask(function, done, self.loop, context).abandon

    async def yield_once(self) -> None:
        """Let the caller's loop, if it runs on one, take one step of each task that is ready."""

    def raise_if_interrupted(self) -> None:
        """Raise the `CancelledError` of an async caller's task, if that task was cancelled."""

    def detached(self) -> Caller:
        """Return a caller on the same driver, which this caller's cancellation does not reach."""
        return Caller(self.loop)

    async def _park(self, events: Sequence[Event], timeout: float) -> None:
        """Wait once, until one of the events is set or the time is up."""
        woken: SimpleQueue[None] = SimpleQueue()
        wake = partial(woken.put, None)
        try:
            if not subscribe(events, wake):
                woken.get(timeout=timeout)
        except Empty:
            pass
        finally:
            unsubscribe(events, wake)


def subscribe(events: Sequence[Event], wake: Callback) -> bool:
    """Have each event call `wake` when it is set. Returns whether one is set already."""
    is_set = False
    for event in events:
        event.wakers.append(wake)
        is_set |= event.is_set
    return is_set


def unsubscribe(events: Sequence[Event], wake: Callback) -> None:
    for event in events:
        event.wakers.remove(wake)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through a blocking `Caller`, on this thread."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A coroutine with a blocking caller awaited something else.")


def async_caller() -> AsyncCaller:
    """Return a caller for the host's own task. Use it in a `with` block."""
    return _async_caller_type()(lends_thread=True)


@functools.cache
def _async_caller_type() -> type[AsyncCaller]:
    from gateway.base.async_caller import AsyncCaller  # asyncio is slow to import

    return AsyncCaller


def _finish(job: Callable[[], Any]) -> None:
    run_blocking(job())
