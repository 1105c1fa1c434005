"""The SQLite connection: transactions, durability, and errors that say what to do."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gateway.base import interrupts
from gateway.base.errors import StoreError
from gateway.store.database import BURST, CLOSED, LOCK_WAIT, Database, Parameters, refuse_if_newer
from gateway.store.dialect import SQLITE
from gateway.store.schema import MIGRATIONS
from gateway.store.sqlite.snapshot import SqliteSnapshot

APPLICATION_ID = 0x54474159

# SQLite's own waits grow to 100 ms, which lets a busy process starve the others.
_BUSY_POLL_MS = 10
_LOCK_GAP = 1.0  # after this long unseen, a lock is taken to be a new one

_FIXES = {
    "SQLITE_BUSY": "Another program has kept it locked: close that program.",
    "SQLITE_FULL": "Free some disk space.",
    "SQLITE_IOERR": "Check that the disk is healthy and has space.",
    "SQLITE_READONLY": "Make the file and its folder writable.",
    "SQLITE_CANTOPEN": "Check that the file and its folder exist and are writable.",
    "SQLITE_NOTADB": "Name another file.",
    "SQLITE_CORRUPT": "Restore it from a backup.",
}

_open_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()


class SqliteDatabase(Database):
    """One connection, which threads take in turn. It is opened anew after any failure."""

    dialect, news_every = SQLITE, 0.08
    true_time = staticmethod(time.time)
    in_transaction = False

    def __init__(self, path: Path, *, writable: bool) -> None:
        super().__init__()
        self.path, self.name = path, str(path)
        self.epoch = 0  # grows whenever something that was written may have been undone
        self._writable = writable
        self._cursor: sqlite3.Cursor | None = None
        self._journal: _Journal | None = None
        self._depth = 0
        self._locked_since: float | None = None
        self._last_found_locked = 0.0
        self._closed = False
        self._listeners: list[threading.Event] = []
        self._identity, self._present_until = self._file_identity(), 0.0
        _open_databases.add(self)
        if self._version() < len(MIGRATIONS):
            self._migrate()

    def transaction(self, *names: object) -> SqliteDatabase:
        return self

    def one_record(self) -> threading.RLock:
        return self.mutex

    def lock(self, *names: object) -> None:
        """A transaction excludes every other already."""

    def __enter__(self) -> None:
        interrupts.hold()
        self.mutex.acquire()
        try:
            if not self._depth:
                self._execute("BEGIN IMMEDIATE", ())
            self._depth, self.in_transaction = self._depth + 1, True
        except BaseException:
            self._disconnect()
            self.mutex.release()
            interrupts.release()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._depth -= 1
            if self._depth:
                return
            self.in_transaction = False
            if error is None:
                self._execute("COMMIT", ())
            elif self._cursor is not None:
                self.epoch += 1
                self._cursor.connection.rollback()
        except sqlite3.Error:
            self._disconnect()  # the error in hand says why
        except BaseException:
            self._disconnect()
            raise
        finally:
            self._note_write()
            self.mutex.release()
            interrupts.release()

    def check_present(self, *, at_once: bool = False) -> None:
        """SQLite goes on writing to a file that has been deleted, where nobody could read it."""
        if at_once or time.monotonic() > self._present_until:
            if self._file_identity() != self._identity:
                self._present_until = 0.0
                raise StoreError(
                    f"The store {self.path} was removed or replaced. Restart the gateway."
                )
            self._present_until = time.monotonic() + BURST

    def _file_identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.name)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def sync(self) -> None:
        """Done here and not by SQLite, so that other writers need not wait for the disk."""
        self.check_present(at_once=True)
        try:
            journal = self._journal
            if journal is None:
                with self.mutex:
                    self.rows("SELECT count(*) FROM meta")  # makes sure that the file exists
                    journal = self._journal = _Journal(f"{self.path}-wal")
            journal.sync()
        except OSError as error:
            raise StoreError(
                f"The store {self.path} can't be synced: {error.strerror}. {_FIXES['SQLITE_IOERR']}"
            ) from None

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        with self.mutex:
            try:
                return self._execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    def change(self, sql: str, parameters: Parameters = ()) -> object:
        return self._execute(sql, parameters)

    def changed(self, sql: str, parameters: Parameters = ()) -> int:
        return self._execute(sql, parameters).rowcount

    def snapshot(self) -> SqliteSnapshot:
        return SqliteSnapshot(lambda: self._connect(LOCK_WAIT), self._failure)

    def aside(self) -> contextlib.closing[SqliteDatabase]:
        return contextlib.closing(SqliteDatabase(self.path, writable=False))

    @contextlib.contextmanager
    def erasing(self) -> Iterator[None]:
        self.rows("PRAGMA secure_delete = ON")
        yield
        with contextlib.suppress(StoreError):  # a reader may be in the way; SQLite does it later
            self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def notify(self) -> None:
        self.change(
            "INSERT INTO meta VALUES ('news', 1) ON CONFLICT (name) DO UPDATE SET value = value + 1"
        )
        for wake in self._listeners[:]:
            wake.set()

    @contextlib.contextmanager
    def listening(self, wake: threading.Event) -> Iterator[Callable[[], object]]:
        self._listeners.append(wake)
        try:
            yield lambda: self.rows("SELECT value FROM meta WHERE name = 'news'")
        finally:
            self._listeners.remove(wake)

    def close(self) -> None:
        with self.mutex:
            self._closed = True
            self._disconnect()

    def _execute(self, sql: str, parameters: Parameters) -> sqlite3.Cursor:
        while True:
            try:
                cursor = (self._cursor or self._open()).execute(sql, parameters)
            except sqlite3.Error as error:
                if self._depth or not self._worth_waiting(error):
                    self._disconnect()
                    raise self._failure(error) from None
                time.sleep(0.001)
            else:
                if self._locked_since and not sql.startswith("SELECT"):
                    self._locked_since = None
                return cursor

    def _worth_waiting(self, error: sqlite3.Error) -> bool:
        """Threads share one wait, so that ten of them don't wait ten times as long."""
        if not (getattr(error, "sqlite_errorname", None) or "").startswith("SQLITE_BUSY"):
            return False
        now = time.monotonic()
        if now > self._last_found_locked + _LOCK_GAP:
            self._locked_since = None
        self._locked_since, self._last_found_locked = self._locked_since or now, now
        return now < self._locked_since + LOCK_WAIT

    def _connect(self, timeout: float) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",  # falls back to read-only, but never creates
            uri=True,
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,
        )

    def _open(self) -> sqlite3.Cursor:
        if self._closed:
            raise StoreError(CLOSED)
        if self._depth:
            raise StoreError(f"The store {self.path} failed in the middle of a transaction.")
        cursor = self._connect(_BUSY_POLL_MS / 1000).cursor()
        cursor.execute("PRAGMA synchronous = NORMAL")
        cursor.execute("PRAGMA fullfsync = ON")
        cursor.execute("PRAGMA journal_size_limit = 8388608")  # shrinks a log that has grown
        self._cursor = cursor
        return cursor

    def _disconnect(self) -> None:
        self.epoch += 1
        if self._cursor is not None:
            with contextlib.suppress(sqlite3.Error):
                self._cursor.connection.close()
        self._cursor = self._journal = None

    def _version(self) -> int:
        ((owner, version, tables),) = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (tables or not self._writable):
            raise StoreError(f"{self.path} is not a gateway store. Name another file.")
        refuse_if_newer(self.name, version, len(MIGRATIONS))
        return int(version)

    def _migrate(self) -> None:
        if self.rows("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"The store {self.path} must be on a local disk. Name another file.")
        with self.transaction():
            # Read again under the lock: another process may have got here first.
            for script in MIGRATIONS[self._version() :]:
                for statement in script.split(";\n"):
                    self.change(statement)
            self.change(f"PRAGMA application_id = {APPLICATION_ID}")
            self.change(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _failure(self, error: sqlite3.Error) -> StoreError:
        code = "_".join((getattr(error, "sqlite_errorname", None) or "").split("_")[:2])
        return StoreError(
            f"The store {self.path} can't be used: {error}. {_FIXES.get(code, '')}".strip()
        )


def create_private_file(path: Path) -> None:
    # An existing file is never opened here: closing it would drop SQLite's locks on it.
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError as error:
        if not path.is_file():
            why = "it is a folder" if path.is_dir() else error.strerror
            raise StoreError(f"The store {path} can't be created: {why}. Name a file.") from None


class _Journal:
    """The write-ahead log, open for as long as any thread may be syncing it."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def sync(self) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(self._descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fdatasync(self._descriptor)


_forking = threading.local()


def _before_fork() -> None:
    """SQLite's locks don't survive a fork, so no connection may cross one."""
    held = sorted(_open_databases, key=id)
    for database in held:
        database.mutex.acquire()
        database._disconnect()
    _forking.held = held


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop().mutex.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
