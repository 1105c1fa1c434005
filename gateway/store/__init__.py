"""What outlives a process: sessions, budgets, requests and the log."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from gateway.base.errors import StoreError, needs_extra
from gateway.store import background
from gateway.store.checkpoints import Checkpoints
from gateway.store.counters import Counters
from gateway.store.database import Database, ProcessLiveness, no_store
from gateway.store.effects import Effects
from gateway.store.keys import Keys, key_source, load_keys
from gateway.store.location import Address, Location, StoreLocation, locate, store_files
from gateway.store.log import Log
from gateway.store.maintenance import Maintenance
from gateway.store.requests import ApprovalGrants, Requests, StoredRequest
from gateway.store.retry_queue import WriteRetryQueue
from gateway.store.sessions import Sessions
from gateway.store.sqlite.checkpoints import CheckpointFile
from gateway.store.sqlite.database import SqliteDatabase, create_private_file
from gateway.store.sqlite.liveness import FileLiveness
from gateway.store.sqlite.log import SharedChain
from gateway.store.watch import Watch

__all__ = ["Location", "Store", "StoreLocation", "locate", "store_files"]


class Store:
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
        self.write_eventually, self.catch_up = self.retry_queue.write, self.retry_queue.catch_up
        try:
            if create and not self.checkpoints.exist():
                self.maintenance.checkpoint()  # so that a log without any is never an honest one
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
    def sessions(self) -> Sessions:
        return Sessions(self.database, self.keys)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.database, self.keys)

    @cached_property
    def requests(self) -> Requests:
        return Requests(self.database, self.keys)

    @cached_property
    def grants(self) -> ApprovalGrants:
        return ApprovalGrants(self.database, self.keys)

    def end_request(self, request: StoredRequest, status: str, content: str) -> bool:
        """Give the call a final result, so that it can't run later. False if it has changed."""
        with self.transaction(request.id):
            if self.requests.find(request.id) != request:
                return False
            tool, rule = request.details["tool"], next(iter(request.details["asks"]))
            self.effects.remember(request.id, [request.id, tool, status, content, None, rule])
            self.requests.close(request.id)
            self.log.append("outcome", request.id, {"status": status, "message": content})
        return True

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
