"""Helper threads: cheap to hand work to, and never in the way when the process exits."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from gateway.base.forks import on_fork

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_IDLE_SECONDS = 30

Done = Callable[[Any, BaseException | None], object]
_Job = tuple[contextvars.Context, Callable[[], Any], Done]

_idle: list[SimpleQueue[_Job]] = []
_loop: AbstractEventLoop | None = None
_loop_lock = threading.Lock()
_this_thread = threading.local()


def start(work: Callable[[], Any], done: Done, context: contextvars.Context | None = None) -> None:
    """Run `work` and then `done(value, error)`, both with the caller's context variables.

    The number of threads has no limit, because a tool that hangs must not hold up the next one.
    Raises RuntimeError if the system refuses a new thread.
    """
    job = (contextvars.copy_context() if context is None else context, work, done)
    try:
        _idle.pop().put(job)
    except IndexError:
        inbox: SimpleQueue[_Job] = SimpleQueue()
        inbox.put(job)
        threading.Thread(target=_serve, args=(inbox,), name="gateway", daemon=True).start()


def start_or_run(work: Callable[[], Any], done: Done) -> None:
    """Like `start`, but if the system refuses a new thread, do the work on this one."""
    try:
        start(work, done)
    except RuntimeError:
        done(*_attempt(contextvars.copy_context(), work))


class BoundedPool:
    """Runs jobs in order, on at most `size` threads. A job must never wait for a later job."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()
        on_fork(self, BoundedPool._reset)

    def start(self, work: Callable[[], Any], done: Done) -> None:
        with self._lock:
            self._jobs.append((contextvars.copy_context(), work, done))
            if self._running == self._size:
                return
            self._running += 1
        start_or_run(self._drain, lambda *_: None)

    def _drain(self) -> None:
        while job := self._next_job():
            context, work, done = job
            done(*_attempt(context, work))

    def _next_job(self) -> _Job | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._running -= 1
            return None

    def _reset(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._running, self._lock = 0, threading.Lock()


def _attempt(
    context: contextvars.Context, work: Callable[[], Any]
) -> tuple[Any, BaseException | None]:
    try:
        return context.run(work), None
    except BaseException as error:
        return None, error


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _do(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # claimed just now, so a job is on its way
            return


def _do(
    inbox: SimpleQueue[_Job], context: contextvars.Context, work: Callable[[], Any], done: Done
) -> None:
    value, error = _attempt(context, work)
    # Idle before the caller wakes, so that its next job finds this same thread.
    _idle.append(inbox)
    context.run(done, value, error)


class HostTask:
    """A function of the host's, sync or async, started so that nobody has to wait for it."""

    __slots__ = ("_abandoned", "_done", "_future", "_loop")

    def __init__(
        self,
        function: Callable[[], Any],
        done: Done,
        loop: AbstractEventLoop | None = None,
        context: contextvars.Context | None = None,
    ) -> None:
        self._done, self._loop = done, loop
        self._future: Future[None] | None = None
        self._abandoned = False
        start(lambda: self._begin(function), self._returned, context)

    def abandon(self) -> None:
        """Cancel it if it is async. A thread can't be stopped."""
        self._abandoned = True
        if self._future is not None:
            self._future.cancel()

    def _begin(self, function: Callable[[], Any]) -> Any:
        value = function()
        if not hasattr(type(value), "__await__"):
            return value
        import asyncio

        loop = self._loop or _background_loop()
        self._future = asyncio.run_coroutine_threadsafe(
            await_and_report(lambda: value, self._done), loop
        )
        if self._abandoned:
            self._future.cancel()
        return self

    def _returned(self, value: Any, error: BaseException | None) -> None:
        if value is not self:
            self._done(value, error)


async def await_and_report(function: Callable[[], Awaitable[Any]], done: Done) -> None:
    value = error = None
    try:
        value = await function()
    except BaseException as raised:  # even SystemExit, which would stop the loop
        error = raised
    done(value, error)


def _background_loop() -> AbstractEventLoop:
    """One loop for the async work of sync callers, so that their async clients stay usable."""
    global _loop
    import asyncio

    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="gateway-loop", daemon=True).start()
        return _loop


class _ThreadLoop:
    """An event loop that is closed when its thread ends and so drops this object."""

    def __init__(self) -> None:
        import asyncio
        import selectors

        # A forked child would share an epoll object, and closing it there would break this loop.
        self.loop = loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        weakref.finalize(self, lambda: None if loop.is_running() else loop.close())


def idle_loop() -> AbstractEventLoop | None:
    """Return this thread's own loop, or None if the thread is running a loop already.

    The loop lasts as long as the thread, so that async clients stay usable between calls.
    """
    import asyncio

    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return None
    own: _ThreadLoop | None = getattr(_this_thread, "own", None)
    if own is None:
        own = _this_thread.own = _ThreadLoop()
    return own.loop


def _forget_threads() -> None:
    global _loop, _loop_lock, _this_thread
    _idle.clear()
    _loop, _loop_lock, _this_thread = None, threading.Lock(), threading.local()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
