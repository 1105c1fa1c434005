"""The host's connection to one worker.

It has three descriptors. The channel carries calls and replies, and the output pipe carries stdout
and stderr: both come from the worker, so neither is trusted. The control socket leads to the
supervisor, and no tool can reach it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from gateway.base.caller import Caller
from gateway.base.running import MAX_RESULT_BYTES, NO_PATHS, Blocked, SessionPaths
from gateway.base.text import shorten, visible
from gateway.base.threads import BoundedPool
from gateway.sandbox import processes, wire
from gateway.sandbox.denials import DenialExplainer

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
NOT_A_RESULT = "its process sent something that is not a result"
_WATCH_AFTER = 0.05  # the supervisor checks the limits of a call that lasts longer than this
_END_TIMEOUT = 5.0
_MAX_BLOCKED = 20
# Frames in which a worker reports something about its call, ahead of the reply.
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

# What `receive` returns in place of a frame's kind.
DIED, TIMED_OUT, CANCELLED = b"died", b"timed out", b"cancelled"

_orphan_killers = BoundedPool(2)


class WorkerClient:
    """Only one caller at a time may use a client, except for its `kill` method."""

    def __init__(
        self, descriptors: list[int], explainer: DenialExplainer, output_limit: int
    ) -> None:
        channel, control, self._output = descriptors
        self._channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, channel)
        self._control = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, control)
        self._channel.setblocking(False)
        self._control.setblocking(False)
        self.explainer = explainer
        self._output_limit = output_limit
        self._poll = select.poll()
        self._events: dict[int, int] = {}  # what `_poll` listens for, by descriptor
        for descriptor in descriptors:
            self._listen(descriptor, select.POLLIN)
        self._frames = wire.Frames(MAX_RESULT_BYTES)
        self._control_frames = wire.Frames(_MAX_SIDE_FRAME)
        self._reply: tuple[bytes, bytes] | None = None
        self._unsent = memoryview(b"")
        self._channel_open = True
        self._on_output: Callable[[bytes], object] | None = None
        self.closed = False
        self.pid = 0
        self.brokered = True
        self.forked = False
        self.ended = False
        self.orphaned = False  # its supervisor has died, so the host must end its processes
        self.survivors = False  # some of its processes could not be killed
        self.status: int | None = None
        self.fault = ""  # why the supervisor or the host ended the worker
        self.calls = 0
        self.session = ""  # that of its last call
        self.paths = NO_PATHS
        self.inodes: list[int | None] = []  # those of `paths`, when the worker was confined
        self.reset()

    def confine_to(self, paths: SessionPaths, inodes: list[int | None]) -> None:
        """Give a new worker its session's paths. It loads no tool until it has them."""
        self.paths, self.inodes = paths, inodes
        access = self.explainer.access.adding(paths)
        self.explainer = dataclasses.replace(self.explainer, access=access)
        body = json.dumps(paths).encode()
        self._command(wire.PATHS, body)
        self.send(wire.frame(wire.PATHS, body))

    def reset(self) -> None:
        """Clear what was collected during the last call."""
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
        """Return whether an idle worker has died, or has sent a reply that nobody asked for."""
        self.poll()
        return self._has_died() or self._reply is not None

    def _has_died(self) -> bool:
        return self.ended or self.orphaned or not self._channel_open

    def send(self, message: bytes) -> bool:
        """Start to send a message. Returns False if the worker can't have received any of it."""
        try:
            sent = self._channel.send(message, NO_SIGPIPE)
        except OSError:
            return False
        if sent < len(message):
            self._unsent = memoryview(message)[sent:]
            self._listen(self._channel.fileno(), select.POLLIN | select.POLLOUT)
        return True

    async def receive(self, deadline: float, caller: Caller) -> tuple[bytes, bytes]:
        """Wait for a reply, and return its kind and body, or DIED, TIMED_OUT or CANCELLED."""
        watch_from = time.monotonic() + _WATCH_AFTER
        watched = False
        while self._reply is None:
            now = time.monotonic()
            if caller.cancelled:
                return CANCELLED, b""
            if self._has_died():
                return DIED, b""
            if now >= deadline:
                self.poll()
                if self._reply is None:
                    return TIMED_OUT, b""
                break
            if now >= watch_from and not watched:
                watched = True
                self._command(wire.WATCH)
            until = deadline if watched else min(deadline, watch_from)
            self._transfer(await caller.wait_for_io(self._events, until - now))
        reply, self._reply = self._reply, None
        # The output and the supervisor's reports were written before the reply, so read them too.
        for _ in range(8):
            if not self.poll():
                break
        if watched:
            self._command(wire.UNWATCH)
        return reply

    def detach_channel(self, on_output: Callable[[bytes], object]) -> socket.socket:
        """Return the channel of a worker that becomes a program. Its output goes to `on_output`."""
        self._on_output = on_output
        self._drop_channel()
        return socket.socket(fileno=self._channel.detach())

    def follow_program(self) -> None:
        """Block, and read a program's output and the supervisor's reports, until it has ended."""
        while not (self.ended or self.orphaned):
            self.poll(_END_TIMEOUT)
        if not self.ended:
            self._kill_from_host()
        self.poll()

    def kill(self) -> None:
        """Ask the supervisor to end the worker. Does not wait, and any thread may call it."""
        self._command(wire.END)

    async def end(self, caller: Caller) -> None:
        """Kill the worker, and wait until its processes and its scratch folder are gone.

        Cancellation does not cut this wait short.
        """
        self.kill()
        self._drop_channel()
        give_up = time.monotonic() + _END_TIMEOUT
        while not (self.ended or self.orphaned) and (left := give_up - time.monotonic()) > 0:
            self._transfer(await caller.wait_for_io(self._events, left))
        if not self.ended:
            await caller.offload(self._kill_from_host, _orphan_killers)
        self.poll()

    def close(self) -> None:
        """Close the descriptors. The supervisor ends the worker once no process has them open."""
        if not self.closed:
            self.closed = True
            self._channel.close()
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

    def _command(self, kind: bytes, body: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self._control.send(wire.frame(kind, body), NO_SIGPIPE)

    def _listen(self, descriptor: int, events: int) -> None:
        self._events[descriptor] = events
        self._poll.register(descriptor, events)

    def _stop_listening(self, descriptor: int) -> None:
        del self._events[descriptor]
        self._poll.unregister(descriptor)

    def poll(self, seconds: float = 0) -> bool:
        """Read or write once on each descriptor that is ready. Returns whether any was."""
        if ready := self._poll.poll(seconds * 1000):
            self._transfer(ready)
        return bool(ready)

    def _transfer(self, ready: list[tuple[int, int]]) -> None:
        for descriptor, events in ready:
            if descriptor == self._output:
                self._read_output()
            elif descriptor == self._control.fileno():
                self._read_control()
            elif events == select.POLLOUT:
                self._write_channel()
            else:
                self._read_channel()

    def _read_output(self) -> None:
        data = os.read(self._output, 65536)
        if not data:
            self._stop_listening(self._output)
        if self._on_output:
            self._on_output(data)
            return
        room = self._output_limit - len(self._kept)
        self._kept += data[:room]
        self._dropped += max(0, len(data) - room)

    def _write_channel(self) -> None:
        try:
            sent = self._channel.send(self._unsent, NO_SIGPIPE)
        except BlockingIOError:
            return
        except OSError:
            sent = len(self._unsent)
        self._unsent = self._unsent[sent:]
        if not self._unsent:
            self._listen(self._channel.fileno(), select.POLLIN)

    def _drop_channel(self) -> None:
        if self._channel_open:
            self._channel_open = False
            self._stop_listening(self._channel.fileno())

    def _read_channel(self) -> None:
        data = _receive(self._channel)
        if data == b"":
            self._drop_channel()
        try:
            for kind, body in self._frames.feed(data or b""):
                self._accept(kind, body)
        except (ValueError, TypeError, RecursionError):
            self.fault = NOT_A_RESULT
            self._drop_channel()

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
            self.add_blocked(self.explainer.denial(*strings(json.loads(body))))

    def _read_control(self) -> None:
        data = _receive(self._control)
        if data == b"":
            self._stop_listening(self._control.fileno())
            self.orphaned = not self.ended
        for kind, body in self._control_frames.feed(data or b""):
            self._accept_control(kind, json.loads(body) if body else None)

    def _accept_control(self, kind: bytes, value: Any) -> None:
        if kind == wire.PID:
            self.pid = value
        elif kind == wire.UNBROKERED:
            self.brokered = False
        elif kind == wire.FORKED:
            self.forked = True
        elif kind == wire.DENIED_PATH:
            self.add_blocked(self.explainer.denial(*value))
        elif kind == wire.ENDED:
            self.status, self.survivors = value
            self.ended = True
        else:
            tried, grant = value
            self.add_blocked(Blocked(visible(shorten(tried, 400)), grant))
            if kind == wire.OVER_LIMIT:
                self.fault = f"it was ended for trying to {tried}"

    def _kill_from_host(self) -> None:
        if self.pid:
            self.survivors = not processes.kill_all(lambda: processes.in_session(self.pid))
        self.ended = True


def _receive(connection: socket.socket) -> bytes | None:
    """Return the bytes that have arrived: None if there are none yet, and empty at the end."""
    try:
        return connection.recv(65536)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def strings(value: Any) -> list[str]:
    """Check that a value from a worker is a list of strings."""
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise wire.BadFrame("not a list of strings")
    return value
