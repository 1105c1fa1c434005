"""A local server's stdin and stdout."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from gateway.base.caller import Caller
from gateway.base.running import Blocked
from gateway.mcp import protocol
from gateway.mcp.protocol import Message
from gateway.mcp.upstream.transport import Abandoned, ConnectionLost, Deliver, never_sent

if TYPE_CHECKING:
    from gateway.mcp.upstream.process import Output, Process

_LEAD_SECONDS = 0.02
_SLICE = 0.05
_SEND_PATIENCE = 1.0
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

_Box = SimpleQueue[Message | None]


class StdioTransport:
    """A listener thread reads the server's output.

    Waking a second thread costs as much as a quick call, so for its first moments a caller takes
    the lead: it mutes the listener, and reads for everyone.
    """

    local = True

    def __init__(self, process: Process, output: Output, deliver: Deliver) -> None:
        self.isolation = process.isolation
        self.lost = False
        self._process, self._output, self._deliver = process, output, deliver
        self._stream = process.stream
        self._stream.setblocking(False)
        self._fault = ""
        self._boxes: dict[Any, _Box] = {}
        self._lines = protocol.Lines()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._readable = select.poll()
        self._readable.register(self._stream, select.POLLIN)
        self._listener = select.epoll() if hasattr(select, "epoll") else None
        if self._listener:
            self._listener.register(self._stream, select.EPOLLIN)
        threading.Thread(target=self._listen, name="gateway-mcp", daemon=True).start()

    def exchange(
        self, request: Message, deadline: float, caller: Caller, schema: Any = None
    ) -> Message:
        box = self._boxes[request["id"]] = _Box()
        try:
            if self._write(request, deadline, caller, lead=True):
                self._read_until_filled(box, min(deadline, time.monotonic() + _LEAD_SECONDS))
            if box.empty():
                with caller.on_cancel(lambda: box.put(None)), contextlib.suppress(Empty):
                    if reply := box.get(timeout=max(deadline - time.monotonic(), 0)):
                        return reply
            elif reply := box.get():
                return reply
        finally:
            del self._boxes[request["id"]]
        if self.lost:
            raise ConnectionLost(self._why_lost())
        raise Abandoned

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionLost, Abandoned):
            self._write(message, time.monotonic() + _SEND_PATIENCE, Caller(), lead=False)

    def shook_hands(self, version: str) -> None:
        self.send(protocol.notification("notifications/initialized"))

    def refusals(self, text: str) -> Sequence[Blocked]:
        return self._process.refusals(text)

    def close(self) -> bool:
        self._fault = self._fault or ("" if self.lost else "its server was shut down")
        ended = self._process.end()
        self._lose()
        return ended

    def _write(self, message: Message, deadline: float, caller: Caller, *, lead: bool) -> bool:
        """Whether this thread now has the lead."""
        data = protocol.encode(message) + b"\n"
        while not (self._writing.acquire(False) or self._writing.acquire(timeout=_SLICE)):
            if caller.cancelled or time.monotonic() > deadline:
                raise never_sent("its server is not reading")
        sent = 0
        try:
            leading = lead and self._take_lead()
            try:
                sent = self._send_some(data)
            finally:
                if leading and sent < len(data):
                    self._leave_lead()  # the server may not read on until it has been heard
            if sent == len(data):
                return leading
            self._write_rest(memoryview(data)[sent:], deadline)
            return False
        finally:
            self._writing.release()

    def _write_rest(self, rest: memoryview, deadline: float) -> None:
        writable = select.poll()
        writable.register(self._stream, select.POLLOUT)
        while rest:
            if time.monotonic() > deadline:
                # Half of a line would spoil the next one.
                self._lose("its server stopped reading")
            writable.poll(_SLICE * 1000)
            rest = rest[self._send_some(rest) :]

    def _send_some(self, data: bytes | memoryview) -> int:
        try:
            if not self.lost:
                return self._stream.send(data, _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            if not self._fault:  # while it is being closed, it may still have its say
                self._lose()
        raise never_sent(self._why_lost())

    def _take_lead(self) -> bool:
        if self._listener is None or not self._reading.acquire(blocking=False):
            return False
        self._listener.modify(self._stream, 0)
        return True

    def _leave_lead(self) -> None:
        assert self._listener is not None
        self._listener.modify(self._stream, select.EPOLLIN)
        self._reading.release()

    def _read_until_filled(self, box: _Box, until: float) -> None:
        try:
            while box.empty() and (left := until - time.monotonic()) > 0:
                if self._readable.poll(left * 1000):
                    self._read()
        finally:
            self._leave_lead()

    def _listen(self) -> None:
        try:
            while not self.lost:
                (self._listener or self._readable).poll()
                with self._reading:
                    self._read()
        finally:
            self._lose()
            self._process.end()

    def _read(self) -> None:
        try:
            data = self._stream.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lose()
        for line in self._lines.feed(data):
            if line is None:
                limit = protocol.MAX_MESSAGE_BYTES
                self._lose(f"its server sent a message over the limit of {limit:,} bytes")
                return
            self._route(line)

    def _route(self, line: bytes) -> None:
        try:
            message = protocol.decode_mended(line)
        except ValueError:
            if line.startswith(b"{") and b'"jsonrpc"' in line:  # a call may be waiting for it
                self._lose("its server sent a message that can't be read")
                return
            message = None
        if type(message) is not dict:
            self._output.line(line)  # many servers print a banner here by mistake
        elif "method" in message:
            self._deliver(message, None)
        elif type(id := message.get("id")) is int and (box := self._boxes.get(id)):
            box.put(message)

    def _lose(self, fault: str = "") -> None:
        if not self.lost:
            self._fault, self.lost = self._fault or fault, True
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        for box in list(self._boxes.values()):
            box.put(None)

    def _why_lost(self) -> str:
        self._process.end()
        return self._fault or f"its server crashed: {self._process.cause_of_death()}"
