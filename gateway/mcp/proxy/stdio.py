"""Serves one client on stdin and stdout."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gateway.mcp import protocol
from gateway.mcp.protocol import Message, member
from gateway.mcp.proxy.peer import MAX_BACKLOG_BYTES, Peer
from gateway.mcp.upstream import Proxying

if TYPE_CHECKING:
    from gateway.mcp.proxy.dispatch import Proxy

_FIRST_MESSAGE_TIMEOUT = 0.2


class Stdio:
    """Make this before any tool is imported. From then on, no other code can use the streams."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(2, 1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._lines = protocol.Lines()
        self._early: list[bytes | None] = []
        self._unsent, self._writing = bytearray(), threading.Lock()
        self._ended, self._flushed = asyncio.Event(), asyncio.Event()
        self._paused = False
        self._peer = Peer(self._send)

    def proxying(self, command: Sequence[str]) -> Proxying:
        """Peek at the client's first message, so that servers are offered its protocol version."""
        while not self._early and select.select([self._input], [], [], _FIRST_MESSAGE_TIMEOUT)[0]:
            if not (data := os.read(self._input, 65536)):
                break
            self._early = self._lines.feed(data)
        params: Message = {}
        with contextlib.suppress(ValueError, IndexError):
            params = member(protocol.decode_lossy(self._early[0] or b""), "params")
        if protocol.VERSION_KEY in member(params, "_meta"):
            return Proxying(command, protocol.STATELESS_VERSION)
        if (version := params.get("protocolVersion")) in protocol.HANDSHAKE_VERSIONS:
            return Proxying(command, version, member(params, "capabilities"))
        return Proxying(command)

    async def serve(self, proxy: Proxy) -> None:
        """Serve until the input has ended and every request is answered, or until cancelled."""
        self._proxy, self._loop = proxy, asyncio.get_running_loop()
        # A client that does not read must not stop the loop, which also enforces the deadlines.
        # A terminal shares this setting with stderr, so it is left alone.
        os.set_blocking(self._output, os.isatty(self._output))
        try:
            self._accept(self._early)
            self._watch_input()
            await self._ended.wait()
            self._peer.gone.set()
            await proxy.idle()
            while self._unsent:
                self._flushed.clear()
                await self._flushed.wait()
        finally:
            self._end_input()
            self._peer.cancel_all()
            await proxy.wind_down()
            os.set_blocking(self._output, True)

    def _watch_input(self) -> None:
        if not (self._paused or self._ended.is_set()):
            try:
                self._loop.add_reader(self._input, self._read)
            except PermissionError:  # the input is a file, which is always ready
                self._loop.call_soon(self._read)
                self._loop.call_soon(self._watch_input)

    def _end_input(self) -> None:
        self._loop.remove_reader(self._input)
        self._ended.set()

    def _read(self) -> None:
        try:
            data = os.read(self._input, 65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._accept(self._lines.feed(data or b"\n"))
        if not data:
            self._end_input()
        elif len(self._unsent) > protocol.MAX_MESSAGE_BYTES:  # or responses could pile up for ever
            self._paused = True
            self._loop.remove_reader(self._input)

    def _accept(self, lines: list[bytes | None]) -> None:
        for line in lines:
            if line is None:
                limit = protocol.MAX_MESSAGE_BYTES
                self._send(protocol.unreadable(f"it is over {limit:,} bytes. Send less at a time"))
            elif line and not line.isspace():
                try:
                    message = protocol.decode(line)
                except ValueError as error:
                    self._send(protocol.unreadable(error))
                else:
                    self._proxy.receive(self._peer, self._send, message)

    def _send(self, message: Message | None) -> None:
        if message is None:
            return
        data = protocol.encode(message) + b"\n"
        with self._writing:
            if not self._unsent:
                if (sent := self._write(data)) < len(data):
                    self._unsent += data[sent:]
                    self._loop.call_soon_threadsafe(
                        self._loop.add_writer, self._output, self._flush
                    )
            elif "id" in message or len(self._unsent) <= MAX_BACKLOG_BYTES:
                self._unsent += data

    def _flush(self) -> None:
        with self._writing:
            del self._unsent[: self._write(self._unsent)]
            if self._unsent:
                return
            self._loop.remove_writer(self._output)
        self._flushed.set()
        if self._paused:
            self._paused = False
            self._watch_input()

    def _write(self, data: bytes | bytearray) -> int:
        """Write without waiting. Return how many bytes need not be written again."""
        try:
            return os.write(self._output, data)
        except BlockingIOError:
            return 0
        except OSError:  # the client has gone
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._end_input)
            return len(data)
