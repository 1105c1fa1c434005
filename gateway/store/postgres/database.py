"""Transactions in PostgreSQL. They wait only for those that name the same things.

A transaction's writes are held back and sent with its next read, or with its commit.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base import interrupts
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import LOCK_WAIT, Database, InDoubt, Parameters
from gateway.store.dialect import POSTGRESQL
from gateway.store.location import Address
from gateway.store.postgres import schema
from gateway.store.postgres.link import Link, Refused, Statement, Target, refuse_shared_sessions
from gateway.store.postgres.pool import Pool
from gateway.store.postgres.snapshot import PostgresSnapshot
from gateway.store.postgres.tether import Tether

CLOCK = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"

_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
_COMMIT: Statement = ("COMMIT", ())
_COUNT_COMMIT = (
    "INSERT INTO writers VALUES (?1, CASE WHEN current_setting('gateway.writer', true) = ?1 "
    f"THEN CAST(?2 AS bigint) END, NULL, {CLOCK}) "
    "ON CONFLICT (id) DO UPDATE SET commits = excluded.commits, used = excluded.used"
)
_UNSYNCED: Statement = ("SET LOCAL synchronous_commit = off", ())
# Any commit that writes is synced with all that came before it.
_SYNC = "UPDATE writers SET used = used WHERE id = ?"
_FENCE = (
    f"INSERT INTO writers VALUES (?, 0, 0, {CLOCK}) "
    "ON CONFLICT (id) DO UPDATE SET fenced = writers.commits RETURNING commits"
)
_CLOCK_EVERY = 1.0
_RETRY_PAUSE = 0.1
_DOUBT_WAIT = LOCK_WAIT / 5


class Transaction:
    """One thread's, from the outermost `with` to its end."""

    def __init__(self, link: Link) -> None:
        self.link, self.head = link, link.head
        self.unsent: list[Statement] = [_BEGIN]
        self.excluded: set[object] = set()
        self.afterwards: set[Callable[[], object]] = set()
        self.has_written = self.has_begun = self.syncs_afterwards = False

    def send(self, statement: Statement) -> Any:
        statements, self.unsent, self.has_begun = [*self.unsent, statement], [], True
        return self.link.send(statements)


class _PerThread(threading.local):
    transaction: Transaction | None = None


class PostgresDatabase(Database):
    dialect, news_every = POSTGRESQL, 5.0
    _clock: tuple[float, float, float]  # the server's, and this machine's two at that moment

    def __init__(self, address: Address, *, create: bool) -> None:
        super().__init__()
        self.target, self.name = Target(address), str(address)
        self.pool = Pool(self.target)
        self._own = _PerThread()
        self._channel = f"gateway_{self.target.number_for('news') % 2**64:x}"
        on_fork(self, PostgresDatabase._after_fork)
        try:
            refuse_shared_sessions(self.target)
            with self._borrowed() as link:
                schema.prepare(link, self.target, create=create)
            self._read_clock()
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def transaction(self, *names: object) -> Iterator[Transaction]:
        if (outer := self._own.transaction) is not None:
            self.lock(*names)
            yield outer
            return
        interrupts.hold()
        try:
            current = self._own.transaction = Transaction(self.pool.take())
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

    def one_record(self) -> contextlib.AbstractContextManager[Transaction]:
        return self.transaction()

    def lock(self, *names: object) -> None:
        if (current := self._own.transaction) is not None:
            new = {name for name in names if name is not None} - current.excluded
            current.excluded |= new
            for number in sorted(map(self.target.number_for, new)):
                current.unsent.append(("SELECT pg_advisory_xact_lock(?)", (number,)))

    def lock_contended(self, *names: object) -> None:
        self.lock(*names)
        if names and (current := self._own.transaction) is not None:
            current.syncs_afterwards = True

    @property
    def in_transaction(self) -> bool:
        return self._own.transaction is not None

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        if (current := self._own.transaction) is not None:
            return current.link.rows_of(current.send((sql, parameters)))
        with self._borrowed() as link:
            return link.rows((sql, parameters))

    def select_for_update(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self.rows(f"{sql} FOR UPDATE" if self.in_transaction else sql, parameters)

    def change(self, sql: str, parameters: Parameters = ()) -> None:
        self._writing().unsent.append((sql, parameters))

    def changed(self, sql: str, parameters: Parameters = ()) -> int:
        return int(self._writing().send((sql, parameters)).command_tuples or 0)

    def sync(self) -> None:
        """Every commit is synced already."""

    def check_present(self, *, at_once: bool = False) -> None:
        """A server takes no write for tables that are gone."""

    def true_time(self) -> float:
        """Read once a second. If the server is away, its last reading is carried forward."""
        _, ticks, wall = self._clock
        # The steady clock stops while a laptop sleeps, and the other may be set at any time.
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

    @contextlib.contextmanager
    def listening(self, wake: threading.Event) -> Iterator[Callable[[], object]]:
        tether = Tether(self.target, (f"LISTEN {self._channel}", ()), wake.set)
        with contextlib.closing(tether):
            tether.keep_up()
            yield object

    def close(self) -> None:
        self.pool.close()

    def _estimate(self) -> float:
        reading, ticks, _ = self._clock
        return reading + time.monotonic() - ticks

    def _read_clock(self) -> None:
        """The reading is as of its sending, so the estimate is never ahead."""
        ((reading,),) = self.rows(f"SELECT {CLOCK}")
        self._clock = (reading, time.monotonic(), time.time())

    def _writing(self) -> Transaction:
        current = self._own.transaction
        assert current is not None, "a change needs a transaction"
        current.has_written = True
        return current

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Link]:
        link = self.pool.take()
        try:
            yield link
        except BaseException:
            link.close()
            raise
        finally:
            self.pool.give_back(link)

    def _roll_back(self, current: Transaction) -> None:
        try:
            if current.has_begun and not current.link.closed:
                with contextlib.suppress(StoreError):  # the error in hand says why
                    current.link.send([("ROLLBACK", ())])
        finally:
            self._end(current)

    def _commit(self, current: Transaction) -> None:
        link, sync_later = current.link, current.has_written and current.syncs_afterwards
        in_doubt, committed = current.has_written and not link.closed, False
        if current.has_written:
            link.commits += 1
            current.unsent.append((_COUNT_COMMIT, (link.id, link.commits)))
        if sync_later:
            current.unsent.append(_UNSYNCED)
        try:
            try:
                if current.has_written or current.has_begun:
                    current.send(_COMMIT)
                link.head, committed = current.head, True
                if sync_later:
                    link.send([_BEGIN, (_SYNC, (link.id,)), _COMMIT])
            finally:
                self._end(current)
        except StoreError as error:
            if not in_doubt or (isinstance(error, Refused) and not committed):
                raise
            self._resolve(link, error)
        finally:
            for follow_up in current.afterwards:
                follow_up()

    def _end(self, current: Transaction) -> None:
        self._own.transaction = None
        self.pool.give_back(current.link)

    def _resolve(self, lost: Link, error: StoreError) -> None:
        """Returns if the commit that was cut off did happen."""

        @functools.cache
        def happened() -> bool:
            with self._borrowed() as link:
                found = link.rows(_BEGIN, (_FENCE, (lost.id,)))
                link.send([_COMMIT])
            return bool(found[0][0] >= lost.commits)

        give_up = time.monotonic() + _DOUBT_WAIT
        while time.monotonic() < give_up:
            try:
                did = happened()
            except StoreError:
                time.sleep(_RETRY_PAUSE)
            else:
                if did:
                    return
                raise error
        raise InDoubt(str(error), happened)

    def _after_fork(self) -> None:
        self._own, self.mutex = _PerThread(), threading.RLock()
