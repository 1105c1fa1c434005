"""Checkpoints in a file of their own, outside the database."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gateway.base.durable import sync_folder
from gateway.base.errors import StoreError
from gateway.store.checkpoints import Checkpoint, parse_checkpoints
from gateway.store.database import Snapshot

_LOCK_WAIT = 5.0
_TAIL = 1 << 16


class CheckpointFile:
    def __init__(self, path: Path, lock: Path) -> None:
        self.path, self._lock = path, lock
        self.name, self.if_missing = str(path), f"Put {path.name} back"

    def exist(self) -> bool:
        return self.path.exists()

    @contextlib.contextmanager
    def reading(self, snapshot: Snapshot | None = None) -> Iterator[Iterator[Checkpoint]]:
        with self._errors("read"):
            file = self.path.open("rb") if self.path.exists() else None
        if file is None:
            yield iter(())
        else:
            with file:
                yield parse_checkpoints(_lines(file, os.fstat(file.fileno()).st_size))

    def newest(self) -> Checkpoint | None:
        missing = contextlib.suppress(FileNotFoundError)
        with self._errors("read"), missing, self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for reach in (1024, _TAIL):
                start = file.seek(max(size - reach, 0))
                if found := list(parse_checkpoints(_lines(file, size - start))):
                    return found[-1]
        return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._errors("written"), self._lock.open("rb") as lock:
            until = time.monotonic() + _LOCK_WAIT
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > until:
                        raise
                    time.sleep(0.002)
            yield

    def add(self, checkpoint: Checkpoint) -> None:
        with open(self.path, "a+b", opener=_private) as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + checkpoint.line if torn else checkpoint.line)
            # Only the first checkpoint is synced, because a log with none looks tampered with.
            if not size:
                self._sync(file)

    def drop_before(self, records: int) -> None:
        draft = self.path.with_name(f"{self.path.name}-new")
        with self.reading() as stored, open(draft, "wb", opener=_private) as file:
            file.writelines(one.line for one in stored if one.records >= records)
            self._sync(file)
        draft.replace(self.path)

    def _sync(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())
        sync_folder(self.path.parent)

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"The checkpoints {self.path} can't be {verb}: {error.strerror}."
            ) from None


def _lines(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the lines in the next `size` bytes, leaving out whatever is appended meanwhile."""
    while size > 0 and (line := file.readline(size)):
        size -= len(line)
        yield line


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
