"""Reading a PostgreSQL store, on a connection of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from gateway.base import diagnostics
from gateway.store.database import Parameters, Snapshot
from gateway.store.dialect import POSTGRESQL
from gateway.store.postgres.link import Link, Refused, Statement, Target
from gateway.store.postgres.placing import placing

_AT_ONCE = 256
_PATIENCE = 120  # times the usual: a search may read the whole log
_READ_ONLY = ("42501", "25006")
_BEGIN: list[Statement] = [
    ("SET idle_in_transaction_session_timeout = 0", ()),  # it may feed a pager
    ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", ()),
]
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

    def __init__(self, target: Target, *, place: bool = True) -> None:
        self._target, self._place = target, place
        self._cursors = itertools.count()
        self._spent: list[Statement] = []

    def _begin(self) -> None:
        self._link = Link(self._target)
        waiting = self._place and self._link.rows(("SELECT 1 FROM arrivals LIMIT 1", ()))
        if waiting:
            self._place_the_newest()
        self._link.send(_BEGIN, prepare=False)

    def _place_the_newest(self) -> None:
        steps = [("BEGIN ISOLATION LEVEL READ COMMITTED", ()), *placing(self._target)]
        try:
            self._link.send([*steps, ("COMMIT", ())], prepare=False)
        except Refused as refused:
            if refused.code not in _READ_ONLY:
                raise
            self._link = Link(self._target)
            diagnostics.log(
                "warning",
                "The newest records are left out until a gateway has put them in order, which a "
                "running one does within a second. This connection may only read.",
            )

    def __exit__(self, *details: object) -> None:
        self._link.close()

    def another(self) -> PostgresSnapshot:
        return PostgresSnapshot(self._target, place=False)

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return self._link.rows((sql, parameters), patience=_PATIENCE)

    def stream(self, sql: str, parameters: Parameters = ()) -> Iterator[Any]:
        name = f"rows_{next(self._cursors)}"
        first = [*self._spent, (f"DECLARE {name} NO SCROLL CURSOR FOR {sql}", parameters)]
        self._spent = []
        while True:
            fetch = (f"FETCH {_AT_ONCE} FROM {name}", ())
            rows = self._link.rows(*first, fetch, prepare=False, patience=_PATIENCE)
            yield from rows
            if len(rows) < _AT_ONCE:
                self._spent.append((f"CLOSE {name}", ()))
                return
            first = []

    def altered(self) -> str | None:
        for kind, name in self.rows(_ALTERED, (self._target.schema,)):
            return f"{kind} `{name}`"
        return None
