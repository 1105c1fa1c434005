"""Which processes are alive. Each locks a file, and the kernel frees a dead process's lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from pathlib import Path
from typing import IO

from gateway.base.errors import StoreError
from gateway.base.forks import on_fork


class FileLiveness:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._name = ""
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        on_fork(self, FileLiveness._release)

    def own_name(self) -> str:
        return self._name or self._register()

    def is_alive(self, name: str) -> bool:
        if name == self._name:
            return True
        try:
            with (self.folder / Path(name).name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def is_dead(self, name: str) -> bool:
        return not self.is_alive(name)

    def is_any_alive(self) -> bool:
        return any(self.is_alive(path.name) for path in self.folder.glob("*"))

    def forget_the_dead(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if not path.name.startswith(".") and not self.is_alive(path.name):
                    path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._name:
            with contextlib.suppress(OSError):
                (self.folder / self._name).unlink()
        self._release()

    def _register(self) -> str:
        with self._lock:
            if not self._name:
                name = f"{os.getpid()}-{os.urandom(4).hex()}"
                try:
                    self.folder.mkdir(mode=0o700, exist_ok=True)
                    # The file is locked before it gets its name, so the process never looks dead.
                    self._file = (self.folder / f".{name}").open("wb")
                    fcntl.flock(self._file, fcntl.LOCK_EX)
                    (self.folder / f".{name}").rename(self.folder / name)
                except OSError as error:
                    raise StoreError(
                        f"The folder {self.folder} can't be written: {error.strerror}."
                    ) from None
                self._name = name
            return self._name

    def _release(self) -> None:
        if self._file is not None:
            self._file.close()
        self._name, self._file, self._lock = "", None, threading.Lock()

    def __del__(self) -> None:
        self._release()
