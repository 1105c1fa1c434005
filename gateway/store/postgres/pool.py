"""The connections that a store keeps open: a pool for transactions, and persistent connections.

psycopg-pool is not used, because it connects on threads of its own. While the server is away, its
callers would wait for their whole timeout, and would not learn the cause. Here the caller's thread
connects, so a call is refused at once, and the first call after an outage succeeds.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store import background
from gateway.store.database import CLOSED, LOCK_WAIT
from gateway.store.postgres.connection import Connection, Statement, Target

_RECONNECT_PAUSE = 0.2
_PING_EVERY = 10.0
_NOTIFICATION_PAUSE = 0.02  # bounds the work that other gateways' notifications can cause


class Pool:
    """A bounded set of connections, which threads borrow in the order in which they ask."""

    def __init__(self, target: Target) -> None:
        self._target, self._closed = target, False
        self.failures = 0  # grows whenever a connection is lost or can't be made
        self._reset()
        on_fork(self, Pool._reset)

    def take(self) -> Connection:
        connection = self._take_slot()
        try:
            if self._closed:
                raise StoreError(CLOSED)
            if connection is not None and connection.is_usable:
                return connection
            if connection is not None:
                self.failures += 1
                connection.close()
            return Connection(self._target)
        except BaseException:
            self.failures += 1
            self.give_back(connection)
            raise

    def give_back(self, connection: Connection | None) -> None:
        if connection is not None and connection.closed:
            self.failures += 1
            connection = None
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(connection)
            elif connection is None:
                self._free.appendleft(None)
            else:
                self._free.append(connection)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Close the idle connections. A borrowed connection is closed when it is given back."""
        with self._lock:
            self._closed = True
            for connection in filter(None, list(self._free)):
                connection.close()

    def _take_slot(self) -> Connection | None:
        with self._lock:
            if self._free:
                return self._free.pop()
            inbox: SimpleQueue[Connection | None] = SimpleQueue()
            self._waiting.append(inbox)
        try:
            return inbox.get(timeout=2 * LOCK_WAIT)
        except BaseException as error:
            with self._lock:
                if still_waiting := inbox in self._waiting:
                    self._waiting.remove(inbox)
            if not still_waiting:
                self.give_back(inbox.get())
            if isinstance(error, Empty):
                name = self._target.name
                raise StoreError(f"The store {name} is too slow. Check its server.") from None
            raise

    def _reset(self) -> None:
        # None is a slot without a connection. Open connections are at the end, and are taken first.
        self._free: deque[Connection | None] = deque([None] * self._target.connections)
        self._waiting: deque[SimpleQueue[Connection | None]] = deque()
        self._lock = threading.RLock()  # a finalizer may close the pool while the lock is held


class PersistentConnection:
    """A connection that holds a lock or listens for notifications, and reconnects if it is lost.

    `setup` runs on each new connection. `on_notification` is called for notifications, and also
    after connecting, because notifications may have been missed.
    """

    def __init__(
        self, target: Target, setup: Statement, on_notification: Callable[[], object] = lambda: None
    ) -> None:
        self._target, self._setup, self._on_notification = target, setup, on_notification
        self._connection: Connection | None = None
        self._closed = threading.Event()

    def connect(self) -> Connection:
        connection = Connection(self._target)
        connection.send([self._setup], prepare=False)
        self._connection = connection
        self._on_notification()
        return connection

    def start(self) -> None:
        """Keep the connection open from a thread, until `close`."""
        background.start("gateway-connection", self._keep_open)

    def close(self) -> None:
        self._closed.set()
        if self._connection is not None:
            self._connection.hang_up()

    def _keep_open(self) -> None:
        connection = self._connection
        while not self._closed.is_set():
            try:
                if connection is None:
                    connection = self.connect()
                elif connection.wait_for_notification(_PING_EVERY):
                    self._on_notification()
                    self._closed.wait(_NOTIFICATION_PAUSE)
                else:
                    connection.send([("SELECT 1", ())], timeout=_PING_EVERY)
            except StoreError:
                connection = None
                self._closed.wait(_RECONNECT_PAUSE)
        if connection is not None:
            connection.close()
