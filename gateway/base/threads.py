"""Helper threads: cheap to hand work to, and never in the way when the process exits."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_IDLE_SECONDS = 30

Done = Callable[[Any, BaseException | None], object]
_Job = tuple[contextvars.Context, Callable[[], Any], Done]

_idle: list[SimpleQueue[_Job]] = []
_loop: AbstractEventLoop | None = None
_loop_lock = threading.Lock()


def start(work: Callable[[], Any], done: Done, context: contextvars.Context | None = None) -> None:
    """Run `work` and then `done(value, error)`, both with the caller's context variables.

    The pool has no limit: a tool that hangs must not hold up the next.
    """
    job = (contextvars.copy_context() if context is None else context, work, done)
    try:
        _idle.pop().put(job)
    except IndexError:
        inbox: SimpleQueue[_Job] = SimpleQueue()
        inbox.put(job)
        threading.Thread(target=_serve, args=(inbox,), name="gateway", daemon=True).start()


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
    value = error = None
    try:
        value = context.run(work)
    except BaseException as raised:
        error = raised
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
        self._future = asyncio.run_coroutine_threadsafe(self._finish(value), loop)
        if self._abandoned:
            self._future.cancel()
        return self

    def _returned(self, value: Any, error: BaseException | None) -> None:
        if value is not self:
            self._done(value, error)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        value = error = None
        try:
            value = await awaitable
        except BaseException as raised:  # even SystemExit, which would stop the loop
            error = raised
        self._done(value, error)


def _background_loop() -> AbstractEventLoop:
    """One loop for the async work of sync callers, so that their async clients stay usable."""
    global _loop
    import asyncio

    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="gateway-loop", daemon=True).start()
        return _loop


def _forget_threads() -> None:
    global _loop, _loop_lock
    _idle.clear()
    _loop, _loop_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
