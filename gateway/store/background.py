"""Starts the store's threads. A thread that the system refuses is started later.

A container at its limit of processes refuses threads for a while. The store must then neither
fail a call nor go on for good without the thread.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

_postponed: deque[tuple[str, Callable[[], object]]] = deque()
os.register_at_fork(after_in_child=_postponed.clear)


def try_start(name: str, work: Callable[[], object], *, daemon: bool = True) -> bool:
    """Run `work` on a new thread. Return False if the system refuses the thread."""
    try:
        threading.Thread(target=work, name=name, daemon=daemon).start()
    except RuntimeError:
        return False
    return True


def start(name: str, work: Callable[[], object]) -> None:
    """Run `work` on a daemon thread, at once or at a later `start_postponed`."""
    _postponed.append((name, work))
    start_postponed()


def start_postponed() -> None:
    """Start the threads that were refused. The store calls this as it appends to its log."""
    while True:
        try:
            job = _postponed.popleft()
        except IndexError:
            return
        if not try_start(*job):
            _postponed.appendleft(job)
            return
