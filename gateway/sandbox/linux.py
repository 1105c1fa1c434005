"""The Linux calls that the standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_SET_MODE_FILTER = 1
NEW_LISTENER = 1 << 3
WAIT_KILLABLE = 1 << 5

IS_LINUX = sys.platform == "linux"
libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(number: int, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(item) if isinstance(item, int) else item for item in arguments]
    return checked(libc.syscall(ctypes.c_long(number), *widened))


def _prctl(option: int, value: int) -> None:
    if IS_LINUX:
        checked(libc.prctl(option, ctypes.c_ulong(value), None, None, None))


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies.

    The parent must have only one thread, because the signal comes when the forking thread ends.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_batch_scheduling(enabled: bool) -> None:
    """Turn batch scheduling on or off. With it, this thread does not preempt the host."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            policy = os.SCHED_BATCH if enabled else os.SCHED_OTHER
            os.sched_setscheduler(0, policy, os.sched_param(0))


def drop_privileges() -> None:
    """Drop every capability permanently. Even root does not regain them by running a program."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if IS_LINUX:
        header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
        checked(libc.capset(header, bytes(24)))


def install_filter(seccomp_number: int, program: bytes, flags: int = 0) -> int:
    """Install a seccomp filter. With NEW_LISTENER, returns the listener's descriptor."""
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return syscall(seccomp_number, _SET_MODE_FILTER, flags, header)
