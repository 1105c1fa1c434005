"""Reads and replaces regular files, with errors that a model can act on."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from gateway.base.durable import sync_folder
from gateway.base.errors import ToolError
from gateway.policy.library.inputs import quoted
from gateway.policy.library.paths import Location, locate_argument

MAX_FILE_BYTES = 16 * 1024 * 1024
MAX_OUTPUT = 50_000
BOM = "\ufeff"


def find(path: str) -> Location:
    """Resolve a path just as the rule functions do."""
    try:
        return locate_argument(path, os.getcwd())
    except ValueError as error:
        raise ToolError(str(error)) from None


@contextlib.contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Turn a file error into a ToolError that names the action and the path."""
    try:
        yield
    except UnicodeDecodeError:
        raise ToolError(f"Can't {verb} {quoted(path)}: it is not UTF-8 text.") from None
    except OSError as error:
        # The cause stays attached, so that the sandbox can say which grant is missing.
        raise ToolError(f"Can't {verb} {quoted(path)}: {error.strerror or error}.") from error


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        is_folder = stat.S_ISDIR(status.st_mode)
        raise OSError("it is a folder" if is_folder else "it is not a regular file")


@contextlib.contextmanager
def open_regular(resolved: str) -> Iterator[BinaryIO]:
    # Opening a pipe or a device can block or have effects, so check the type before and after.
    _require_regular(os.lstat(resolved))
    flags = os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY
    with open(resolved, "rb", opener=lambda path, mode: os.open(path, mode | flags)) as file:
        _require_regular(os.fstat(file.fileno()))
        yield file


def read_whole(resolved: str, limit: int = MAX_FILE_BYTES) -> bytes:
    with open_regular(resolved) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= limit and len(data := file.read(size + 1)) <= size:
            return data
        # The file grew, or it reports no size, as files in /proc do.
        if size <= limit and len(data := data + file.read(limit + 1 - len(data))) <= limit:
            return data
    raise OSError(f"it is larger than the limit of {limit:,} bytes; split it first")


def replace(resolved: str, data: bytes) -> None:
    """Replace a file atomically. After a failure, nothing has changed."""
    try:
        old = os.lstat(resolved)
    except FileNotFoundError:
        old = None
    if old:
        _require_regular(old)
        if not old.st_mode & 0o222 or not os.access(resolved, os.W_OK):
            raise OSError("it is read-only")
    folder = os.path.dirname(resolved)
    with contextlib.ExitStack() as undo:
        made = _make_folders(folder, undo)
        temporary = os.path.join(folder, f".{os.urandom(8).hex()}.tmp")
        mode = old.st_mode & 0o777 if old else 0o666
        with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            undo.callback(os.unlink, temporary)
            file.write(data)
            file.flush()
            if old:
                _copy_access(old, file.fileno())
            os.fsync(file.fileno())
        os.replace(temporary, resolved)
        undo.pop_all()
    for entry in (resolved, *made):
        # Not every folder can be synced, and the file has been replaced whatever happens here.
        with contextlib.suppress(OSError):
            sync_folder(os.path.dirname(entry))


def _make_folders(folder: str, undo: contextlib.ExitStack) -> list[str]:
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for path in reversed(missing):
        os.mkdir(path)
        undo.callback(os.rmdir, path)
    return missing


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    new, mode = os.fstat(descriptor), old.st_mode & 0o777
    if new.st_gid != old.st_gid:
        try:
            os.fchown(descriptor, -1, old.st_gid)
        except OSError:
            mode &= 0o707 | (mode & 0o007) << 3  # another group gets no more than anyone
    if new.st_mode & 0o777 != mode:
        os.fchmod(descriptor, mode)
    if new.st_uid != old.st_uid:
        # Only a privileged user may give a file away.
        with contextlib.suppress(OSError):
            os.fchown(descriptor, old.st_uid, -1)
