"""One process of the service: its routes, its listener, its recovery task and its shutdown."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.routing import Route, Router

from gateway.base.async_caller import AsyncCaller
from gateway.base.errors import StoreError
from gateway.server.api import agents, approvals, monitoring, openapi
from gateway.server.connection import bounded_connection
from gateway.server.mcp import McpRoute
from gateway.server.middleware import Middleware
from gateway.server.service import Service
from gateway.server.web.site import Site

_RECOVER_EVERY = 3.0
# This is longer than a proxy's usual minute, so that no proxy sends into a closing connection.
_KEEP_ALIVE = 75
_UNREAD_MS = 60_000
_CLOSING_SECONDS = 5.0


def create_app(service: Service) -> Middleware:
    operations = agents.OPERATIONS + approvals.OPERATIONS + monitoring.OPERATIONS
    operations.append(openapi.operation_for(operations))
    routes = [
        Route(one.path, partial(one.serve, service), methods=[one.method]) for one in operations
    ]
    routes.append(Route("/mcp", McpRoute(service), methods=["POST", "GET", "DELETE"]))
    for route in routes:
        route.methods.discard("HEAD")  # type: ignore[union-attr]  # a GET may run an approved call
    routes += [*monitoring.health_routes(service), *Site(service).routes()]
    return Middleware(service, Router(routes, redirect_slashes=False))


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
        yield  # the command handles signals

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        caller = AsyncCaller()
        recovering = asyncio.ensure_future(self._recover_regularly(caller))
        try:
            await super().serve(sockets)
        finally:
            caller.cancel()
            await recovering

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.stop()
        closing = asyncio.ensure_future(super().shutdown(sockets))
        idle_since = time.monotonic()
        while self.service.count_running() or not closing.done():
            if self.service.count_running():
                idle_since = time.monotonic()
            if time.monotonic() > idle_since + _CLOSING_SECONDS:  # a client has stopped reading
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
            await asyncio.sleep(0.02)

    async def _recover_regularly(self, caller: AsyncCaller) -> None:
        """Settle the calls of nodes that have died, and the requests that nobody answered."""
        while True:
            await caller.sleep(_RECOVER_EVERY)
            if caller.cancelled:
                return
            with contextlib.suppress(StoreError):  # requests and /readyz report it
                await caller.offload(self.service.runtime.recover)
