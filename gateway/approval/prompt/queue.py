"""The queue for the built-in prompt. One thread shows its requests, one at a time."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gateway.approval.prompt import notebook
from gateway.approval.prompt.dialogue import Dialogue
from gateway.approval.prompt.screen import Closed, Screen, Unreachable
from gateway.approval.request import Answer, Request
from gateway.base import threads
from gateway.base.forks import on_fork


@dataclass(eq=False)
class _Entry:
    request: Request
    done: threads.Done
    # A notebook's kernel finds the running cell in the caller's context variables.
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


class PromptQueue:
    _shown: int  # how many prompts have begun since the queue was last empty

    def __init__(self) -> None:
        self._reset()
        on_fork(self, PromptQueue._reset)

    def add(self, request: Request, done: threads.Done) -> Callable[[], None]:
        """Queue a request, and call `done(answer, error)` when its prompt has ended.

        Returns a function that withdraws the request from the queue. A prompt that has begun
        ends when `request.closed` is set. Raises RuntimeError if no thread can be started.
        """
        entry = _Entry(request, done)
        with self._lock:
            if not self._entries:
                threads.start(partial(self._serve, entry), lambda *_: None)
            self._entries[entry] = None
        return partial(self._withdraw, entry)

    def _serve(self, entry: _Entry | None) -> None:
        while entry:
            answer = error = None
            try:
                answer = entry.context.run(self._show, entry.request)
            except BaseException as raised:
                error = raised
            with self._lock:
                del self._entries[entry]
                self._shown = self._shown if self._entries else 0
                ended, entry = entry, next(iter(self._entries), None)
            ended.done(answer, error)

    def _show(self, request: Request) -> Answer | None:
        if not request.closed.is_set():
            self._shown += 1
            with contextlib.suppress(Closed, Unreachable), _screen(request.closed) as screen:
                return Dialogue(request, screen, self._position).run()
        return None

    def _position(self) -> str:
        with self._lock:
            return f"{self._shown} of {self._shown + len(self._entries) - 1}"

    def _withdraw(self, entry: _Entry) -> None:
        with self._lock:
            if entry not in self._entries or entry is next(iter(self._entries)):
                return
            del self._entries[entry]
        entry.done(None, None)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[_Entry, None] = {}  # in order; the first is being shown
        self._shown = 0


def _screen(closed: threading.Event) -> contextlib.AbstractContextManager[Screen]:
    if kernel := notebook.listening_kernel():
        return contextlib.nullcontext(notebook.Notebook(kernel, closed))
    from gateway.approval.prompt.terminal import open_terminal

    return open_terminal(closed)


prompts = PromptQueue()
