"""A file's name reaches the disk only when its folder is synced."""

import os


def sync_folder(path: str | os.PathLike[str]) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
