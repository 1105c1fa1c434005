"""Framed messages between the host, the supervisor and workers."""

from __future__ import annotations

import struct
from collections.abc import Iterator

_HEADER = struct.Struct("!cQ")

# Host to worker.
CALL = b"c"
PATHS = b"p"  # the session's paths; a new worker waits for them, and its supervisor gets them too
IS_UNCHANGED = b"q"  # asks whether the worker's variables are unchanged; also the answer's kind

# Worker to host.
READY = b"R"
FAILED = b"F"  # the tools did not load
STARTED = b"S"
DENIED_PATH = b"B"
MISSED_VARIABLE = b"G"  # the tool looked for an environment variable that it does not have
CHANGED = b"M"
UNFINISHED = b"W"  # a thread or task of the call is still at work
SCRATCH_USED = b"T"  # the worker's scratch folder is not empty
RETURNED = b"V"
RAISED = b"E"
UNRETURNABLE = b"U"
BAD_ARGUMENTS = b"N"

# Host to supervisor. NEW_WORKER is a single byte, and the others are frames about one worker.
NEW_WORKER = b"+"
WATCH = b"w"
UNWATCH = b"u"
END = b"e"

# Supervisor to host.
PID = b"P"
UNBROKERED = b"I"
FORKED = b"K"
BLOCKED = b"D"
OVER_LIMIT = b"L"
ENDED = b"X"

# Between supervisor and fork server: a kind and two numbers.
RECORD = struct.Struct("!cqq")
CONFINED, SPAWN, SPAWNED, REAP, REAPED = b"c", b"s", b"b", b"r", b"x"


class BadFrame(ValueError):
    """The other side sent something that the protocol does not have."""


def frame(kind: bytes, body: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(body)) + body


class Frames:
    """Turns a stream of bytes back into frames, each of at most `limit` bytes."""

    __slots__ = ("_buffer", "_limit")

    def __init__(self, limit: int) -> None:
        self._buffer = bytearray()
        self._limit = limit

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(buffer)
            if size > self._limit:
                raise BadFrame("a message over the size limit")
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            yield kind, body
