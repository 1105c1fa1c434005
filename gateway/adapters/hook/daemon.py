"""The background process behind the hook. It starts in the socket folder, listening on stdin."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from gateway.adapters.hook import client
from gateway.adapters.hook.service import Response, Service, file_stamp
from gateway.base import diagnostics, threads

IDLE_SECONDS = 300.0
MAX_EVENT_BYTES = 128 * 1024 * 1024
_TICK_SECONDS = 0.2
_HOOK_SECONDS = 30


class Daemon:
    def __init__(self, listener: socket.socket, address: str, policy: str, service: Service):
        self._listener, self._address, self._service = listener, address, service
        self._policy_folder = os.path.dirname(policy)
        self._own_socket = file_stamp(address)
        self._code = {file: file_stamp(file) for file in _loaded_code()}
        self._serving: set[socket.socket] = set()
        self._last_event = time.monotonic()
        self._stoppers: list[socket.socket] = []  # they stay open until the process exits
        self.stop = threading.Event()

    def serve(self) -> None:
        self._listener.settimeout(_TICK_SECONDS)
        while not self.stop.is_set():
            self._service.settle_orphans()
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                if self._should_exit():
                    break
                continue
            # Calls in progress are finished by the code that admitted them.
            if self._is_idle() and self._was_upgraded():
                self._stop_listening()
                connection.close()
                break
            self._take(connection)
        self._stop_listening()
        self._service.close()
        until = time.monotonic() + 2
        while self._serving and time.monotonic() < until:
            time.sleep(0.01)

    def _take(self, connection: socket.socket) -> None:
        def served(_: object, error: BaseException | None) -> None:
            if error is not None:
                diagnostics.error(
                    "hook_event_lost", "A hook's event was lost: {error}", error=repr(error)
                )
            self._last_event = time.monotonic()
            self._serving.discard(connection)
            if connection not in self._stoppers:
                connection.close()

        self._serving.add(connection)
        threads.start_or_run(lambda: self._answer(connection), served)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_HOOK_SECONDS)
        with connection.makefile("rb") as stream:
            line = stream.readline(32)
            if line == client.STOP:
                self._stoppers.append(connection)
                self.stop.set()
                return
            size = int(line)
            request = stream.read(size) if size <= MAX_EVENT_BYTES else None
            # The hook listens only once it has sent everything.
            while request is None and size and (piece := stream.read(min(size, 2**20))):
                size -= len(piece)
        if request is None:
            limit = f"the limit of {MAX_EVENT_BYTES:,} bytes"
            message = f"gateway: the event is over {limit}. Send less at a time.\n"
            response = Response(client.BLOCK, "", message)
        else:
            inbox, *values, event = request.split(b"\0", len(client.VARIABLES) + 1)
            variables = dict(zip(client.VARIABLES, map(os.fsdecode, values), strict=True))
            response = self._service.answer(
                event, variables, bool(inbox), lambda: _send(connection, client.HEARTBEAT)
            )
        reply = "".join(f"{part}\0" for part in response)
        _send(connection, reply.encode(errors="backslashreplace"))

    def _is_idle(self) -> bool:
        return not (self._serving or self._service.bridge.calls())

    def _should_exit(self) -> bool:
        if file_stamp(self._address) != self._own_socket:
            return True  # its socket is gone, so no hook can reach the daemon
        if self._serving:
            return False
        rested = time.monotonic() - self._last_event > IDLE_SECONDS
        return (rested and self._is_idle()) or not os.path.isdir(self._policy_folder)

    def _was_upgraded(self) -> bool:
        return any(file_stamp(file) != stamp for file, stamp in self._code.items())

    def _stop_listening(self) -> None:
        folder = os.open(".", os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if file_stamp(self._address) == self._own_socket:
                with contextlib.suppress(OSError):
                    os.unlink(self._address)
                    log = Path(self._address).with_suffix(".log")
                    if not log.stat().st_size:
                        log.unlink()
            self._listener.close()
        finally:
            os.close(folder)


def _send(connection: socket.socket, data: bytes) -> bool:
    try:
        connection.sendall(data)
    except OSError:
        return False
    return True


def _loaded_code() -> list[str]:
    ours = [module for name, module in sys.modules.items() if name.split(".")[0] == "gateway"]
    return [module.__file__ for module in ours if module.__file__]


def main(address: str, policy: str, *owner: str) -> None:
    listener = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    daemon = Daemon(listener, address, policy, Service(policy, "", *owner))
    signal.signal(signal.SIGTERM, lambda *_: daemon.stop.set())
    daemon.serve()
