"""The async driver: a caller that suspends in each wait, and so holds no thread. See caller.py."""

from __future__ import annotations

import asyncio
import contextlib
import select
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from gateway.base import threads
from gateway.base.caller import Callback, Caller, Event, subscribe, unsubscribe

T = TypeVar("T")


class AsyncCaller(Caller):
    """A caller on the running event loop.

    Use it in a `with` block. If the task is cancelled inside the block, the work is told to stop
    and settles its records, and `CancelledError` is raised when the block ends.
    """

    __slots__ = ("_interruption", "_parent", "_thread", "lends_thread")

    is_async = True
    loop: asyncio.AbstractEventLoop

    def __init__(self, *, lends_thread: bool = False) -> None:
        """A server's loop is shared by all its clients, so no tool may run on that thread."""
        super().__init__(asyncio.get_running_loop())
        self.lends_thread = lends_thread
        self._thread = threading.get_ident()
        self._parent: AsyncCaller | None = None
        self._interruption: asyncio.CancelledError | None = None

    def __enter__(self) -> AsyncCaller:
        return self

    def __exit__(self, *details: object) -> None:
        self.raise_if_interrupted()

    def raise_if_interrupted(self) -> None:
        if (interruption := self._interruption) is not None:
            self._interruption = None
            raise interruption

    def interrupt(self, error: asyncio.CancelledError) -> None:
        """Cancel the call, and keep the task's `CancelledError` until the `with` block ends."""
        if self._parent:
            self._parent.interrupt(error)
            return
        self._interruption = self._interruption or error
        if not self.cancelled:
            self.cancel()

    def detached(self) -> AsyncCaller:
        caller = AsyncCaller(lends_thread=self.lends_thread)
        caller._parent = self
        return caller

    def start(
        self,
        function: Callable[[], Any],
        done: threads.Done,
        context: Context | None = None,
        is_async: bool = False,
    ) -> Callback:
        if not is_async:
            return super().start(function, done, context)
        return self.loop.create_task(
            threads.await_and_report(function, done), context=context
        ).cancel

    async def yield_once(self) -> None:
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError as error:
            self.interrupt(error)

    async def wait_for_io(
        self, descriptors: Mapping[int, int], timeout: float
    ) -> list[tuple[int, int]]:
        ready, loop = Event(), self.loop
        try:
            for descriptor, events in descriptors.items():
                if events & select.POLLIN:
                    loop.add_reader(descriptor, ready.set)
                if events & select.POLLOUT:
                    loop.add_writer(descriptor, ready.set)
            # Once cancelled, the caller may still wait for a process to end.
            await self.wait(ready, timeout, cancellable=not self.cancelled)
        finally:
            for descriptor, events in descriptors.items():
                if events & select.POLLIN:
                    loop.remove_reader(descriptor)
                if events & select.POLLOUT:
                    loop.remove_writer(descriptor)
        return await super().wait_for_io(descriptors, 0)

    async def offload(self, work: Callable[[], T], pool: threads.BoundedPool | None = None) -> T:
        ended = Event()
        outcome: list[Any] = []

        def done(value: Any, error: BaseException | None) -> None:
            outcome.extend((value, error))
            ended.set()

        (pool.start if pool else threads.start_or_run)(work, done)
        await self.wait(ended, cancellable=False)
        if outcome[1] is not None:
            raise outcome.pop()
        value: T = outcome[0]
        return value

    async def offload_blocking(self, work: Callable[[Caller], T]) -> T:
        blocking = Caller(self.loop)
        with self.on_cancel(blocking.cancel):
            return await self.offload(partial(work, blocking))

    async def gather(self, jobs: Sequence[Callable[[], Awaitable[object]]]) -> None:
        ended = Event()
        results = asyncio.gather(*(job() for job in jobs), return_exceptions=True)
        results.add_done_callback(lambda _: ended.set())
        await self.wait(ended, cancellable=False)
        for result in results.result():
            if isinstance(result, BaseException):
                raise result

    async def _park(self, events: Sequence[Event], timeout: float) -> None:
        woken: asyncio.Future[None] = self.loop.create_future()
        wake = partial(self._wake, woken)
        timer = self.loop.call_later(timeout, _resolve, woken)
        try:
            if not subscribe(events, wake):
                await woken
        except asyncio.CancelledError as error:
            self.interrupt(error)
        finally:
            timer.cancel()
            unsubscribe(events, wake)

    def _wake(self, woken: asyncio.Future[None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if threading.get_ident() == self._thread:
                _resolve(woken)
            else:
                self.loop.call_soon_threadsafe(_resolve, woken)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
