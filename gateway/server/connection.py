"""Bounds on a connection before it has sent a whole request, which uvicorn does not set."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.server.limits import Limits

_LONGEST_HEAD = 64 * 1024
_MOST_QUEUED = 64  # requests that were sent without waiting for the one before
_HEAD_TOO_LONG = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-length: 0\r\nconnection: close\r\n\r\n"
)


def bounded_connection(limits: Limits) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        # It runs whenever no request is being served, however many bytes trickle in.
        _timer: asyncio.TimerHandle | None = None
        _unused = 0  # bytes since the last that belonged to a body or ended a request's headers

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if len(self.connections) > limits.connections:
                transport.abort()
            self._expect_head()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._timer is None and (self.cycle is None or self.cycle.response_complete):
                self._expect_head()
            self._unused += len(data)
            super().data_received(data)
            if self._unused > _LONGEST_HEAD and not self.transport.is_closing():
                self.transport.write(_HEAD_TOO_LONG)
                self.transport.close()

        def on_headers_complete(self) -> None:
            self._stop_timer()
            self._unused = 0
            super().on_headers_complete()
            if len(self.pipeline) > _MOST_QUEUED:
                self.transport.abort()

        def on_body(self, body: bytes) -> None:
            self._unused = 0
            super().on_body(body)

        def _expect_head(self) -> None:
            self._timer = self.loop.call_later(limits.head_seconds, self.transport.abort)

        def _stop_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return Connection
