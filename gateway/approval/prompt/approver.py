"""The default approver: requests from any number of threads, shown one at a time."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from gateway.approval.prompt import notebook
from gateway.approval.prompt.dialogue import Dialogue
from gateway.approval.prompt.screen import POLL_SECONDS, Closed, Screen, Unreachable
from gateway.approval.request import Answer, Request


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[object] = []
        self._served = 0  # since the queue was last empty

    def counter(self) -> str:
        with self._changed:
            return f"{self._served + 1} of {self._served + len(self._waiting)}"

    @contextlib.contextmanager
    def turn(self, closed: threading.Event) -> Iterator[None]:
        ticket = object()
        served = False
        try:
            with self._changed:
                self._waiting.append(ticket)
                while self._waiting[0] is not ticket and not closed.is_set():
                    self._changed.wait(POLL_SECONDS)
            if closed.is_set():
                raise Closed
            served = True
            yield
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._served = self._served + served if self._waiting else 0
                self._changed.notify_all()


_queue = _Queue()
os.register_at_fork(after_in_child=_queue.reset)


def ask(request: Request) -> Answer | None:
    try:
        with _queue.turn(request.closed), _screen(request.closed) as screen:
            return Dialogue(request, screen, _queue.counter).run()
    except (Closed, Unreachable):
        return None


def _screen(closed: threading.Event) -> contextlib.AbstractContextManager[Screen]:
    if kernel := notebook.listening_kernel():
        return contextlib.nullcontext(notebook.Notebook(kernel, closed))
    from gateway.approval.prompt.terminal import open_terminal

    return open_terminal(closed)
