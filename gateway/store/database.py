"""The SQLite connection: transactions, durability, and errors that say what to do."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from gateway.base.errors import StoreError
from gateway.store.schema import APPLICATION_ID, MIGRATIONS

LOCK_WAIT = 10.0  # seconds
# SQLite's own waits grow to 100 ms, which lets a busy process starve the others.
_BUSY_POLL = 0.01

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


class Database:
    """One connection, which threads take in turn. It is opened anew after any failure."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        self.path = path
        self._writable = writable
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._syncing = False
        self._closed = False
        self._plain, self._synced = _Transaction(self, False), _Transaction(self, True)
        _open_databases.add(self)
        if self._version() < len(MIGRATIONS):
            self._migrate()

    def transaction(self, *, synced: bool = False) -> _Transaction:
        """A write transaction. It survives `kill -9` and, if synced, a power cut too."""
        return self._synced if synced else self._plain

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._lock:
            try:
                return (self._connection or self._connect()).execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from None

    def change(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Only inside a transaction. Returns how many rows it changed."""
        assert self._connection is not None and self._connection.in_transaction
        return self._connection.execute(sql, parameters).rowcount

    def stream(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Any]:
        """Any number of rows from one snapshot, text as bytes, without holding up writers."""
        try:
            with contextlib.closing(self._new_connection()) as connection:
                connection.text_factory = bytes
                yield from connection.execute(sql, parameters)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _new_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",  # falls back to read-only, but never creates
            uri=True,
            timeout=LOCK_WAIT,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise StoreError("The gateway was closed. Create another to go on.")
        connection = self._new_connection()
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute(f"PRAGMA busy_timeout = {int(_BUSY_POLL * 1000)}")
        self._connection, self._syncing = connection, False
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(sqlite3.Error):
                self._connection.close()
            self._connection = None

    def _begin(self, synced: bool) -> None:
        give_up = time.monotonic() + LOCK_WAIT
        self._lock.acquire()
        try:
            connection = self._connection or self._connect()
            if synced is not self._syncing:
                connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
                self._syncing = synced
            _when_unlocked(connection, "BEGIN IMMEDIATE", give_up)
        except BaseException as error:
            self._disconnect()
            self._lock.release()
            if isinstance(error, sqlite3.Error):
                raise self._failure(error) from None
            raise

    def _end(self, error: BaseException | None) -> None:
        try:
            assert self._connection is not None
            if isinstance(error, sqlite3.Error):
                raise error
            if self._connection.in_transaction:
                self._connection.execute("COMMIT" if error is None else "ROLLBACK")
            if isinstance(error, StoreError):
                self._disconnect()
        except BaseException as failure:
            self._disconnect()
            if isinstance(failure, sqlite3.Error):
                raise self._failure(failure) from None
            raise
        finally:
            self._lock.release()

    def _version(self) -> int:
        with self._lock:
            try:
                connection = self._connection or self._connect()
                owner, version, tables = _when_unlocked(
                    connection,
                    "SELECT *, (SELECT count(*) FROM sqlite_master) "
                    "FROM pragma_application_id, pragma_user_version",
                    time.monotonic() + LOCK_WAIT,
                ).fetchone()
            except sqlite3.Error as error:
                raise self._failure(error) from None
        if owner != APPLICATION_ID and (tables or not self._writable):
            raise StoreError(f"{self.path} is not a gateway store. Name another file.")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"The store {self.path} has format version {version}, which is newer than this "
                "release reads. Upgrade tool-gateway."
            )
        return int(version)

    def _migrate(self) -> None:
        try:
            assert self._connection is not None
            give_up = time.monotonic() + LOCK_WAIT
            _when_unlocked(self._connection, "PRAGMA journal_mode = WAL", give_up).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        with self.transaction(synced=True):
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


class _Transaction:
    __slots__ = ("_database", "_synced")

    def __init__(self, database: Database, synced: bool) -> None:
        self._database, self._synced = database, synced

    def __enter__(self) -> None:
        self._database._begin(self._synced)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._database._end(error)


def _when_unlocked(connection: sqlite3.Connection, sql: str, give_up: float) -> sqlite3.Cursor:
    while True:
        try:
            return connection.execute(sql)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.001)


_held_for_fork: list[Database] = []


def _before_fork() -> None:
    """SQLite's locks don't survive a fork, so no connection may cross one."""
    for database in sorted(_open_databases, key=id):
        database._lock.acquire()
        database._disconnect()
        _held_for_fork.append(database)


def _after_fork() -> None:
    held = _held_for_fork[:]
    _held_for_fork.clear()
    for database in held:
        database._lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
