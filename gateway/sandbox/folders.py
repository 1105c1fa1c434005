"""Makes granted folders without following symbolic links, and notices when one is replaced."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable


def make_private_folder(path: str) -> None:
    """Make an absolute, resolved path and the folders above it, unless they exist."""
    # A tool may swap a folder for a link at any time, so each step starts from a descriptor.
    parent = os.open("/", os.O_PATH)
    try:
        for name in filter(None, path.split("/")):
            try:
                child = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            except FileNotFoundError:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=parent)
                child = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = child
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(parent)


def inodes_of(paths: Iterable[str]) -> list[int | None]:
    """Landlock ties a rule to an inode, so a path that was replaced needs a new rule."""
    return list(map(_inode, paths))


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
