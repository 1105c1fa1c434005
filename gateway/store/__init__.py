"""What outlives a process: sessions, budgets, requests and the log."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import StoreError, needs_extra
from gateway.store import background, maintenance
from gateway.store.calls import Calls, Claims
from gateway.store.checkpoints import Checkpoints
from gateway.store.counters import Counters
from gateway.store.database import Database, ProcessLiveness, no_store
from gateway.store.keys import Keys, key_source, load_keys
from gateway.store.location import Address, Location, StoreLocation, locate, store_files
from gateway.store.log import Log
from gateway.store.maintenance import Maintenance
from gateway.store.migration import migrate
from gateway.store.requests import ApprovalGrants, Requests
from gateway.store.retry_queue import WriteRetryQueue
from gateway.store.sessions import Sessions
from gateway.store.sqlite import database as sqlite_database
from gateway.store.sqlite.checkpoints import CheckpointFile
from gateway.store.sqlite.database import SqliteDatabase, create_private_file
from gateway.store.sqlite.liveness import FileLiveness
from gateway.store.sqlite.log import SharedChain
from gateway.store.watch import Watch

__all__ = ["Location", "Store", "StoreLocation", "locate", "store_files"]

T = TypeVar("T")

_THREADS = 8  # on which async callers wait for the store


class Store:
    """Its coroutines take a `Caller`, and never make an event loop wait for a lock or a server."""

    database: Database
    liveness: ProcessLiveness
    checkpoints: Checkpoints
    log: Log

    def __init__(self, location: Location = None, *, create: bool = True) -> None:
        self.place = locate(location)
        if isinstance(self.place, Address):
            self._open_postgresql(self.place, create)
        else:
            self._open_sqlite(self.place, create)
        database = self.database
        self.transaction, self.snapshot = database.transaction, database.snapshot
        self.now, self.true_time = database.now, database.true_time
        self.counters, self.watch = Counters(database), Watch(database)
        self.retry_queue = WriteRetryQueue(database)
        self._threads = threads.BoundedPool(_THREADS)
        try:
            if create:
                _ = self._table_keys
                if not self.checkpoints.exist():
                    self.maintenance.checkpoint()  # so a log with no checkpoint is never honest
        except BaseException:
            database.close()
            raise

    def _open_sqlite(self, path: Path, create: bool) -> None:
        *_, checkpoints, key, owners = store_files(path)
        if create:
            create_private_file(path)
        elif not path.is_file():
            raise no_store(path)
        self.database = database = SqliteDatabase(path, writable=create)
        self.liveness, self.checkpoints = (
            FileLiveness(owners),
            CheckpointFile(checkpoints, lock=key),
        )
        self.maintenance = Maintenance(database, self.checkpoints, lambda: self.keys)
        self.log = SharedChain(database, self.maintenance)

    def _open_postgresql(self, address: Address, create: bool) -> None:
        try:
            from gateway.store import postgres
        except ImportError as error:
            raise StoreError(f"A PostgreSQL store {needs_extra('postgres')} ({error}).") from None
        if create:
            load_keys(address, create=False)  # before any table is made
        self.database = database = postgres.PostgresDatabase(address, create=create)
        self.liveness = postgres.LockLiveness(database)
        self.checkpoints = postgres.CheckpointTable(database)
        self.maintenance = Maintenance(database, self.checkpoints, lambda: self.keys)
        self.log = postgres.OwnChains(database, self.maintenance)

    @cached_property
    def keys(self) -> Keys:
        """Loaded on first use, because reading the log needs no key."""
        sql = "SELECT value FROM meta WHERE name = 'key'"
        known = self.database.rows(sql)
        keys = load_keys(self.place, create=not known)
        if not known:
            with self.transaction():
                first = "INSERT INTO meta VALUES ('key', ?) ON CONFLICT DO NOTHING"
                self.database.change(first, (keys.fingerprint,))
                known = self.database.rows(sql)
        if known[0][0] != keys.fingerprint:
            source = key_source(self.place)
            raise StoreError(f"{source} is another store's key. Put this one's back.")
        return keys

    @cached_property
    def _table_keys(self) -> Keys:
        """The keys, once the tables are migrated. Reading the log does not need this."""
        migrate(self.database, self.keys, self.liveness)
        return self.keys

    @cached_property
    def sessions(self) -> Sessions:
        return Sessions(self.database, self._table_keys)

    @cached_property
    def calls(self) -> Calls:
        return Calls(self.database, self._table_keys)

    @cached_property
    def claims(self) -> Claims:
        _ = self._table_keys
        return Claims(self.database)

    @cached_property
    def requests(self) -> Requests:
        return Requests(self.database, self._table_keys)

    @cached_property
    def grants(self) -> ApprovalGrants:
        return ApprovalGrants(self.database, self._table_keys)

    def expiry_time(self) -> float:
        """Return the time by which rows expire. A test's clock can't make that come early."""
        return min(self.now(), self.true_time())

    async def transact(
        self, caller: Caller, work: Callable[[], T], lock_keys: Sequence[object]
    ) -> T:
        """Run `work` in one transaction with these locks. Raises StoreError.

        Writes that failed earlier are made first, so nothing new starts while an outcome is owed.
        """
        if not caller.is_async:
            return self._transact(work, lock_keys)
        if not self.retry_queue.writes and (transaction := self.database.try_transaction()):
            with transaction:
                self.database.check_present()
                return work()
        return await caller.offload(partial(self._transact, work, lock_keys), self._threads)

    async def transact_eventually(
        self, caller: Caller, write: Callable[[], object], lock_keys: Sequence[object] = ()
    ) -> bool:
        """Like `transact`, for what has already happened. Returns false if the write is queued."""
        try:
            await self.transact(caller, write, lock_keys)
        except StoreError as error:
            self.retry_queue.add_failed(write, lock_keys, error)
            return False
        return True

    def write_eventually(self, write: Callable[[], object], *lock_keys: object) -> bool:
        """`transact_eventually`, for code that may block."""
        return run_blocking(self.transact_eventually(Caller(), write, lock_keys))

    async def read(self, caller: Caller, work: Callable[[], T]) -> T:
        """Run `work`, which reads the store and begins no transaction."""
        return work() if self.database.is_local else await caller.offload(work, self._threads)

    async def offload(self, caller: Caller, work: Callable[[], T]) -> T:
        """Run `work`, which may begin transactions, and waits for nothing but the store."""
        return await caller.offload(work, self._threads)

    async def sync(self, caller: Caller) -> None:
        """Make all that is committed survive a power cut. A server has done so at the commit."""
        if self.database.is_local:
            await caller.offload(self.database.sync, self._threads)

    def _transact(self, work: Callable[[], T], lock_keys: Sequence[object]) -> T:
        if self.retry_queue.writes:
            self.retry_queue.flush()
        with self.database.transaction(*lock_keys):
            self.database.check_present()
            return work()

    def close(self) -> None:
        """Sign the log, and free every connection and thread. Any thread may call this again."""
        if self.maintenance.is_running_on_this_thread():
            # A finalizer has interrupted maintenance, which can't be waited for from here.
            background.start("gateway-close", self.close)
            return
        self.watch.close()
        self.retry_queue.close()
        self.maintenance.close()
        self.liveness.close()
        self.database.close()


# Before a fork, Python calls these hooks in the reverse order. A maintenance run takes its own lock
# and then its database's mutex, so a fork must do the same, or each would wait for the other.
for _module in (sqlite_database, maintenance):
    os.register_at_fork(
        before=_module.before_fork,
        after_in_parent=_module.after_fork,
        after_in_child=partial(_module.after_fork, in_child=True),
    )
