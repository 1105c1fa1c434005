"""Each connection leases a hash chain, and appends to it without waiting for other connections.

Chains are reused, so their number is the most connections that have ever written at one time.
"""

from __future__ import annotations

import hashlib
from typing import Any

from gateway.store.log import NO_PREVIOUS, Log, record_hash
from gateway.store.postgres.database import PostgresDatabase

# The lock lasts as long as the connection, so the next holder sees all the earlier commits.
_LEASE = (
    "SELECT number, (SELECT value FROM meta WHERE name = 'id') "
    "FROM generate_series(1, CAST(current_setting('max_connections') AS integer)) AS number "
    "WHERE pg_try_advisory_lock(?, number) LIMIT 1"
)
_HEAD = (
    "SELECT seq, hash FROM chains WHERE chain = ?1 "
    "UNION ALL SELECT seq, hash FROM arrivals WHERE chain = ?1 ORDER BY seq DESC LIMIT 1"
)


class OwnChains(Log):
    _database: PostgresDatabase

    def append(self, kind: str, call: str | None, fields: dict[str, Any]) -> None:
        with self._database.transaction() as current:
            if current.head is None:
                current.head = current.connection.head = self._lease()
            chain, seq, previous = current.head
            body = self._body(chain, seq + 1, previous, kind, call, fields)
            current.head = (chain, seq + 1, record_hash(body))
            row = (chain, seq + 1, call, current.head[2], body.decode())
            self._database.change("INSERT INTO arrivals VALUES (?, ?, ?, ?, ?)", row)
            current.after_commit.add(self._schedule_maintenance)

    def _lease(self) -> tuple[str, int, str]:
        database = self._database
        ((number, store),) = database.rows(_LEASE, (database.target.lock_key("chains", 4),))
        chain = hashlib.sha256(f"{store} {number}".encode()).hexdigest()[:12]
        seq, hash = next(iter(database.rows(_HEAD, (chain,))), (0, NO_PREVIOUS))
        return chain, seq, hash

    def _schedule_maintenance(self) -> None:
        with self._database.mutex:
            if not self._maintenance.due:
                self._maintenance.schedule()
