"""One source's server, through crashes and restarts."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from gateway.base.caller import Caller
from gateway.base.forks import on_fork
from gateway.mcp import protocol
from gateway.mcp.protocol import Message
from gateway.mcp.upstream.connection import ClientOptions, Connection
from gateway.mcp.upstream.spec import ServerSpec
from gateway.mcp.upstream.transport import ConnectionLost, Deliver, Downstream, Transport
from gateway.mcp.waiting import Abandoned, Mutex, start_job

_DRAIN_POLL = 0.02
_TOOLS_CHANGED = "notifications/tools/list_changed"


class Owner(Downstream, Protocol):
    def redefined(self) -> None:
        """Take on a server's changed definitions. This may block, and no lock is held."""


class Server:
    """Unless they say otherwise, the async methods raise ConnectionLost or Abandoned."""

    def __init__(
        self,
        spec: ServerSpec,
        options: ClientOptions,
        open_transport: Callable[[Deliver], Transport],
        owner: Owner,
    ) -> None:
        self.spec = spec
        self.definitions: dict[str, Message] = {}
        self.instructions = ""
        self.capabilities: Message = {}
        self.isolation = ""
        self.restarted = False  # true until a call's result has reported the restart
        self._options, self._open_transport, self._owner = options, open_transport, owner
        self._subscribed: set[str] = set()
        self._log_level: str | None = None
        self._closed = False
        self._announced = self._fetched = 0  # the definitions are stale while these differ
        self._reset()
        on_fork(self, Server._reset)  # a child must not share its parent's streams

    def _reset(self) -> None:
        self._connection: Connection | None = None
        self._open: set[Connection] = set()
        self._connecting, self._fetching = Mutex(), Mutex()
        self._refresh_due = threading.Lock()

    async def start(self, caller: Caller) -> None:
        await self._fetch_definitions(await self._connected(caller), caller)

    async def ready(self, caller: Caller) -> Connection:
        """Return a live connection, with the definitions up to date."""
        connection = await self._connected(caller)
        if self._fetched != self._announced and await self._fetch_definitions(connection, caller):
            await caller.offload(self._owner.redefined)
        return connection

    async def refresh(self, caller: Caller) -> None:
        """Look for changes that the server did not announce. Raises nothing."""
        self._announced += 1
        await self._catch_up(caller)

    async def end_work(
        self, connection: Connection, deadline: float, caller: Caller, *, is_read: bool
    ) -> bool:
        """End a call that the server has not answered. Return whether it has certainly ended.

        Only ending the process surely ends the work. New calls go to a new process. After a read,
        the old process may finish its other calls. After any other call it has only until
        `deadline`, and the call waits for that end, so that it can't overtake the next write.
        """
        if not connection.transport.local:
            return False
        if self._connection is connection:
            self._connection = None
        is_first = not connection.abandoned_deadlines
        connection.abandoned_deadlines.append(math.inf if is_read else deadline)
        if is_first and not start_job(partial(self._drain, connection)):
            self._discard(connection)
        if not (is_read and connection.in_flight):
            await caller.wait(connection.closed, cancellable=False)
        return connection.work_ended

    async def subscribe(self, uri: str, caller: Caller, *, wanted: bool) -> Message:
        """Start or stop watching a resource, here and after each restart."""
        connection = await self._connected(caller)
        body: Message = {"result": {}}
        if not connection.stateless:
            method = "resources/subscribe" if wanted else "resources/unsubscribe"
            body = await connection.call(method, {"uri": uri}, self.deadline(), caller)
        (self._subscribed.add if wanted and "error" not in body else self._subscribed.discard)(uri)
        if connection.stateless:
            await connection.listen(set(self._subscribed), caller)
        return body

    async def set_log_level(self, level: str, caller: Caller) -> None:
        """Raises nothing, because the level is sent again after a restart."""
        self._log_level = level
        with contextlib.suppress(ConnectionLost, Abandoned):
            await self._send_log_level(await self._connected(caller), caller)

    async def roots_changed(self, caller: Caller) -> None:
        connection = self._connection
        if connection and not connection.stateless and "roots" in self._options.capabilities:
            message = protocol.notification("notifications/roots/list_changed")
            await connection.transport.send(message, caller)

    def deadline(self) -> float:
        """Return the deadline for a request that is not a call."""
        return time.monotonic() + self.spec.start_timeout

    def close(self) -> None:
        self._closed = True
        for connection in list(self._open):
            self._discard(connection)

    def notify(self, message: Message) -> None:
        if message["method"] != _TOOLS_CHANGED:
            self._owner.notify(message)
            return
        self._announced += 1
        # However often the server announces, one job waits to fetch. If that job can't start,
        # the next call fetches.
        if self._refresh_due.acquire(blocking=False) and not start_job(self._follow_announcement):
            self._refresh_due.release()

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        return await self._owner.ask(requests, deadline, caller)

    async def _follow_announcement(self, caller: Caller) -> None:
        async with self._connecting.held(caller), self._fetching.held(caller):
            self._refresh_due.release()
        await self._catch_up(caller)
        self._owner.notify(protocol.notification(_TOOLS_CHANGED))

    async def _catch_up(self, caller: Caller) -> None:
        """Fetch stale definitions. A server that is down stays down until a call needs it."""
        if (connection := self._connection) and not connection.transport.lost:
            with contextlib.suppress(ConnectionLost, Abandoned):
                await self.ready(caller)

    async def _drain(self, connection: Connection, caller: Caller) -> None:
        while connection.in_flight and time.monotonic() < min(connection.abandoned_deadlines):
            await caller.sleep(_DRAIN_POLL)
        self._discard(connection)

    async def _connected(self, caller: Caller) -> Connection:
        if (current := self._connection) and not current.transport.lost:
            return current
        async with self._connecting.held(caller):
            if (current := self._connection) and not current.transport.lost:
                return current
            if current:
                await caller.offload(partial(self._discard, current))
            self._connection = current = await self._connect(caller)
            return current

    async def _connect(self, caller: Caller) -> Connection:
        try:
            return await self._connect_with(self._options, caller)
        except ConnectionLost as lost:
            if lost.failure or self._options.version != protocol.STATELESS_VERSION:
                raise
        # Some older servers exit if any request comes before the handshake.
        options = self._options._replace(version=protocol.HANDSHAKE_VERSIONS[-1])
        connection = await self._connect_with(options, caller)
        self._options = options
        return connection

    async def _connect_with(self, options: ClientOptions, caller: Caller) -> Connection:
        self._require_open()
        connection = await caller.offload(partial(Connection, self._open_transport, options, self))
        self._open.add(connection)
        try:
            self._require_open()
            await connection.negotiate(self.deadline(), caller)
            if connection.stateless:
                await connection.listen(set(self._subscribed), caller)
            else:
                await self._send_log_level(connection, caller)
                for params in [{"uri": uri} for uri in list(self._subscribed)]:
                    await connection.call("resources/subscribe", params, self.deadline(), caller)
        except (Exception, KeyboardInterrupt, SystemExit):
            await caller.offload(partial(self._discard, connection))
            raise
        self.restarted = bool(self.isolation) and connection.transport.local
        self.capabilities, self.isolation = connection.capabilities, connection.transport.isolation
        self._announced += 1
        return connection

    def _require_open(self) -> None:
        if self._closed:
            raise ConnectionLost("the gateway was closed")

    async def _send_log_level(self, connection: Connection, caller: Caller) -> None:
        if self._log_level and "logging" in connection.capabilities and not connection.stateless:
            params = {"level": self._log_level}
            await connection.call("logging/setLevel", params, self.deadline(), caller)

    def _discard(self, connection: Connection) -> None:
        if self._connection is connection:
            self._connection = None
        connection.close()
        self._open.discard(connection)

    async def _fetch_definitions(self, connection: Connection, caller: Caller) -> bool:
        """Return whether the definitions or the instructions have changed."""
        async with self._fetching.held(caller):
            if (announced := self._announced) == self._fetched:
                return False
            listed = []
            if "tools" in connection.capabilities:
                listed = await connection.items("tools/list", "tools", self.deadline(), caller)
            named = {
                tool["name"]: tool
                for tool in listed
                if type(tool.get("name")) is str and tool["name"]
            }
            changed = (named, connection.instructions) != (self.definitions, self.instructions)
            if changed:
                self.definitions, self.instructions = named, connection.instructions
            self._fetched = announced
            return changed
