"""A session's calls, other than reads, take turns in the order in which they were made."""

from __future__ import annotations

import threading
from collections import deque
from queue import SimpleQueue

from gateway.base.caller import Caller
from gateway.base.forks import on_fork

Ticket = SimpleQueue[None]


class Lines:
    """Keeps the order within one process. The store keeps processes from overlapping."""

    def __init__(self) -> None:
        self._reset()
        on_fork(self, Lines._reset)

    def join(self, session: str) -> Ticket:
        ticket: Ticket = SimpleQueue()
        with self._lock:
            line = self._lines.setdefault(session, deque())
            line.append(ticket)
            if len(line) == 1:
                ticket.put(None)
        return ticket

    def wait(self, ticket: Ticket, caller: Caller) -> None:
        """Returns when it is this ticket's turn, or the caller has left."""
        if ticket.empty():
            with caller.on_cancel(lambda: ticket.put(None)):
                ticket.get()

    def leave(self, session: str, ticket: Ticket) -> None:
        with self._lock:
            line = self._lines[session]
            was_first = line[0] is ticket
            line.remove(ticket)
            if not line:
                del self._lines[session]
            elif was_first:
                line[0].put(None)

    def _reset(self) -> None:
        self._lines: dict[str, deque[Ticket]] = {}
        self._lock = threading.Lock()
