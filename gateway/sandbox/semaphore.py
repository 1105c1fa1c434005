"""A first-come, first-served semaphore that blocking and async callers can share."""

from __future__ import annotations

import threading
import time
from collections import deque

from gateway.base.caller import Caller, Event


class Semaphore:
    """A released slot goes straight to the caller that has waited longest, so none starves."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.reset()

    def reset(self) -> None:
        """Forget all holders and waiters, as a forked child must."""
        self.in_use = 0
        self._waiting: deque[Event] = deque()
        self._lock = threading.RLock()  # the garbage collector may release a dropped task's slot

    async def acquire(self, deadline: float, caller: Caller) -> bool:
        """Take a slot. Returns False if the deadline or cancellation comes first."""
        with self._lock:
            if self.in_use < self.size:
                self.in_use += 1
                return True
            self._waiting.append(turn := Event())
        acquired = False
        try:
            acquired = await caller.wait(turn, deadline - time.monotonic())
        finally:
            if not acquired:
                self._stop_waiting(turn)
        return acquired

    def acquire_all(self) -> bool:
        """Take every slot if all are free. Never waits."""
        with self._lock:
            if self.in_use:
                return False
            self.in_use = self.size
            return True

    def release(self, slots: int = 1) -> None:
        with self._lock:
            self.in_use -= slots
            while self._waiting and self.in_use < self.size:
                self.in_use += 1
                self._waiting.popleft().set()

    def _stop_waiting(self, turn: Event) -> None:
        with self._lock:
            if turn.is_set:  # the slot arrived just after the wait ended
                self.release()
            else:
                self._waiting.remove(turn)
