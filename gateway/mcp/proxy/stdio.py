"""Serving one client on stdin and stdout."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gateway.mcp import protocol
from gateway.mcp.protocol import Message, member
from gateway.mcp.proxy.dispatch import unreadable
from gateway.mcp.proxy.peer import POLL, Peer
from gateway.mcp.upstream import Proxying

if TYPE_CHECKING:
    from gateway.mcp.proxy.context import Work
    from gateway.mcp.proxy.dispatch import Proxy

_FIRST_WORD_PATIENCE = 0.2
_SPARE_THREADS = 8  # with too few, quick calls on a busy core keep starting and ending threads


class _Turn:
    """Lets one thread at a time read the input. That thread then serves what it has read.

    With epoll, passing the turn on wakes nobody until there is more to read.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        try:
            self._epoll: select.epoll | None = select.epoll()
            self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)
        except (AttributeError, PermissionError):  # not Linux, or the input is a file
            self._epoll = None

    def take(self) -> None:
        if self._epoll:
            self._epoll.poll(maxevents=1)
        else:
            self._lock.acquire()

    def pass_on(self) -> None:
        if self._epoll:
            self._epoll.modify(self._descriptor, select.EPOLLIN | select.EPOLLONESHOT)
        else:
            self._lock.release()


class Stdio:
    """Make it before any tool is imported: from then on, nothing else can use the two streams."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(2, 1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        for descriptor in (self._input, self._output):
            os.set_blocking(descriptor, True)
        self._lines = protocol.Lines()
        self._early: list[bytes | None] = []
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._peer = Peer(self._send)
        self._waiting: list[None] = []  # one for each thread that wants the turn

    def proxying(self, command: Sequence[str]) -> Proxying:
        """Peek at the client's first message, so that servers are offered its protocol version."""
        while not self._early and select.select([self._input], [], [], _FIRST_WORD_PATIENCE)[0]:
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

    def serve(self, proxy: Proxy) -> None:
        """Until the input has ended, and the calls that were running have too."""
        self._proxy, self._turn = proxy, _Turn(self._input)
        try:
            for work in self._accept(self._early):
                self._proxy.start(work)
            self._add_reader()
            self._ended.wait()
            self._peer.gone = True
            while self._proxy.busy:
                time.sleep(POLL / 5)
        finally:
            self._peer.cancel_all()
            proxy.wind_down()

    def _add_reader(self) -> None:
        self._waiting.append(None)
        threading.Thread(target=self._read_and_serve, name="gateway-mcp", daemon=True).start()

    def _read_and_serve(self) -> None:
        while True:
            self._turn.take()
            try:
                data = os.read(self._input, 65536)
            except OSError:
                data = b""
            works = self._accept(self._lines.feed(data or b"\n"))
            own = works.pop() if works and data else None
            for work in works:
                self._proxy.start(work)
            if not data:
                self._ended.set()
                return
            if own is None:
                self._turn.pass_on()
                continue
            self._proxy.busy.append(None)
            self._waiting.pop()
            if not self._waiting:
                self._add_reader()
            self._turn.pass_on()
            try:
                own()
            finally:
                self._proxy.busy.pop()
            if len(self._waiting) >= _SPARE_THREADS:
                return
            self._waiting.append(None)

    def _accept(self, lines: list[bytes | None]) -> list[Work]:
        works = []
        for line in lines:
            if line is None:
                limit = protocol.MAX_MESSAGE_BYTES
                self._send(unreadable(f"it is over {limit:,} bytes. Send less at a time"))
            elif line and not line.isspace():
                try:
                    message = protocol.decode(line)
                except ValueError as error:
                    self._send(unreadable(error))
                    continue
                if work := self._proxy.receive(self._peer, self._send, message):
                    works.append(work)
        return works

    def _send(self, message: Message | None) -> None:
        if message is None:
            return
        data = protocol.encode(message) + b"\n"
        with self._writing:
            try:
                sent = os.write(self._output, data)
                while sent < len(data):
                    sent += os.write(self._output, memoryview(data)[sent:])
            except OSError:
                self._ended.set()  # the client has gone
