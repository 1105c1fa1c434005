"""Writes that record what has already happened, kept in memory while the store fails."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store import background
from gateway.store.database import LOCK_WAIT, Database, InDoubt

_RETRY_EVERY = 0.25


@dataclass
class _Write:
    write: Callable[[], object]
    lock_keys: Sequence[object]
    context: contextvars.Context  # it may hold a test's clock
    is_needed: Callable[[], bool]


class WriteRetryQueue:
    """Makes each write once, in order, each in a transaction of its own."""

    def __init__(self, database: Database) -> None:
        self._database, self._closed = database, False
        self._reset()
        on_fork(self, WriteRetryQueue._reset)  # the parent process makes its own writes

    def _reset(self) -> None:
        self.writes: deque[_Write] = deque()
        self._has_thread = False
        self._flush_lock, self._thread_lock = threading.Lock(), threading.Lock()

    def add(
        self,
        write: Callable[[], object],
        lock_keys: Sequence[object],
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        """Queue a write. `is_needed` is asked first, once the store answers again."""
        self.writes.append(_Write(write, lock_keys, contextvars.copy_context(), is_needed))
        with self._thread_lock:
            if not self._has_thread:
                # If no thread can start, the next transaction flushes the queue.
                self._has_thread = background.try_start("gateway-retry", self._retry)

    def add_failed(
        self, write: Callable[[], object], lock_keys: Sequence[object], error: StoreError
    ) -> None:
        """Queue a write that has just failed. If its commit is in doubt, it may not be needed."""
        diagnostics.error(
            "write_postponed", "{error} An outcome is kept in memory until then.", error=error
        )
        self.add(write, lock_keys, _unless_committed(error))

    def flush(self) -> None:
        """Make the queued writes. Raises StoreError while the store still fails."""
        if not self.writes:
            return
        # Without a time limit, each caller would wait for the failures of all before it.
        if not self._flush_lock.acquire(timeout=LOCK_WAIT):
            raise StoreError(f"The store {self._database.name} does not answer.")
        try:
            while self.writes:
                self._make(self.writes[0])
                self.writes.popleft()
        finally:
            self._flush_lock.release()

    def close(self) -> None:
        self._closed = True
        try:
            self.flush()
        except StoreError as error:
            message = "{error} {count} outcomes will show as unknown."
            diagnostics.error("outcomes_lost", message, error=error, count=len(self.writes))

    def _make(self, queued: _Write) -> None:
        try:
            if queued.is_needed():
                with self._database.transaction(*queued.lock_keys):
                    queued.context.run(queued.write)
        except StoreError as error:
            if isinstance(error, InDoubt):
                queued.is_needed = _unless_committed(error)
            # Not an InDoubt, because the commit in doubt is not that of the caller of `flush`.
            raise StoreError(str(error)) from None
        except Exception as error:  # trying again would not help, and would stop every later call
            message = "An outcome could not be recorded, and will show as unknown: {error}"
            diagnostics.error("outcome_lost", message, error=repr(error))

    def _retry(self) -> None:
        """Keep trying, since other processes may wait for these outcomes while this one is idle."""
        while True:
            time.sleep(_RETRY_EVERY)
            with contextlib.suppress(StoreError):
                self.flush()
            with self._thread_lock:
                if self._closed or not self.writes:
                    self._has_thread = False
                    return


def _unless_committed(error: StoreError) -> Callable[[], bool]:
    return lambda: not (isinstance(error, InDoubt) and error.happened())
