"""Which gateways are alive. Each holds an advisory lock, which is freed when it disconnects."""

from __future__ import annotations

import os
import threading
import time
import weakref

from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import CLOSED
from gateway.store.postgres.database import CLOCK, PostgresDatabase
from gateway.store.postgres.pool import PersistentConnection

GRACE = 3.0  # seconds for a gateway to take its lock again, as after a restart of the server

_FORGOTTEN_AFTER = 60.0
_WRITERS_ARE_KEPT = 30 * 86400
# The test takes lock ?1 for a moment. Lock ?2 keeps two tests apart, so that one test does not
# mistake the other for the living gateway.
_IS_HELD = (
    "SELECT pg_advisory_lock(?2) IS NULL, "
    "CASE WHEN pg_try_advisory_lock(?1) THEN NOT pg_advisory_unlock(?1) ELSE true END, "
    "pg_advisory_unlock(?2)"
)
# Each advisory lock that another session holds: whether it is shared, and its key or first key.
_OTHERS_LOCKS = (
    "SELECT mode = 'ShareLock', CASE objsubid WHEN 2 THEN CAST(classid AS integer) "
    "ELSE (CAST(classid AS bigint) << 32) | CAST(objid AS bigint) END FROM pg_locks "
    "WHERE locktype = 'advisory' AND granted AND pid != pg_backend_pid() "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)
_NAMES_IN_LOG = (
    """SELECT DISTINCT (regexp_matches(body, '"owner":"([0-9]+-[0-9a-f]+)"', 'g'))[1] """
    "FROM records"
)


class LockLiveness:
    def __init__(self, database: PostgresDatabase) -> None:
        self._database, self._closed = database, False
        self._reset()
        on_fork(self, LockLiveness._reset)

    def _reset(self) -> None:
        self._name, self._lock = "", threading.Lock()
        self._connection: PersistentConnection | None = None
        self._missing: dict[str, tuple[float, int]] = {}

    def own_name(self) -> str:
        return self._name or self._register()

    def is_alive(self, name: str) -> bool:
        if name == self._name:
            return True
        turn = self._database.target.lock_key(("asking", name))
        ((_, held, _),) = self._database.rows(_IS_HELD, (self._lock_key(name), turn))
        if held:
            self._missing.pop(name, None)
        return bool(held)

    def is_dead(self, name: str) -> bool:
        """Return whether the lock has been free for GRACE, while the server was reachable."""
        if self.is_alive(name):
            return False
        now, failures = time.monotonic(), self._database.pool.failures
        since, failures_then = self._missing.get(name, (now, failures))
        if failures != failures_then or now > since + _FORGOTTEN_AFTER:
            since = now
        self._missing[name] = (since, failures)
        return now >= since + GRACE

    def is_any_alive(self) -> bool:
        """Look for a leased chain, and then for the lock of a gateway that the log names.

        A gateway leases a chain as soon as it records its policy. After a restart of the server,
        an idle gateway has only its own lock. That lock's key does not show which store it is for.
        """
        locks = self._database.rows(_OTHERS_LOCKS)
        if (False, self._database.target.lock_key("chains", 4)) in locks:
            return True
        shared = {key for is_shared, key in locks if is_shared}
        names = self._database.rows(_NAMES_IN_LOG) if shared else []
        return any(self._lock_key(name) in shared for (name,) in names)

    def forget_the_dead(self) -> None:
        for name, (since, _) in list(self._missing.items()):
            if time.monotonic() > since + _FORGOTTEN_AFTER:
                self._missing.pop(name, None)
        with self._database.transaction("writers"):
            sql = f"DELETE FROM writers WHERE used < {CLOCK} - {_WRITERS_ARE_KEPT}"
            self._database.change(sql)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.close()

    def _register(self) -> str:
        with self._lock:
            if self._closed:
                raise StoreError(CLOSED)
            if not self._name:
                name = f"{os.getpid()}-{os.urandom(6).hex()}"
                # The lock is shared, so a lost connection that lingers can't block the new one.
                hold = ("SELECT pg_advisory_lock_shared(?)", (self._lock_key(name),))
                connection = PersistentConnection(self._database.target, hold)
                connection.connect()
                connection.start()
                weakref.finalize(self, connection.close).atexit = False
                self._name, self._connection = name, connection
            return self._name

    def _lock_key(self, name: str) -> int:
        return self._database.target.lock_key(("owner", name))
