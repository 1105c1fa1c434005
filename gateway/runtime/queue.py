"""A session's calls, other than reads, take turns in the order in which they were made."""

from __future__ import annotations

import threading
from collections import deque

from gateway.base.caller import Event
from gateway.base.forks import on_fork

QueueSlot = Event  # it is set when its turn comes


class SessionQueue:
    """Keeps the order within one process. core/ordering.py keeps processes from overlapping."""

    def __init__(self) -> None:
        self._reset()
        on_fork(self, SessionQueue._reset)

    def join(self, session: str) -> QueueSlot:
        slot = QueueSlot()
        with self._lock:
            queue = self._queues.setdefault(session, deque())
            queue.append(slot)
            slot.is_set = len(queue) == 1
        return slot

    def leave(self, session: str, slot: QueueSlot) -> None:
        with self._lock:
            queue = self._queues[session]
            queue.remove(slot)
            if not queue:
                del self._queues[session]
            elif not queue[0].is_set:
                queue[0].set()

    def _reset(self) -> None:
        self._queues: dict[str, deque[QueueSlot]] = {}
        self._lock = threading.Lock()
