"""Transactions in PostgreSQL. A transaction waits only for those that lock the same names.

A transaction's writes are held back and sent with its next read, or with its commit.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from psycopg import RawCursor

from gateway.base import interrupts
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import LOCK_WAIT, Database, InDoubt, Parameters
from gateway.store.dialect import POSTGRESQL
from gateway.store.location import Address
from gateway.store.postgres import schema
from gateway.store.postgres.connection import (
    BEGIN,
    COMMIT,
    LONG_TIMEOUT,
    Connection,
    Statement,
    StatementFailed,
    Target,
    Unprepared,
    rows_of,
)
from gateway.store.postgres.pool import PersistentConnection, Pool
from gateway.store.postgres.snapshot import PostgresSnapshot
from gateway.store.schema import FORMAT_VERSION, SET_META

CLOCK = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"

_COUNT_COMMIT = Unprepared(
    "INSERT INTO writers VALUES (?1, CASE WHEN current_setting('gateway.writer', true) = ?1 "
    f"THEN CAST(?2 AS bigint) END, NULL, {CLOCK}) "
    "ON CONFLICT (id) DO UPDATE SET commits = excluded.commits, used = excluded.used"
)
_UNSYNCED: Statement = ("SET LOCAL synchronous_commit = off", ())
# Syncing a commit that writes also syncs every earlier commit.
_SYNC = "UPDATE writers SET used = used WHERE id = ?"
_FENCE = (
    f"INSERT INTO writers VALUES (?, 0, 0, {CLOCK}) "
    "ON CONFLICT (id) DO UPDATE SET fenced = writers.commits RETURNING commits"
)
_CLOCK_EVERY = 1.0
_RETRY_PAUSE = 0.1
_DOUBT_WAIT = LOCK_WAIT / 5


class Transaction:
    """The state of one thread's transaction, from the outermost `with` to its end."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.head = connection, connection.head
        self.unsent: list[Statement] = [BEGIN]
        self.locked: set[object] = set()
        self.after_commit: set[Callable[[], object]] = set()
        self.has_written = self.has_begun = self.sync_after_unlock = self.is_migration = False

    def send(self, statement: Statement) -> RawCursor[Any]:
        statements, self.unsent, self.has_begun = [*self.unsent, statement], [], True
        if self.is_migration:
            # After an ALTER in a pipeline, psycopg would lose a prepared statement that it uses.
            return self.connection.send(statements, prepare=False, timeout=LONG_TIMEOUT)
        return self.connection.send(statements)


class _PerThread(threading.local):
    transaction: Transaction | None = None


class PostgresDatabase(Database):
    dialect, is_local, news_every = POSTGRESQL, False, 5.0
    _clock: tuple[float, float, float]  # the server's time; our monotonic and wall time then

    def __init__(self, address: Address, *, create: bool) -> None:
        super().__init__()
        self.target, self.name = Target(address), str(address)
        self.pool = Pool(self.target)
        self._local = _PerThread()
        self._channel = f"gateway_{self.target.lock_key('news') % 2**64:x}"
        self._listeners: list[threading.Event] = []
        on_fork(self, PostgresDatabase._after_fork)
        try:
            with self._borrowed() as connection:
                schema.create_if_empty(connection, self.target, create=create)
            self._read_clock()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def transaction(self, *names: object) -> Iterator[Transaction]:
        if (outer := self._local.transaction) is not None:
            self.lock(*names)
            yield outer
            return
        interrupts.hold()
        try:
            current = self._local.transaction = Transaction(self.pool.take())
            try:
                self.lock(*names)
                yield current
            except BaseException:
                self._roll_back(current)
                raise
            self._commit(current)
        finally:
            self._note_write()
            interrupts.release()

    def format_version(self) -> int:
        return schema.format_version(self.rows, self.target)

    @contextlib.contextmanager
    def migration(self) -> Iterator[None]:
        with self.transaction() as current:
            current.is_migration = True
            self.change("SET LOCAL lock_timeout = 0")
            self.lock("migration")
            is_needed = self.format_version() < FORMAT_VERSION
            for statement in schema.assign_positions(self.target):  # the migration reads the log
                self.change(*statement)
            yield
            if is_needed:
                self.run_script(schema.OWN_VERSION_2)
                self.change(SET_META, (schema.FORMAT, str(FORMAT_VERSION)))

    def run_script(self, script: str) -> None:
        super().run_script(schema.translated(script))

    def lock(self, *names: object) -> None:
        if (current := self._local.transaction) is not None:
            new = {name for name in names if name is not None} - current.locked
            current.locked |= new
            for number in sorted(map(self.target.lock_key, new)):
                current.unsent.append(("SELECT pg_advisory_xact_lock(?)", (number,)))

    def lock_contended(self, *names: object) -> None:
        self.lock(*names)
        if names and (current := self._local.transaction) is not None:
            current.sync_after_unlock = True

    @property
    def in_transaction(self) -> bool:
        return self._local.transaction is not None

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        if (current := self._local.transaction) is not None:
            return rows_of(current.send((sql, parameters)))
        with self._borrowed() as connection:
            return connection.rows((sql, parameters))

    def select_for_update(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self.rows(f"{sql} FOR UPDATE" if self.in_transaction else sql, parameters)

    def change(self, sql: str, parameters: Parameters = ()) -> None:
        self._writing().unsent.append((sql, parameters))

    def changed(self, sql: str, parameters: Parameters = ()) -> int:
        return self._writing().send((sql, parameters)).rowcount

    def sync(self) -> None:
        """Every commit is synced already."""

    def check_present(self, *, at_once: bool = False) -> None:
        """Nothing needs checking: the server refuses a write to a table that is gone."""

    def true_time(self) -> float:
        """Return the server's time. It is read once a second, and estimated in between."""
        _, ticks, wall = self._clock
        # The monotonic clock stops while a laptop sleeps, and the wall clock may be set.
        if max(time.monotonic() - ticks, abs(time.time() - wall)) > _CLOCK_EVERY:
            self._clock = (self._estimate(), time.monotonic(), time.time())
            try:
                self._read_clock()
            except StoreError:
                if self.in_transaction:
                    raise
                # Failing may have taken long, and the next use must not wait for that again.
                self._clock = (self._estimate(), time.monotonic(), time.time())
        return self._estimate()

    def fresh_time(self) -> float:
        self._read_clock()
        return self._estimate()

    def snapshot(self) -> PostgresSnapshot:
        return PostgresSnapshot(self.target)

    def aside(self) -> contextlib.nullcontext[Database]:
        return contextlib.nullcontext(self)

    def erasing(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def notify(self) -> None:
        self.change(f"NOTIFY {self._channel}")
        self._writing().after_commit.add(self._wake_listeners)

    @contextlib.contextmanager
    def listening(self, wake: threading.Event) -> Iterator[Callable[[], object]]:
        listener = PersistentConnection(self.target, (f"LISTEN {self._channel}", ()), wake.set)
        self._listeners.append(wake)
        try:
            listener.start()
            yield object  # a new value every time, so every wake-up counts as a change
        finally:
            self._listeners.remove(wake)
            listener.close()

    def close(self) -> None:
        self.pool.close()

    def _wake_listeners(self) -> None:
        for wake in self._listeners[:]:
            wake.set()

    def _estimate(self) -> float:
        reading, ticks, _ = self._clock
        return reading + time.monotonic() - ticks

    def _read_clock(self) -> None:
        """Read the server's clock. The reading is old on arrival, so no estimate runs ahead."""
        ((reading,),) = self.rows(f"SELECT {CLOCK}")
        self._clock = (reading, time.monotonic(), time.time())

    def _writing(self) -> Transaction:
        current = self._local.transaction
        assert current is not None, "a change needs a transaction"
        current.has_written = True
        return current

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        connection = self.pool.take()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        finally:
            self.pool.give_back(connection)

    def _roll_back(self, current: Transaction) -> None:
        try:
            if current.has_begun and not current.connection.closed:
                with contextlib.suppress(StoreError):  # the original error gives the cause
                    current.connection.send([("ROLLBACK", ())], prepare=False)
        finally:
            self._end(current)

    def _commit(self, current: Transaction) -> None:
        connection = current.connection
        sync_later = current.has_written and current.sync_after_unlock
        in_doubt, committed = current.has_written and not connection.closed, False
        if current.has_written:
            connection.commits += 1
            current.unsent.append((_COUNT_COMMIT, (connection.id, connection.commits)))
        if sync_later:
            current.unsent.append(_UNSYNCED)
        try:
            try:
                if current.has_written or current.has_begun:
                    current.send(COMMIT)
                connection.head, committed = current.head, True
                if sync_later:
                    connection.send([BEGIN, (_SYNC, (connection.id,)), COMMIT])
            finally:
                self._end(current)
        except StoreError as error:
            if not in_doubt or (isinstance(error, StatementFailed) and not committed):
                raise
            self._resolve(connection, error)
        finally:
            for callback in current.after_commit:
                callback()

    def _end(self, current: Transaction) -> None:
        self._local.transaction = None
        self.pool.give_back(current.connection)

    def _resolve(self, lost: Connection, error: StoreError) -> None:
        """Find out whether a commit that was cut off took effect, and raise unless it did.

        The question fences the lost connection, so its commit can't arrive after the answer.
        """

        @functools.cache
        def happened() -> bool:
            with self._borrowed() as connection:
                found = connection.rows(BEGIN, (_FENCE, (lost.id,)))
                connection.send([COMMIT])
            return bool(found[0][0] >= lost.commits)

        give_up = time.monotonic() + _DOUBT_WAIT
        while time.monotonic() < give_up:
            try:
                committed = happened()
            except StoreError:
                time.sleep(_RETRY_PAUSE)
            else:
                if committed:
                    return
                raise error
        raise InDoubt(str(error), happened)

    def _after_fork(self) -> None:
        self._local, self.mutex = _PerThread(), threading.RLock()
        self._listeners = []
