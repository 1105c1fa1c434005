"""One source's server, through crashes and restarts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from gateway.base import threads
from gateway.base.caller import Caller
from gateway.mcp import protocol
from gateway.mcp.protocol import Message
from gateway.mcp.upstream.connection import ClientOptions, Connection
from gateway.mcp.upstream.spec import ServerSpec
from gateway.mcp.upstream.transport import Abandoned, ConnectionLost, Deliver, Downstream, Transport

_SLICE = 0.05


class Owner(Downstream, Protocol):
    def redefined(self) -> None:
        """A server's definitions are not what they were. No lock is held."""


class Server:
    def __init__(
        self,
        spec: ServerSpec,
        terms: ClientOptions,
        open_link: Callable[[Deliver], Transport],
        owner: Owner,
    ) -> None:
        self.spec = spec
        self.definitions: dict[str, Message] = {}
        self.instructions = ""
        self.capabilities: Message = {}
        self.isolation = ""
        self.restarted = False  # until a call has said so
        self._terms, self._open_link, self._owner = terms, open_link, owner
        self._subscribed: set[str] = set()
        self._log_level: str | None = None
        self._closed = False
        self._announced = self._fetched = 0
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._pid = os.getpid()
        self._connection: Connection | None = None
        self._open: set[Connection] = set()
        self._starting, self._fetching = threading.Lock(), threading.Lock()
        self._refresh_due = threading.Lock()

    def start(self) -> None:
        """Raises ConnectionLost or Abandoned."""
        self._fetch(self.connection(Caller()), Caller())

    def ready(self, caller: Caller) -> Connection:
        """A live connection, with the definitions up to date. Raises ConnectionLost or Abandoned."""
        connection = self.connection(caller)
        if self._fetched != self._announced and self._fetch(connection, caller):
            self._owner.redefined()
        return connection

    def refresh(self) -> None:
        """Look for changes that were not announced. A server that is down is left for a call."""
        self._announced += 1
        self._catch_up()

    def connection(self, caller: Caller) -> Connection:
        if self._pid != os.getpid():
            self._begin_empty()  # a fork of the host must not share its parent's streams
        if (current := self._connection) and not current.link.lost:
            return current
        while not self._starting.acquire(timeout=_SLICE):
            if caller.cancelled:
                raise Abandoned
        try:
            if self._connection and self._connection.link.lost:
                self._discard(self._connection)
            if self._connection is None:
                self._connection = self._connect(caller)
            return self._connection
        finally:
            self._starting.release()

    def end_work(self, connection: Connection) -> bool:
        """After a deadline, only ending a server surely ends its work. Returns whether it has."""
        if not connection.link.local:
            return False
        if self._connection is connection:
            self._connection = None
        if not connection.in_flight:
            return self._discard(connection)

        def spare_other_calls() -> None:
            while connection.in_flight:
                time.sleep(_SLICE)
            self._discard(connection)

        threads.start(spare_other_calls, lambda *_: None)
        return False

    def subscribe(self, uri: str, *, wanted: bool) -> Message:
        caller = Caller()
        connection = self.connection(caller)
        reply: Message = {"result": {}}
        if not connection.stateless:
            method = "resources/subscribe" if wanted else "resources/unsubscribe"
            reply = connection.call(method, {"uri": uri}, self.deadline(), caller)
        (self._subscribed.add if wanted and "error" not in reply else self._subscribed.discard)(uri)
        if connection.stateless:
            connection.listen(set(self._subscribed))
        return reply

    def set_log_level(self, level: str) -> None:
        self._log_level = level
        with contextlib.suppress(ConnectionLost, Abandoned):
            self._send_log_level(self.connection(Caller()))

    def roots_changed(self) -> None:
        connection = self._connection
        if connection and not connection.stateless and "roots" in self._terms.capabilities:
            connection.link.send(protocol.notification("notifications/roots/list_changed"))

    def deadline(self) -> float:
        """For a request that is not a call."""
        return time.monotonic() + self.spec.start_timeout

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            for connection in list(self._open):
                self._discard(connection)

    def notify(self, message: Message) -> None:
        if message["method"] != "notifications/tools/list_changed":
            self._owner.notify(message)
            return
        self._announced += 1
        # However often the server says it, one thread waits to look.
        if self._refresh_due.acquire(blocking=False):
            threads.start(self._catch_up_soon, lambda *_: None)

    def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        return self._owner.ask(requests, deadline, caller)

    def _catch_up_soon(self) -> None:
        with self._starting, self._fetching:
            self._refresh_due.release()
        self._catch_up()
        self._owner.notify(protocol.notification("notifications/tools/list_changed"))

    def _catch_up(self) -> None:
        if (connection := self._connection) and not connection.link.lost:
            with contextlib.suppress(ConnectionLost, Abandoned):
                self.ready(Caller())

    def _connect(self, caller: Caller) -> Connection:
        try:
            return self._connect_on(self._terms, caller)
        except ConnectionLost as lost:
            if lost.failure or self._terms.version != protocol.STATELESS_VERSION:
                raise
        # Some older servers exit if anything comes before the handshake.
        terms = self._terms._replace(version=protocol.HANDSHAKE_VERSIONS[-1])
        connection = self._connect_on(terms, caller)
        self._terms = terms
        return connection

    def _connect_on(self, terms: ClientOptions, caller: Caller) -> Connection:
        if self._closed:
            raise ConnectionLost("the gateway was closed")
        connection = Connection(self._open_link, terms, self)
        self._open.add(connection)
        try:
            connection.negotiate(self.deadline(), caller)
            if connection.stateless:
                connection.listen(set(self._subscribed))
            else:
                self._send_log_level(connection)
                for uri in list(self._subscribed):
                    connection.call("resources/subscribe", {"uri": uri}, self.deadline(), caller)
            if self._closed:
                raise ConnectionLost("the gateway was closed")
        except BaseException:
            self._discard(connection)
            raise
        self.restarted = bool(self.isolation) and connection.link.local
        self.capabilities, self.isolation = connection.capabilities, connection.link.isolation
        self._announced += 1
        return connection

    def _send_log_level(self, connection: Connection) -> None:
        if self._log_level and "logging" in connection.capabilities and not connection.stateless:
            connection.call(
                "logging/setLevel", {"level": self._log_level}, self.deadline(), Caller()
            )

    def _discard(self, connection: Connection) -> bool:
        if self._connection is connection:
            self._connection = None
        self._open.discard(connection)
        return connection.close()

    def _fetch(self, connection: Connection, caller: Caller) -> bool:
        """Whether anything has changed."""
        with self._fetching:
            if (announced := self._announced) == self._fetched:
                return False
            listed = []
            if "tools" in connection.capabilities:
                listed = connection.items("tools/list", "tools", self.deadline(), caller)
            now = {
                one["name"]: one for one in listed if type(one.get("name")) is str and one["name"]
            }
            changed = (now, connection.instructions) != (self.definitions, self.instructions)
            if changed:
                self.definitions, self.instructions = now, connection.instructions
            self._fetched = announced
            return changed
