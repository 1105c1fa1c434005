"""Removes scratch folders, whatever a tool has left in them."""

from __future__ import annotations

import contextlib
import itertools
import os

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def remove_tree(path: str) -> None:
    """Remove a folder. Unlike shutil.rmtree, this handles any depth and any file modes."""
    with contextlib.suppress(OSError):
        top = _open_folder(path, None)
        try:
            spare_names = (f".{os.urandom(8).hex()}-{number}" for number in itertools.count())
            folders = _unlink_files(top)
            while folders:
                name = folders.pop()
                folder = _open_folder(name, top)
                try:
                    # Move subfolders to the top, so that the walk is never more than two deep.
                    for inner in _unlink_files(folder):
                        os.close(_open_folder(inner, folder))
                        folders.append(next(spare_names))
                        os.rename(inner, folders[-1], src_dir_fd=folder, dst_dir_fd=top)
                finally:
                    os.close(folder)
                os.rmdir(name, dir_fd=top)
        finally:
            os.close(top)
        os.rmdir(path)


def _open_folder(name: str, parent: int | None) -> int:
    try:
        folder = os.open(name, _FOLDER, dir_fd=parent)
    except PermissionError:
        try:
            os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        except (NotImplementedError, ValueError):
            raise PermissionError(name) from None  # the folder was replaced by a link
        folder = os.open(name, _FOLDER, dir_fd=parent)
    os.fchmod(folder, 0o700)
    return folder


def _unlink_files(folder: int) -> list[str]:
    """Remove the files in a folder, and return the names of its subfolders."""
    folders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            else:
                os.unlink(entry.name, dir_fd=folder)
    return folders
