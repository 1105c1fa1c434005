"""The store's tables in PostgreSQL: the shared ones, translated, and a few of its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from gateway.base.errors import StoreError
from gateway.store.database import Parameters, no_store, refuse_if_newer
from gateway.store.postgres.connection import (
    BEGIN,
    COMMIT,
    LONG_TIMEOUT,
    Connection,
    Statement,
    Target,
)
from gateway.store.schema import SET_META, VERSION_1

_OWN_VERSION_1 = """
-- Records are committed here, in no common order, and given their positions within a second.
CREATE TABLE arrivals (
    chain TEXT NOT NULL, seq INTEGER NOT NULL, call TEXT, hash TEXT NOT NULL, body TEXT NOT NULL,
    arrival INTEGER GENERATED ALWAYS AS IDENTITY PRIMARY KEY
);
-- Each chain's newest record that has a position, even if it has been pruned.
CREATE TABLE chains (chain TEXT PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL);
CREATE TABLE checkpoints (records INTEGER PRIMARY KEY, line TEXT NOT NULL);

-- How many commits each connection has made, to tell afterwards whether its last one happened.
-- Asking sets `fenced`, so the answer stays true. A pooler that mixes sessions nulls `commits`.
CREATE TABLE writers (
    id TEXT PRIMARY KEY, commits INTEGER NOT NULL, fenced INTEGER, used REAL NOT NULL,
    CHECK (commits <= fenced)
) WITH (fillfactor = 20);

ALTER TABLE replays ADD COLUMN rowid INTEGER GENERATED ALWAYS AS IDENTITY UNIQUE;
CREATE INDEX running_by_digest ON running (digest);
CREATE INDEX running_by_root ON running (policy, root);
CREATE INDEX counters_by_end ON counters (ends) WHERE ends IS NOT NULL
"""

OWN_VERSION_2 = "CREATE INDEX calls_running_by_digest ON calls (digest) WHERE state = 'running'"

_TYPES = {
    " WITHOUT ROWID": "",
    " TEXT": ' text COLLATE "C"',
    " INTEGER": " bigint",
    " REAL": " double precision",
    " BLOB": " bytea",
}
FORMAT = "tool-gateway format"
_ASSIGN_POSITIONS = """
WITH moved AS (DELETE FROM arrivals RETURNING *),
placed AS (
    INSERT INTO records
    SELECT greatest((SELECT max(position) FROM records), (SELECT sum(seq) FROM chains), 0)
        + row_number() OVER (ORDER BY arrival), chain, seq, call, hash, body
    FROM moved
)
INSERT INTO chains SELECT DISTINCT ON (chain) chain, seq, hash FROM moved ORDER BY chain, seq DESC
ON CONFLICT (chain) DO UPDATE SET seq = excluded.seq, hash = excluded.hash
"""


def assign_positions(target: Target) -> list[Statement]:
    """Return statements that lock the end of the log and move records there from `arrivals`.

    Writers never wait for this lock. A record that depends on another record arrived later, so it
    also gets a later position.
    """
    lock = ("SELECT pg_advisory_xact_lock(?)", (target.lock_key("the log"),))
    return [lock, (_ASSIGN_POSITIONS, ())]


def translated(script: str) -> str:
    return re.sub("|".join(_TYPES), lambda word: _TYPES[word[0]], script)


def create_if_empty(connection: Connection, target: Target, *, create: bool) -> None:
    """Make the tables of format version 1. Any number of gateways may start at once.

    Nothing here is prepared. After an ALTER in a pipeline, psycopg would deallocate the prepared
    statements too late, and so lose one that it goes on using.
    """

    def rows(sql: str, parameters: Parameters) -> list[Any]:
        return connection.rows((sql, parameters), prepare=False)

    if format_version(rows, target):
        return
    if not create:
        raise no_store(target.name)
    lock = ("SELECT pg_advisory_xact_lock(?)", (target.lock_key("migration"),))
    first = [BEGIN, ("SET LOCAL lock_timeout = 0", ()), lock]
    connection.send(first, prepare=False, timeout=LONG_TIMEOUT)
    steps: list[Statement] = []
    if not format_version(rows, target):  # another gateway may have got here first
        # Even with IF NOT EXISTS, creating a schema takes a right that the role may lack.
        if not rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", (target.schema,)):
            steps.append((f'CREATE SCHEMA "{target.schema}"', ()))
        script = translated(f"{VERSION_1};\n{_OWN_VERSION_1}")
        steps += ((statement, ()) for statement in script.split(";\n"))
        steps += [
            ("INSERT INTO meta VALUES ('id', gen_random_uuid())", ()),
            (SET_META, (FORMAT, 1)),
        ]
    connection.send([*steps, COMMIT], prepare=False, timeout=LONG_TIMEOUT)


def format_version(rows: Callable[[str, Parameters], list[Any]], target: Target) -> int:
    """Return the store's format version, or 0 if its schema is empty."""
    sql = "SELECT CAST(tablename AS text) FROM pg_tables WHERE schemaname = ?"
    tables = {name for (name,) in rows(sql, (target.schema,))}
    if not tables:
        return 0
    sql = f'SELECT value FROM "{target.schema}".meta WHERE name = ?'
    found = rows(sql, (FORMAT,)) if {"meta", "records"} <= tables else []
    if not found:
        raise StoreError(
            f"The schema `{target.schema}` of {target.name} is not a gateway store. Name an empty "
            "one, by adding ?schema=NAME to the URL."
        )
    refuse_if_newer(target.name, int(found[0][0]))
    return int(found[0][0])
