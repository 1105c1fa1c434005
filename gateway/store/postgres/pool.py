"""A bounded set of connections, which threads borrow in the order in which they ask."""

from __future__ import annotations

import threading
from collections import deque
from queue import Empty, SimpleQueue

from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import CLOSED, LOCK_WAIT
from gateway.store.postgres.link import Link, Target


class Pool:
    def __init__(self, target: Target) -> None:
        self._target, self._closed = target, False
        self.failures = 0  # grows whenever a connection is lost or can't be made
        self._reset()
        on_fork(self, Pool._reset)

    def take(self) -> Link:
        link = self._await_turn()
        try:
            if self._closed:
                raise StoreError(CLOSED)
            if link is not None and not link.is_sound:
                self.failures += 1
                link.close()
            return Link(self._target) if link is None or link.closed else link
        except BaseException:
            self.failures += 1
            self.give_back(link)
            raise

    def give_back(self, link: Link | None) -> None:
        if link is not None and (self._closed or link.closed):
            self.failures += 1
            link.close()
            link = None
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(link)
            elif link is None:
                self._free.appendleft(None)
            else:
                self._free.append(link)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for link in filter(None, self._free):
                link.close()

    def _await_turn(self) -> Link | None:
        with self._lock:
            if self._free:
                return self._free.pop()
            turn: SimpleQueue[Link | None] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get(timeout=2 * LOCK_WAIT)
        except BaseException as error:
            with self._lock:
                if unserved := turn in self._waiting:
                    self._waiting.remove(turn)
            if not unserved:
                self.give_back(turn.get())
            if isinstance(error, Empty):
                name = self._target.name
                raise StoreError(f"The store {name} is too slow. Check its server.") from None
            raise

    def _reset(self) -> None:
        # None stands for a connection that has yet to be made.
        self._free: deque[Link | None] = deque([None] * self._target.connections)
        self._waiting: deque[SimpleQueue[Link | None]] = deque()
        self._lock = threading.Lock()
