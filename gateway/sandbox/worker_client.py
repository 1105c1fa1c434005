"""The host's end of one worker. All that arrives on its line or as its output is untrusted."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from gateway.base.caller import Caller
from gateway.base.running import MAX_RESULT_BYTES, Blocked
from gateway.base.text import shorten, visible
from gateway.sandbox import processes, wire
from gateway.sandbox.denials import DenialExplainer

_SLICE = (
    0.05  # how often a wait looks at its caller, and when the supervisor starts to watch a call
)
_END_TIMEOUT = 5.0
_MAX_BLOCKED = 20
_SIDE_FRAMES = (
    wire.STARTED,
    wire.SCRATCH_USED,
    wire.UNFINISHED,
    wire.CHANGED,
    wire.DENIED_PATH,
    wire.MISSED_VARIABLE,
)
_MAX_SIDE_FRAMES = 200
_MAX_SIDE_FRAME = 64 * 1024

# What `wait` returns in place of a frame.
DIED, TIMED_OUT, CANCELLED = b"gone", b"late", b"gave up"


class WorkerClient:
    def __init__(
        self, descriptors: list[int], explainer: DenialExplainer, output_limit: int
    ) -> None:
        line, control, self._output = descriptors
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, line)
        self._control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, control)
        self._line.setblocking(False)
        self._control.setblocking(False)
        self._explainer = explainer
        self._output_limit = output_limit
        self._poll = select.poll()
        for descriptor in descriptors:
            self._poll.register(descriptor, select.POLLIN)
        self._frames = wire.Frames(MAX_RESULT_BYTES)
        self._notices = wire.Frames(_MAX_SIDE_FRAME)
        self._reply: tuple[bytes, bytes] | None = None
        self._unsent = memoryview(b"")
        self._line_open = True
        self._watched = False
        self._on_output: Callable[[bytes], object] | None = None
        self.closed = False
        self.pid = 0
        self.brokered = True
        self.forked = False
        self.ended = False
        self.survivors = False
        self.status: int | None = None
        self.fault = ""  # why the supervisor or the host gave up on it
        self.calls = 0
        self.reset()

    def reset(self) -> None:
        """Forget what belongs to one call."""
        self.blocked: list[Blocked] = []
        self.changed: list[str] = []
        self.missed_variables: list[str] = []
        self.started = False
        self.scratch_used = False
        self.unfinished = False
        self._kept = bytearray()
        self._dropped = 0
        self._side_frames = 0

    def output(self) -> str:
        text = self._kept.decode(errors="replace")
        return f"{text}\n[{self._dropped:,} more bytes were not kept]" if self._dropped else text

    def is_gone(self) -> bool:
        self._pump(0)
        return self.ended or not self._line_open or self._reply is not None

    def send(self, message: bytes) -> bool:
        """False if the worker can't have received any of it."""
        try:
            sent = self._line.send(message, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            return False
        if sent < len(message):
            self._unsent = memoryview(message)[sent:]
            self._poll.modify(self._line, select.POLLIN | select.POLLOUT)
        return True

    def wait(self, deadline: float, caller: Caller) -> tuple[bytes, bytes]:
        """The next frame that needs an answer, or GONE, LATE or GAVE_UP."""
        watch_from = time.monotonic() + _SLICE
        while self._reply is None:
            now = time.monotonic()
            if caller.cancelled:
                return CANCELLED, b""
            if self.ended or not self._line_open:
                return DIED, b""
            if now >= deadline:
                self._pump(0)
                if self._reply is None:
                    return TIMED_OUT, b""
                break
            if now >= watch_from and not self._watched:
                self._watched = True
                self._command(wire.WATCH)
            self._pump(min(_SLICE, deadline - now))
        reply, self._reply = self._reply, None
        # The supervisor's reports and the output were written before the reply was.
        for _ in range(8):
            if not self._pump(0):
                break
        if self._watched:
            self._watched = False
            self._command(wire.UNWATCH)
        return reply

    def give_up_line(self, on_output: Callable[[bytes], object]) -> socket.socket:
        """For a worker that becomes a program. Its output is passed on from now, and not kept."""
        self._on_output = on_output
        self._drop_line()
        return socket.socket(fileno=self._line.detach())

    def attend(self) -> None:
        """Take a program's output, and the supervisor's reports, until it has ended."""
        while not self.ended:
            self._pump(_END_TIMEOUT)
        self._pump(0)

    def kill(self) -> None:
        """Does not block, and may be called from any thread."""
        self._command(wire.END)

    def end(self) -> None:
        """Kill it, and wait until all its processes and its scratch folder are gone."""
        self.kill()
        self._drop_line()
        give_up = time.monotonic() + _END_TIMEOUT
        while not self.ended and time.monotonic() < give_up:
            self._pump(_SLICE)
        if not self.ended:
            self._sweep_without_supervisor()
        self._pump(0)

    def close(self) -> None:
        """Unless a fork of the host is closing its copy, the supervisor then ends the worker."""
        if not self.closed:
            self.closed = True
            self._line.close()
            self._control.close()
            os.close(self._output)

    def cause_of_death(self) -> str:
        if self.fault:
            return self.fault
        if self.status is None:
            return "its sandbox was shut down"
        if not os.WIFSIGNALED(self.status):
            return f"its process exited with status {os.WEXITSTATUS(self.status)}"
        number = os.WTERMSIG(self.status)
        with contextlib.suppress(ValueError):
            return f"its process was killed by {signal.Signals(number).name}"
        return f"its process was killed by signal {number}"

    def add_blocked(self, blocked: Blocked | None) -> None:
        if blocked and blocked not in self.blocked and len(self.blocked) < _MAX_BLOCKED:
            self.blocked.append(blocked)

    def _command(self, command: bytes) -> None:
        with contextlib.suppress(OSError):
            self._control.send(command, getattr(socket, "MSG_NOSIGNAL", 0))

    def _pump(self, seconds: float) -> bool:
        ready = self._poll.poll(seconds * 1000)
        for descriptor, events in ready:
            if descriptor == self._output:
                self._read_output()
            elif descriptor == self._control.fileno():
                self._read_control()
            elif events == select.POLLOUT:
                self._write_line()
            else:
                self._read_line()
        return bool(ready)

    def _read_output(self) -> None:
        data = os.read(self._output, 65536)
        if not data:
            self._poll.unregister(self._output)
        if self._on_output:
            self._on_output(data)
            return
        room = self._output_limit - len(self._kept)
        self._kept += data[:room]
        self._dropped += max(0, len(data) - room)

    def _write_line(self) -> None:
        try:
            sent = self._line.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return
        except OSError:
            sent = len(self._unsent)
        self._unsent = self._unsent[sent:]
        if not self._unsent:
            self._poll.modify(self._line, select.POLLIN)

    def _drop_line(self) -> None:
        if self._line_open:
            self._line_open = False
            self._poll.unregister(self._line)

    def _read_line(self) -> None:
        data = _receive(self._line)
        if data == b"":
            self._drop_line()
        try:
            for kind, body in self._frames.feed(data or b""):
                self._accept(kind, body)
        except (ValueError, TypeError, RecursionError):
            self.fault = "its process sent something that is not a result"
            self._drop_line()

    def _accept(self, kind: bytes, body: bytes) -> None:
        if kind not in _SIDE_FRAMES:
            if self._reply is not None:
                raise wire.BadFrame("two replies")
            self._reply = kind, body
            return
        self._side_frames += 1
        if len(body) > _MAX_SIDE_FRAME or self._side_frames > _MAX_SIDE_FRAMES:
            raise wire.BadFrame("too many reports")
        if kind == wire.STARTED:
            self.started = True
        elif kind == wire.SCRATCH_USED:
            self.scratch_used = True
        elif kind == wire.UNFINISHED:
            self.unfinished = True
        elif kind == wire.CHANGED:
            self.changed = strings(json.loads(body))
        elif kind == wire.MISSED_VARIABLE:
            self.missed_variables.append(body.decode())
        else:
            self.add_blocked(self._explainer.denial(*strings(json.loads(body))))

    def _read_control(self) -> None:
        data = _receive(self._control)
        if data == b"":
            self._poll.unregister(self._control)
            if not self.ended:
                self._sweep_without_supervisor()
        for kind, body in self._notices.feed(data or b""):
            self._note(kind, json.loads(body) if body else None)

    def _note(self, kind: bytes, value: Any) -> None:
        if kind == wire.PID:
            self.pid = value
        elif kind == wire.UNBROKERED:
            self.brokered = False
        elif kind == wire.FORKED:
            self.forked = True
        elif kind == wire.DENIED_PATH:
            self.add_blocked(self._explainer.denial(*value))
        elif kind == wire.ENDED:
            self.status, self.survivors = value
            self.ended = True
        else:
            tried, grant = value
            self.add_blocked(Blocked(visible(shorten(tried, 400)), grant))
            if kind == wire.OVER_LIMIT:
                self.fault = f"it was ended for trying to {tried}"

    def _sweep_without_supervisor(self) -> None:
        self.ended = True
        if self.pid:
            self.survivors = not processes.kill_all(lambda: processes.in_session(self.pid))


def _receive(connection: socket.socket) -> bytes | None:
    try:
        return connection.recv(65536)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def strings(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise wire.BadFrame("not a list of strings")
    return value
