"""The SQLite connection: transactions, durability, and errors that say what to do."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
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
from gateway.store.schema import FORMAT_VERSION, VERSION_1
from gateway.store.sqlite.snapshot import SqliteSnapshot

APPLICATION_ID = 0x54474159

# SQLite's own waits grow to 100 ms, which lets a busy process starve the others, and would block
# an event loop. So they are off, and this class waits in short steps.
_BUSY_PAUSES = (0.0001, 0.0002, 0.0005, 0.001)
_LONGEST_PAUSE = 0.05
_LOOP_WAIT = 0.002  # how long an event loop waits for another thread's transaction
_MIGRATION_WAIT = 3600.0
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

    dialect, is_local, news_every = SQLITE, True, 0.08
    true_time = staticmethod(time.time)

    def __init__(self, path: Path, *, writable: bool) -> None:
        super().__init__()
        self.path, self.name = path, str(path)
        self.epoch = 0  # grows whenever something that was written may have been undone
        self._writable = writable
        self._cursor: sqlite3.Cursor | None = None
        self._journal: _Journal | None = None
        self._depth, self._thread = 0, 0  # of the transaction, if one has begun
        self._locked_since: float | None = None
        self._last_found_locked = 0.0
        self._waiting: set[int] = set()  # the threads that wait for another process
        self._closed = False
        self._listeners: list[threading.Event] = []
        self._identity, self._present_until = self._file_identity(), 0.0
        _open_databases.add(self)
        self._lock_wait = LOCK_WAIT
        self._sync_lock, self._syncs_begun, self._syncs_ended = threading.Lock(), 0, 0
        if not self.format_version():
            self._create()

    def transaction(self, *names: object) -> SqliteDatabase:
        return self

    def try_transaction(self) -> _Begun | None:
        if not self.mutex.acquire(timeout=_LOOP_WAIT):
            return None
        try:
            return _Begun(self) if self._begin() is None else None
        finally:
            self.mutex.release()

    @property
    def in_transaction(self) -> bool:
        return self._thread == threading.get_ident()

    def lock(self, *names: object) -> None:
        """A SQLite transaction already excludes every other."""

    def __enter__(self) -> None:
        if error := self._begin():
            self._wait_while_busy(error, self._begin)

    def _begin(self) -> sqlite3.Error | None:
        """Begin a transaction, or go one level deeper. Returns the error if the store is busy."""
        interrupts.hold()
        self.mutex.acquire()
        began = False
        try:
            if not self._depth:
                (self._cursor or self._open()).execute("BEGIN IMMEDIATE")
                self._locked_since, self._thread = None, threading.get_ident()
            self._depth, began = self._depth + 1, True
        except sqlite3.Error as error:
            return self._if_busy(error)
        finally:
            if not began:
                self.mutex.release()
                interrupts.release()
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._depth -= 1
            if self._depth:
                return
            self._thread = 0
            if error is None:
                self.change("COMMIT")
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
        begun = self._syncs_begun
        try:
            journal = self._journal
            if journal is None:
                with self.mutex:
                    self.rows("SELECT count(*) FROM meta")  # makes sure that the file exists
                    journal = self._journal = _Journal(f"{self.path}-wal")
            with self._sync_lock:
                # Any sync that began after this call did covers its commits, so waiters share one.
                if self._syncs_ended <= begun:
                    self._syncs_begun += 1
                    journal.sync()
                    self._syncs_ended = self._syncs_begun
        except OSError as error:
            raise StoreError(
                f"The store {self.path} can't be synced: {error.strerror}. {_FIXES['SQLITE_IOERR']}"
            ) from None

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        found = self._fetch(sql, parameters)
        if type(found) is not list:
            found = self._wait_while_busy(found, lambda: self._fetch(sql, parameters))
        rows: list[Any] = found
        return rows

    def change(self, sql: str, parameters: Parameters = ()) -> sqlite3.Cursor:
        try:
            return (self._cursor or self._open()).execute(sql, parameters)
        except sqlite3.Error as error:
            self._disconnect()
            raise self._failure(error) from None

    def changed(self, sql: str, parameters: Parameters = ()) -> int:
        return self.change(sql, parameters).rowcount

    def format_version(self) -> int:
        ((owner, version, tables),) = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (tables or not self._writable):
            raise StoreError(f"{self.path} is not a gateway store. Name another file.")
        refuse_if_newer(self.name, version)
        return int(version)

    @contextlib.contextmanager
    def migration(self) -> Iterator[None]:
        self._lock_wait = _MIGRATION_WAIT  # another process may be migrating a large store
        try:
            with self:
                yield
                self.change(f"PRAGMA user_version = {FORMAT_VERSION}")
        finally:
            self._lock_wait = LOCK_WAIT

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

    def _fetch(self, sql: str, parameters: Parameters) -> Any:
        """Return the rows, or the error if the store is busy."""
        with self.mutex:
            try:
                return (self._cursor or self._open()).execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                return self._if_busy(error)

    def _if_busy(self, error: sqlite3.Error) -> sqlite3.Error:
        """Return the error if waiting could cure it, and else raise StoreError."""
        if self._depth or not (getattr(error, "sqlite_errorname", "") or "").startswith(
            "SQLITE_BUSY"
        ):
            self._disconnect()
            raise self._failure(error) from None
        return error

    def _wait_while_busy(self, outcome: Any, attempt: Callable[[], Any]) -> Any:
        """Try again until another process lets go. The mutex is free between the tries.

        Threads share one time limit, so that ten of them don't wait ten times as long. Each of
        ten also pauses ten times as long, so that their tries don't slow the lock's holder.
        """
        pauses = itertools.chain(_BUSY_PAUSES, itertools.repeat(_BUSY_PAUSES[-1]))
        self._waiting.add(threading.get_ident())
        try:
            while isinstance(outcome, sqlite3.Error):
                now, since = time.monotonic(), self._locked_since
                if since is None or now > self._last_found_locked + _LOCK_GAP:
                    since = self._locked_since = now
                self._last_found_locked = now
                if now >= since + self._lock_wait:
                    raise self._failure(outcome)
                time.sleep(min(next(pauses) * len(self._waiting), _LONGEST_PAUSE))
                outcome = attempt()
        finally:
            self._waiting.discard(threading.get_ident())
        return outcome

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
        cursor = self._connect(0).cursor()
        cursor.execute("PRAGMA synchronous = NORMAL")
        cursor.execute("PRAGMA fullfsync = ON")
        # Each checkpoint syncs twice, so they are made rare. The limit shrinks a grown log.
        cursor.execute("PRAGMA wal_autocheckpoint = 4000")
        cursor.execute("PRAGMA journal_size_limit = 17000000")
        self._cursor = cursor
        return cursor

    def _disconnect(self) -> None:
        self.epoch += 1
        if self._cursor is not None:
            with contextlib.suppress(sqlite3.Error):
                self._cursor.connection.close()
        self._cursor = self._journal = None

    def _create(self) -> None:
        if self.rows("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"The store {self.path} must be on a local disk. Name another file.")
        with self:
            if not self.format_version():  # another process may have got here first
                self.run_script(VERSION_1)
                self.change(f"PRAGMA application_id = {APPLICATION_ID}")
                self.change("PRAGMA user_version = 1")

    def _failure(self, error: sqlite3.Error) -> StoreError:
        code = "_".join((getattr(error, "sqlite_errorname", None) or "").split("_")[:2])
        return StoreError(
            f"The store {self.path} can't be used: {error}. {_FIXES.get(code, '')}".strip()
        )


class _Begun:
    """A transaction that has begun already, for a `with` block to end."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._database.__exit__(kind, error, traceback)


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


def before_fork() -> None:
    """SQLite's locks don't survive a fork, so no connection may cross one."""
    held = sorted(_open_databases, key=id)
    for database in held:
        database.mutex.acquire()
        database._disconnect()
    _forking.held = held


def after_fork(*, in_child: bool = False) -> None:
    while _forking.held:
        database = _forking.held.pop()
        if in_child:
            database._sync_lock = threading.Lock()
        database.mutex.release()
