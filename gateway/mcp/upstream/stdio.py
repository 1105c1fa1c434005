"""The transport to a local server: one JSON message a line, on its stdin and stdout."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.running import Blocked
from gateway.mcp import protocol
from gateway.mcp.protocol import Message
from gateway.mcp.upstream.transport import ConnectionLost, Deliver, PendingResponse, interrupted
from gateway.mcp.waiting import Mutex

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from gateway.mcp.upstream.process import Process, ServerLog

_SEND_TIMEOUT = 1.0
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class StdioTransport:
    """Callers write to the server, and one thread reads from it.

    With `read_on_loop`, the event loop of the first async caller takes over from that thread,
    because waking another thread costs as much as a quick call. That loop must keep running for
    as long as the server is used, which only the proxy can promise.
    """

    local = True

    def __init__(
        self, process: Process, log: ServerLog, deliver: Deliver, *, read_on_loop: bool
    ) -> None:
        self.isolation = process.isolation
        self.lost = False
        self._process, self._log, self._deliver = process, log, deliver
        self._stream = process.stream
        self._stream.setblocking(False)
        self._fault = ""
        self._closing = False
        self._pending: dict[Any, PendingResponse] = {}
        self._lines = protocol.Lines()
        self._reading, self._writing = threading.Lock(), Mutex()
        self._wants_loop = read_on_loop
        self._loop: AbstractEventLoop | None = None
        try:
            threading.Thread(target=self._read_on_thread, name="gateway-mcp", daemon=True).start()
        except RuntimeError:
            process.end()
            raise

    async def request(
        self, request: Message, deadline: float, caller: Caller, schema: Any
    ) -> PendingResponse:
        if self._wants_loop and caller.is_async and (loop := caller.loop):
            self._wants_loop = False
            with self._reading:
                if not self.lost:
                    loop.add_reader(self._stream, self._read_on_loop, loop)
                    self._loop = loop
        pending = self._pending[request["id"]] = PendingResponse()
        pending.discard = partial(self._pending.pop, request["id"], None)
        try:
            await self._write(request, deadline, caller, cancellable=True)
        except BaseException:
            pending.discard()
            raise
        return pending

    async def send(self, message: Message, caller: Caller) -> None:
        with contextlib.suppress(ConnectionLost):
            await self._write(message, time.monotonic() + _SEND_TIMEOUT, caller, cancellable=False)

    def initialized(self, version: str) -> None:
        pass

    def refusals(self, text: str) -> Sequence[Blocked]:
        return self._process.refusals(text)

    def close(self) -> bool:
        self._closing = self._closing or not self.lost
        ended = self._process.end()
        self._fail_pending()
        return ended

    async def _write(
        self, message: Message, deadline: float, caller: Caller, *, cancellable: bool
    ) -> None:
        rest = memoryview(protocol.encode(message) + b"\n")
        if not await self._writing.acquire(caller, deadline, cancellable=cancellable):
            raise interrupted("its server is not reading", sent=False)
        try:
            while not self.lost:
                try:
                    if not (rest := rest[self._stream.send(rest, _NO_SIGNAL) :]):
                        return
                except BlockingIOError:
                    # Half of a line would spoil the next line, so cancellation does not stop this.
                    if (left := deadline - time.monotonic()) <= 0:
                        self._disconnect("its server stopped reading")
                    await caller.wait_for_io({self._stream.fileno(): select.POLLOUT}, left)
        except OSError:
            if not self._closing:  # a server that is being closed may still send responses
                self._disconnect()
        finally:
            self._writing.release()
        raise interrupted(await caller.offload(self._end_and_explain), sent=False)

    def _read_on_thread(self) -> None:
        readable = select.poll()
        readable.register(self._stream, select.POLLIN)
        try:
            while not self.lost and readable.poll() and self._loop is None:
                self._read()
        finally:
            with self._reading:
                is_still_reader = self._loop is None
            if is_still_reader:
                self._finish_reading()

    def _read_on_loop(self, loop: AbstractEventLoop) -> None:
        self._read()
        if self.lost:
            loop.remove_reader(self._stream)
            threads.start_or_run(self._finish_reading, lambda *_: None)

    def _finish_reading(self) -> None:
        self._fail_pending()
        # A writer may be waiting on the descriptor, whose number could be reused once it is closed.
        if run_blocking(self._writing.acquire(Caller(), time.monotonic() + _SEND_TIMEOUT)):
            self._stream.close()
            self._writing.release()

    def _read(self) -> None:
        with self._reading:
            try:
                data = self._stream.recv(65536)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._disconnect()
            for line in self._lines.feed(data):
                if line is None:
                    limit = protocol.MAX_MESSAGE_BYTES
                    self._disconnect(f"its server sent a message over the limit of {limit:,} bytes")
                if line is None or self.lost:
                    return
                self._route(line)

    def _route(self, line: bytes) -> None:
        try:
            message = protocol.decode_lossy(line)
        except ValueError:
            if line.startswith(b"{") and b'"jsonrpc"' in line:  # a call may be waiting for this
                self._disconnect("its server sent a message that can't be read")
                return
            message = None
        if type(message) is not dict:
            self._log.line(line)  # many servers print a banner to stdout by mistake
        elif "method" in message:
            self._deliver(message, None)
        elif type(id := message.get("id")) is int and (pending := self._pending.get(id)):
            pending.resolve(message)

    def _disconnect(self, fault: str = "") -> None:
        """Mark the connection as lost. The reader then wakes, and ends the process."""
        if not self.lost:
            self._fault, self.lost = fault, True
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def _fail_pending(self) -> None:
        """End the process first, so that no call returns while its work may go on."""
        self._disconnect()
        why = self._end_and_explain()
        for pending in list(self._pending.values()):
            # A server that the gateway ended has not crashed, so a read may be sent again.
            pending.resolve(interrupted(why, sent=True) if self._closing else ConnectionLost(why))

    def _end_and_explain(self) -> str:
        self._process.end()
        if self._closing:
            return "its server was shut down"
        return self._fault or f"its server crashed: {self._process.cause_of_death()}"
