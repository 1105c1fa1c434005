"""Performs chmod, chown and utime for a tool, because Landlock does not check these calls."""

from __future__ import annotations

import errno
import os
import re
import stat
import struct
from collections.abc import Collection

from gateway.sandbox import linux
from gateway.sandbox.config import is_within
from gateway.sandbox.supervisor.notification import Notification, as_int, fail

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_OWN_DESCRIPTOR = re.compile(r"/(?:proc/self|proc/thread-self|dev)/fd/(?=\d)")


class OutsideWriteGrants(Exception):
    """No write grant covers the file. The exception's argument is the path."""


def change_metadata(notification: Notification, call: str, writable: Collection[str]) -> None:
    target, values = _open_target(notification, call)
    try:
        notification.confirm()
        # From here on only the descriptor names the file, so the tool can't swap in a link.
        proc_path = f"/proc/self/fd/{target}"
        path = os.readlink(proc_path)
        mode = os.fstat(target).st_mode
        if not path.startswith("/") or stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise fail(errno.EPERM)
        if not is_within(path, writable):
            raise OutsideWriteGrants(path)
        if "chmod" in call:
            # Clear set-id bits. Such a program would let anyone act as the gateway's user.
            os.chmod(proc_path, values[0] & (0o3777 if stat.S_ISDIR(mode) else 0o1777))
        elif "chown" in call:
            os.chown(proc_path, *(_identity(value) for value in values[:2]))
        else:
            times = _read_times(notification, call, values[0])
            linux.checked(linux.libc.utimensat(_AT_FDCWD, proc_path.encode(), times, 0))
    finally:
        os.close(target)


def _identity(register: int) -> int:
    return -1 if as_int(register) == -1 else register % 2**32


def _open_target(notification: Notification, call: str) -> tuple[int, list[int]]:
    """Open the file that the call names. Returns its descriptor and the remaining arguments."""
    arguments = notification.arguments
    flags = 0
    if call in ("fchmod", "fchown"):
        folder, path, values = as_int(arguments[0]), None, arguments[1:]
    elif call.endswith("at"):
        folder, values = as_int(arguments[0]), arguments[2:]
        path = notification.read_path(arguments[1]) if arguments[1] else None
        flags = {"fchownat": arguments[4], "utimensat": arguments[3]}.get(call, 0)
    else:
        folder, path, values = _AT_FDCWD, notification.read_path(arguments[0]), arguments[1:]
    if path == "" and not flags & _AT_EMPTY_PATH:
        raise fail(errno.ENOENT)
    start = f"/proc/{notification.pid}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}")
    if not path:
        return os.open(start, os.O_PATH), values
    if own := _OWN_DESCRIPTOR.match(path):
        path = f"/proc/{notification.pid}/fd/{path[own.end() :]}"
    follow = call != "lchown" and not flags & _AT_SYMLINK_NOFOLLOW
    return os.open(os.path.join(start, path), os.O_PATH | (0 if follow else os.O_NOFOLLOW)), values


def _read_times(notification: Notification, call: str, address: int) -> bytes | None:
    """Read the call's times, and return them as the two timespecs that utimensat takes."""
    if not address:
        return None
    if call == "utimensat":
        return notification.read(address, 32)
    if call == "utime":
        accessed, modified = struct.unpack("qq", notification.read(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    times = list(struct.unpack("4q", notification.read(address, 32)))
    if not all(0 <= microseconds < 1_000_000 for microseconds in times[1::2]):
        raise fail(errno.EINVAL)
    return struct.pack("4q", times[0], times[1] * 1000, times[2], times[3] * 1000)
