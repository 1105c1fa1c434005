"""A seccomp notification: a system call that the kernel holds until the supervisor answers."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTICE = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_REPLACE_DESCRIPTOR = 1
_PATH_MAX = 4096


def fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def as_int(register: int) -> int:
    """Convert a register to the signed 32-bit `int` that the kernel would read from it."""
    return (register + 2**31) % 2**32 - 2**31


class Notification:
    def __init__(self, listener: int) -> None:
        """Receive the next notification. Raises OSError if the calling process has died."""
        buffer = bytearray(_NOTICE.size)
        fcntl.ioctl(listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, pid, _, number, _, _, *arguments = _NOTICE.unpack(buffer)
        self.pid: int = pid
        self.number: int = number
        self.arguments: list[int] = arguments

    def proceed(self) -> None:
        """Let the system call run.

        Use this only if the decision was based on registers. The tool can change its memory after
        the supervisor has read it.
        """
        self._answer(0, 0, _CONTINUE)

    def succeed(self, value: int = 0) -> None:
        self._answer(value, 0, 0)

    def refuse(self, code: int) -> None:
        self._answer(0, -code, 0)

    def _answer(self, value: int, error: int, flags: int) -> None:
        with contextlib.suppress(OSError):  # the calling process has died
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, value, error, flags))

    def confirm(self) -> None:
        """Raise OSError unless `pid` is still the process that waits for this answer."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def replace_descriptor(self, target: int, source: int, close_on_exec: bool) -> None:
        flags = os.O_CLOEXEC if close_on_exec else 0
        request = struct.pack("QIIII", self._id, _REPLACE_DESCRIPTOR, source, target, flags)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))

    @contextlib.contextmanager
    def _memory(self, mode: int, address: int) -> Iterator[int]:
        if address >= 2**63:
            raise fail(errno.EFAULT)
        memory = os.open(f"/proc/{self.pid}/mem", mode)
        try:
            self.confirm()
            yield memory
        finally:
            os.close(memory)

    def read(self, address: int, size: int) -> bytes:
        with self._memory(os.O_RDONLY, address) as memory:
            data = os.pread(memory, size, address)
        if len(data) < size:
            raise fail(errno.EFAULT)
        return data

    def read_path(self, address: int) -> str:
        with self._memory(os.O_RDONLY, address) as memory:
            path, end, _ = os.pread(memory, _PATH_MAX, address).partition(b"\0")
        if not end:
            raise fail(errno.ENAMETOOLONG)
        return os.fsdecode(path)

    def write(self, address: int, data: bytes) -> None:
        with self._memory(os.O_WRONLY, address) as memory:
            os.pwrite(memory, data, address)
