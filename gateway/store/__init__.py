"""What outlives a process: sessions, budgets, requests and the log."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import platformdirs

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.checkpoints import CheckpointFile
from gateway.store.counters import Counters
from gateway.store.database import Database
from gateway.store.effects import Effects
from gateway.store.keys import Keys, load_keys
from gateway.store.log import Log
from gateway.store.owners import Owners
from gateway.store.requests import Grants, Requests
from gateway.store.sessions import Sessions
from gateway.store.snapshot import Snapshot
from gateway.store.upkeep import Upkeep

Location = str | os.PathLike[str] | None

_RETRY_EVERY = 0.25


def store_path(location: Location) -> Path:
    """Where the store is: as given, else GATEWAY_STORE, else the user's state folder."""
    text = os.fspath(location or os.environ.get("GATEWAY_STORE", ""))
    if "://" in text or text == ":memory:":
        raise StoreError("The store must be the path of a SQLite file.")
    if not text:
        return platformdirs.user_state_path("tool-gateway") / "gateway.db"
    return Path(os.path.realpath(os.path.expanduser(text)))


def store_files(path: Path) -> list[Path]:
    """All that a tool must never reach."""
    ends = ("", "-wal", "-shm", ".checkpoints", ".key", ".owners")
    return [path.with_name(path.name + end) for end in ends]


class Store:
    def __init__(self, location: Location = None, *, create: bool = True) -> None:
        self.path = store_path(location)
        *_, checkpoints, self.key_path, owners_folder = store_files(self.path)
        if create:
            _create_private_file(self.path)
        elif not self.path.is_file():
            raise StoreError(f"There is no store at {self.path}. Name one with --store.")
        self.database = Database(self.path, writable=create)
        self.transaction, self.now = self.database.transaction, self.database.now
        self.owners = Owners(owners_folder)
        self.checkpoints = CheckpointFile(checkpoints, lock=self.key_path)
        self.upkeep = Upkeep(self.database, self.checkpoints, lambda: self.keys)
        self.log = Log(self.database, self.upkeep)
        self.counters = Counters(self.database)
        self._backlog: deque[Callable[[], object]] = deque()
        self._backlog_lock, self._retry_lock = threading.Lock(), threading.Lock()
        self._retrying = self._closed = False
        on_fork(self, Store._after_fork)
        if create and not checkpoints.exists():
            try:
                self.upkeep.checkpoint()  # so that a log without any is never an honest one
            except BaseException:
                self.database.close()
                raise

    def snapshot(self) -> Snapshot:
        return Snapshot(self.database)

    @cached_property
    def keys(self) -> Keys:
        """Loaded on first use, because reading the log needs no key."""
        known = self.database.rows("SELECT value FROM meta WHERE name = 'key'")
        keys = load_keys(self.key_path, create=not known)
        if not known:
            with self.transaction():
                sql = "INSERT INTO meta VALUES ('key', ?) ON CONFLICT DO NOTHING"
                self.database.change(sql, (keys.fingerprint,))
        elif known[0][0] != keys.fingerprint:
            raise StoreError(f"{self.key_path} is another store's key. Put this one's back.")
        return keys

    @cached_property
    def sessions(self) -> Sessions:
        return Sessions(self.database, self.keys)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.database, self.keys)

    @cached_property
    def requests(self) -> Requests:
        return Requests(self.database, self.keys)

    @cached_property
    def grants(self) -> Grants:
        return Grants(self.database, self.keys)

    def write_eventually(self, write: Callable[[], object], *, log_only: bool = False) -> None:
        """For what has happened already: if the store fails now, `catch_up` writes it later."""
        try:
            with self.database.lock if log_only else self.database:
                write()
        except StoreError as error:
            diagnostics.log("error", f"{error} An outcome is kept in memory until then.")
            self._backlog.append(write)
            with self._retry_lock:
                if not self._retrying:
                    with contextlib.suppress(RuntimeError):  # Python is exiting
                        threading.Thread(target=self._retry, name="gateway", daemon=True).start()
                        self._retrying = True

    def catch_up(self) -> None:
        """Raises StoreError while the store still fails, so that nothing new starts."""
        if self._backlog:
            with self._backlog_lock:
                while self._backlog:
                    with self.transaction():
                        self._backlog[0]()
                    self._backlog.popleft()

    def _retry(self) -> None:
        """Other processes may be waiting for these outcomes, while this one is idle."""
        while True:
            time.sleep(_RETRY_EVERY)
            with contextlib.suppress(StoreError):
                self.catch_up()
            with self._retry_lock:
                if self._closed or not self._backlog:
                    self._retrying = False
                    return

    def _after_fork(self) -> None:
        self._backlog, self._retrying = deque(), False  # the parent's to write
        self._backlog_lock, self._retry_lock = threading.Lock(), threading.Lock()

    def close(self) -> None:
        self._closed = True
        try:
            self.catch_up()
        except StoreError as error:
            diagnostics.log("error", f"{error} {len(self._backlog)} outcomes will show as unknown.")
        self.upkeep.close()
        self.owners.close()
        self.database.close()


def _create_private_file(path: Path) -> None:
    # An existing file is never opened here: closing it would drop SQLite's locks on it.
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError as error:
        if not path.is_file():
            why = "it is a folder" if path.is_dir() else error.strerror
            raise StoreError(f"The store {path} can't be created: {why}. Name a file.") from None
