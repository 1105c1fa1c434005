"""One process of the service: its listener, its housekeeping, and its orderly end."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn

from gateway.base.errors import StoreError
from gateway.runtime import recovery
from gateway.server.app import create_app
from gateway.server.connection import bounded_connection
from gateway.server.service import Service

_TIDY_EVERY = 3.0
# Longer than a proxy's usual minute, or it would now and then send into a closing connection.
_KEEP_ALIVE = 75
_UNREAD_MS = 60_000
_LAST_WORDS = 5.0


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
    return listener


class Node(uvicorn.Server):
    """`run([listener])` serves until `should_exit` is set, and running calls have ended."""

    def __init__(self, service: Service) -> None:
        self.service, self.app = service, create_app(service)
        config = uvicorn.Config(
            self.app,
            http=bounded_connection(service.limits),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,  # or a client could name another's address as its own
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=None,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        loop, ended = asyncio.get_running_loop(), threading.Event()

        def changed(ids: set[str]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.service.changes.announce, ids)

        keeper = threading.Thread(target=self._keep_house, args=(ended,), name="gateway-tidy")
        keeper.start()
        try:
            with self.service.store.watch.subscribe(changed):
                await super().serve(sockets)
        finally:
            ended.set()
            keeper.join()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.stop()
        closing = asyncio.ensure_future(super().shutdown(sockets))
        idle_since = time.monotonic()
        while self.service.running.taken or not closing.done():
            if self.service.running.taken:
                idle_since = time.monotonic()
            elif (
                time.monotonic() > idle_since + _LAST_WORDS
            ):  # some client neither reads nor leaves
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
            await asyncio.sleep(0.02)

    def _keep_house(self, ended: threading.Event) -> None:
        """Settles the calls of nodes that have died, and requests that nobody answered."""
        while not ended.wait(_TIDY_EVERY):
            with contextlib.suppress(StoreError):  # requests and /readyz report it
                recovery.tidy_up(self.service.store)
