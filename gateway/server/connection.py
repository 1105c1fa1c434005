"""The limits on connections and their headers, which uvicorn does not set."""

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
    idle: dict[HttpToolsProtocol, None] = {}  # those serving no request, longest idle first

    class Connection(HttpToolsProtocol):
        # The deadline for a request's headers. Bytes that trickle in do not extend it.
        _timer: asyncio.TimerHandle | None = None
        _head_bytes = 0  # received since the last piece of a body, or the last whole headers

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            idle[self] = None
            self._expect_head()
            if len(self.connections) > limits.connections:
                # Idle connections must not keep an approver or a health check out.
                del idle[oldest := next(iter(idle))]
                oldest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            self._end_idling()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._timer is None and (self.cycle is None or self.cycle.response_complete):
                self._expect_head()
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > _LONGEST_HEAD and not self.transport.is_closing():
                self.transport.write(_HEAD_TOO_LONG)
                self.transport.close()

        def on_headers_complete(self) -> None:
            self._end_idling()
            self._head_bytes = 0
            super().on_headers_complete()
            if len(self.pipeline) > _MOST_QUEUED:
                self.transport.abort()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_response_complete(self) -> None:
            if not (self.pipeline or self.transport.is_closing()):
                idle[self] = None
            super().on_response_complete()

        def _expect_head(self) -> None:
            self._timer = self.loop.call_later(limits.head_seconds, self.transport.abort)

        def _end_idling(self) -> None:
            idle.pop(self, None)
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return Connection
