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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gateway.base import clock, interrupts
from gateway.base.errors import StoreError
from gateway.store.schema import APPLICATION_ID, MIGRATIONS

LOCK_WAIT = 10.0  # seconds
# SQLite's own waits grow to 100 ms, which lets a busy process starve the others.
_BUSY_POLL_MS = 10
_LOCK_GAP = 1.0  # after this long unseen, a lock is taken to be a new one
_BURST = 0.001

_FIXES = {
    "SQLITE_BUSY": "Another program has kept it locked: close that program.",
    "SQLITE_FULL": "Free some disk space.",
    "SQLITE_IOERR": "Check that the disk is healthy and has space.",
    "SQLITE_READONLY": "Make the file and its folder writable.",
    "SQLITE_CANTOPEN": "Check that the file and its folder exist and are writable.",
    "SQLITE_NOTADB": "Name another file.",
    "SQLITE_CORRUPT": "Restore it from a backup.",
}

_open_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_last_write = object()  # replaced whenever any connection in this process has written


class Database:
    """One connection, which threads take in turn. It is opened anew after any failure."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.epoch = 0  # grows whenever something that was written may have been undone
        self._writable = writable
        self._cursor: sqlite3.Cursor | None = None
        self._journal: _Journal | None = None
        self._depth = 0
        self._locked_since: float | None = None
        self._last_found_locked = 0.0
        self._closed = False
        self._recent: tuple[object, float, dict[object, list[Any]]] = (None, 0.0, {})
        self._name = str(path)
        self._identity, self._present_until = self._file_identity(), 0.0
        _open_databases.add(self)
        if self._version() < len(MIGRATIONS):
            self._migrate()

    def now(self) -> float:
        return clock.now()

    def transaction(self, *names: str) -> Database:
        """For `with`: a write transaction, or part of the one in hand. It survives `kill -9`."""
        return self

    def __enter__(self) -> None:
        interrupts.hold()
        self.lock.acquire()
        try:
            if not self._depth:
                self._execute("BEGIN IMMEDIATE", ())
            self._depth += 1
        except BaseException:
            self._disconnect()
            self.lock.release()
            interrupts.release()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        global _last_write
        try:
            self._depth -= 1
            if self._depth:
                return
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
            _last_write = object()
            self.lock.release()
            interrupts.release()

    def check_present(self, *, at_once: bool = False) -> None:
        """SQLite goes on writing to a file that has been deleted, where nobody could read it."""
        if at_once or time.monotonic() > self._present_until:
            if self._file_identity() != self._identity:
                self._present_until = 0.0
                raise StoreError(
                    f"The store {self.path} was removed or replaced. Restart the gateway."
                )
            self._present_until = time.monotonic() + _BURST

    def _file_identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._name)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def sync(self) -> None:
        """Make all that is committed survive a power cut too.

        Done here and not by SQLite, so that other writers need not wait for the disk.
        """
        self.check_present(at_once=True)
        try:
            journal = self._journal
            if journal is None:
                with self.lock:
                    self.rows("SELECT count(*) FROM meta")  # makes sure that the file exists
                    journal = self._journal = _Journal(f"{self.path}-wal")
            journal.sync()
        except OSError as error:
            raise StoreError(
                f"The store {self.path} can't be synced: {error.strerror}. {_FIXES['SQLITE_IOERR']}"
            ) from None

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self.lock:
            try:
                return self._execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    @property
    def in_transaction(self) -> bool:
        return self._depth > 0

    def recent_rows(self, sql: str, parameters: tuple[Any, ...]) -> list[Any]:
        """Like `rows`, but outside a transaction a burst of the same query shares one answer.

        It may then miss what another process wrote in the last millisecond, and nothing else.
        """
        if self._depth:
            return self.rows(sql, parameters)
        write, until, answers = self._recent
        if write is not _last_write or time.monotonic() > until:
            answers = {}
            self._recent = (_last_write, time.monotonic() + _BURST, answers)
        rows = answers.get((sql, parameters))
        if rows is None:
            rows = answers[sql, parameters] = self.rows(sql, parameters)
        return rows

    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """With the lock held, as it is in a transaction. Returns how many rows it changed."""
        return self._execute(sql, parameters).rowcount

    def stream(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Any]:
        """Any number of rows from one snapshot, text as bytes, without holding up writers."""
        try:
            with contextlib.closing(self._connect(LOCK_WAIT)) as connection:
                connection.text_factory = bytes
                yield from connection.execute(sql, parameters)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._disconnect()

    def _execute(self, sql: str, parameters: Sequence[Any]) -> sqlite3.Cursor:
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
            raise StoreError("The gateway was closed. Create another to go on.")
        if self._depth:
            raise StoreError(f"The store {self.path} failed in the middle of a transaction.")
        cursor = self._connect(_BUSY_POLL_MS / 1000).cursor()
        cursor.execute("PRAGMA synchronous = NORMAL")
        cursor.execute("PRAGMA fullfsync = ON")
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
        if version > len(MIGRATIONS):
            raise StoreError(
                f"The store {self.path} has format version {version}, which is newer than this "
                "release reads. Upgrade tool-gateway."
            )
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
        database.lock.acquire()
        database._disconnect()
    _forking.held = held


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop().lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
