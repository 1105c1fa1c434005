"""Reading a PostgreSQL store, on a connection of its own."""

from __future__ import annotations

from typing import Any

from gateway.base import diagnostics
from gateway.store.database import Parameters, Snapshot
from gateway.store.dialect import POSTGRESQL
from gateway.store.postgres.connection import (
    BEGIN,
    COMMIT,
    LONG_TIMEOUT,
    Connection,
    StatementFailed,
    Target,
)
from gateway.store.postgres.schema import assign_positions

_READ_ONLY = ("42501", "25006")  # the errors of a role or a server that may not write
_ALTERED = """
WITH own AS (SELECT oid FROM pg_namespace WHERE nspname = ?),
tables AS (
    SELECT * FROM pg_class WHERE relnamespace IN (TABLE own) AND relkind NOT IN ('i', 'S')
), found AS (
    SELECT 'table' AS kind, relname AS name FROM tables
    WHERE relkind != 'r' OR relpersistence != 'p' OR relrowsecurity
        OR oid IN (SELECT inhparent FROM pg_inherits)
    UNION SELECT 'trigger', tgname FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM tables)
    UNION SELECT 'rule', rulename FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM tables)
    UNION SELECT 'function', proname FROM pg_proc WHERE pronamespace IN (TABLE own)
    UNION SELECT 'operator', oprname FROM pg_operator WHERE oprnamespace IN (TABLE own)
    UNION SELECT 'column', attname FROM pg_attribute
    WHERE attnum > 0 AND NOT attisdropped
        AND attrelid IN (SELECT oid FROM tables WHERE relname IN ('records', 'blocks', 'meta'))
        AND atttypid != CAST('bigint' AS regtype)
        AND (atttypid, attcollation) != (CAST('text' AS regtype), CAST('"C"' AS regcollation))
)
SELECT CAST(kind AS text), CAST(name AS text) FROM found ORDER BY 1, 2
"""


class PostgresSnapshot(Snapshot):
    dialect = POSTGRESQL

    def __init__(self, target: Target, *, with_arrivals: bool = True) -> None:
        self._target, self._with_arrivals = target, with_arrivals

    def _open(self) -> None:
        self._connection = Connection(self._target)
        if not (self._with_arrivals and self.query("SELECT 1 FROM arrivals LIMIT 1")):
            return
        try:
            self._connection.send([BEGIN, *assign_positions(self._target), COMMIT], prepare=False)
        except StatementFailed as error:
            if error.code not in _READ_ONLY:
                raise
            self._connection = Connection(self._target)
            diagnostics.warning(
                "newest_records_left_out",
                "The newest records are left out until a gateway has put them in order, which a "
                "running one does within a second. This connection may only read.",
            )

    def __exit__(self, *details: object) -> None:
        self._connection.close()

    def another(self) -> PostgresSnapshot:
        return PostgresSnapshot(self._target, with_arrivals=False)

    def query(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self._connection.rows((sql, parameters), timeout=LONG_TIMEOUT)

    def altered(self) -> str | None:
        for kind, name in self.query(_ALTERED, (self._target.schema,)):
            return f"{kind} `{name}`"
        return None
