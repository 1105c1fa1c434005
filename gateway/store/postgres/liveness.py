"""Which gateways are alive. Each holds an advisory lock, which the server frees when it goes."""

from __future__ import annotations

import os
import threading
import time
import weakref

from gateway.base.forks import on_fork
from gateway.store.postgres.database import CLOCK, PostgresDatabase
from gateway.store.postgres.tether import Tether

GRACE = 3.0  # seconds for a gateway to take its lock again, as after a restart of the server

_FORGOTTEN_AFTER = 60.0
_WRITERS_ARE_KEPT = 30 * 86400
# Those who ask take turns by ?2, or one would take another's try for the owner's hold.
_IS_HELD = (
    "SELECT pg_advisory_lock(?2) IS NULL, "
    "CASE WHEN pg_try_advisory_lock(?1) THEN NOT pg_advisory_unlock(?1) ELSE true END, "
    "pg_advisory_unlock(?2)"
)


class LockLiveness:
    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._reset()
        on_fork(self, LockLiveness._reset)

    def _reset(self) -> None:
        self._name, self._lock = "", threading.Lock()
        self._tether: Tether | None = None
        self._missing: dict[str, tuple[float, int]] = {}

    def own_name(self) -> str:
        return self._name or self._register()

    def is_alive(self, name: str) -> bool:
        if name == self._name:
            return True
        turn = self._database.target.number_for(("asking", name))
        ((_, held, _),) = self._database.rows(_IS_HELD, (self._number(name), turn))
        if held:
            self._missing.pop(name, None)
        return bool(held)

    def is_dead(self, name: str) -> bool:
        """Missing for some time, during which this gateway could reach the server."""
        if self.is_alive(name):
            return False
        now, failures = time.monotonic(), self._database.pool.failures
        since, failures_then = self._missing.get(name, (now, failures))
        if failures != failures_then or now > since + _FORGOTTEN_AFTER:
            since = now
        self._missing[name] = (since, failures)
        return now >= since + GRACE

    def forget_the_dead(self) -> None:
        for name, (since, _) in list(self._missing.items()):
            if time.monotonic() > since + _FORGOTTEN_AFTER:
                self._missing.pop(name, None)
        with self._database.transaction("writers"):
            sql = f"DELETE FROM writers WHERE used < {CLOCK} - {_WRITERS_ARE_KEPT}"
            self._database.change(sql)

    def close(self) -> None:
        if self._tether is not None:
            self._tether.close()

    def _register(self) -> str:
        with self._lock:
            if not self._name:
                name = f"{os.getpid()}-{os.urandom(6).hex()}"
                # Shared, so that a connection of its own that lingers is not in the way.
                hold = ("SELECT pg_advisory_lock_shared(?)", (self._number(name),))
                tether = Tether(self._database.target, hold)
                tether.connect()
                tether.keep_up()
                weakref.finalize(self, tether.close)
                self._name, self._tether = name, tether
            return self._name

    def _number(self, name: str) -> int:
        return self._database.target.number_for(("owner", name))
