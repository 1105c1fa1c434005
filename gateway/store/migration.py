"""Brings a store from format version 1 to version 2, in one transaction.

A new store is made at version 1 (schema.py) and takes the same path. The SQL is in SQLite's words,
which the PostgreSQL store translates.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base.errors import StoreError
from gateway.base.jsonvalue import load
from gateway.base.masking import Masker
from gateway.core.identity import Identity
from gateway.core.types import RAN, Result
from gateway.store.calls import Calls
from gateway.store.database import Database, ProcessLiveness
from gateway.store.keys import Keys
from gateway.store.requests import ApprovalGrants
from gateway.store.schema import FORMAT_VERSION
from gateway.store.sessions import Sessions

_NEW_TABLES = """
-- Renaming locks these tables, so a gateway of version 1 can add no row that would be lost.
ALTER TABLE replays RENAME TO old_replays;
ALTER TABLE running RENAME TO old_running;

-- Each call that is pending or running, or whose result somebody may come back for. The columns
-- are those of StoredCall in core/types.py, and core/states.py lists the states.
CREATE TABLE calls (
    id TEXT PRIMARY KEY, state TEXT NOT NULL, policy TEXT NOT NULL DEFAULT '',
    session TEXT NOT NULL DEFAULT '', root TEXT NOT NULL DEFAULT '',
    subject TEXT NOT NULL DEFAULT '', tool TEXT NOT NULL DEFAULT '',
    effect TEXT NOT NULL DEFAULT '', digest TEXT NOT NULL DEFAULT '',
    status TEXT NOT NULL DEFAULT '', process TEXT NOT NULL DEFAULT '', timeout REAL,
    idempotency_key TEXT NOT NULL DEFAULT '', unknown_scope TEXT NOT NULL DEFAULT '',
    reserved TEXT NOT NULL DEFAULT '[]', at_stake TEXT NOT NULL DEFAULT '{}'
) WITHOUT ROWID;
CREATE INDEX calls_running ON calls (root, digest, policy) WHERE state = 'running';

-- The sealed result of a call that has ended. It is dropped long before the call's row.
CREATE TABLE results (call TEXT PRIMARY KEY, sealed BLOB NOT NULL);

-- The call that a replay key leads to, for each person who has sent that key.
CREATE TABLE replay_keys (
    key TEXT NOT NULL, subject TEXT NOT NULL, call TEXT NOT NULL, PRIMARY KEY (key, subject)
) WITHOUT ROWID;
CREATE INDEX replay_keys_by_call ON replay_keys (call);

-- What the service knows of its clients' keys, and which model responses have been charged.
CREATE TABLE claims (
    name TEXT PRIMARY KEY, value TEXT NOT NULL, made REAL NOT NULL, policy TEXT NOT NULL DEFAULT ''
) WITHOUT ROWID;

-- `used` and `state` count only in the row of a root session. sessions.py lists the states.
ALTER TABLE sessions ADD COLUMN user_id TEXT;
ALTER TABLE sessions ADD COLUMN tenant TEXT;
ALTER TABLE sessions ADD COLUMN used REAL NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN state TEXT NOT NULL DEFAULT 'open';
CREATE INDEX sessions_by_root ON sessions (root, policy, id);
CREATE INDEX counters_by_session ON counters (period) WHERE ends IS NULL;

ALTER TABLE requests ADD COLUMN user_id TEXT;
ALTER TABLE requests ADD COLUMN tenant TEXT;
ALTER TABLE requests ADD COLUMN verdict TEXT;
UPDATE requests SET verdict = state WHERE state IN ('approved', 'rejected');
UPDATE requests SET state = 'closed' WHERE sealed IS NULL;
DROP INDEX requests_live;
CREATE INDEX requests_live ON requests (digest) WHERE state != 'closed';
CREATE INDEX requests_by_user ON requests (user_id, tenant) WHERE state != 'closed';

DROP INDEX grants_by_tool;
CREATE INDEX grants_by_session ON grants (policy, session, tool);

INSERT INTO calls (
    id, state, policy, session, root, tool, effect, digest, process, idempotency_key, reserved,
    at_stake
) SELECT call, 'running', policy, session, root, tool, effect, digest, owner, origin, held, stale
FROM old_running;
INSERT INTO calls (id, state, policy, session)
SELECT id, 'pending', policy, session FROM requests WHERE state != 'closed'
"""

# Version 1 kept claims in `replays` too. Only a call's id has 21 characters and no space.
_IS_CALL = "length(call) = 21 AND length(replace(call, ' ', '')) = 21"

_OLD_TABLES = """
INSERT INTO replay_keys SELECT key, subject, id
FROM old_replays JOIN calls ON id = call WHERE key != call;
DROP TABLE old_replays;
DROP TABLE old_running;
DELETE FROM meta WHERE name = 'results dropped to'
"""

_BATCH = 200

FindMaker = Callable[[str, str], Identity | None]


def migrate(database: Database, keys: Keys, liveness: ProcessLiveness) -> None:
    """Migrate the store if it needs that. Any number of processes may do so at once."""
    if database.format_version() == FORMAT_VERSION:
        return
    with database.migration():
        if database.format_version() == FORMAT_VERSION:
            return
        if liveness.is_any_alive():
            raise StoreError(
                "A gateway of an older release is using the store, and would stop working if this "
                "release migrated the store to its own format. The store is unchanged. Stop every "
                "older gateway and try again, or run this with the older release."
            )
        sessions = Sessions(database, keys)

        @functools.lru_cache(maxsize=1024)
        def find_maker(policy: str, session: str) -> Identity | None:
            stored = sessions.find(policy, session)
            return stored and sessions.identity(session, stored)

        database.run_script(_NEW_TABLES)
        now = (database.true_time(),)
        sql = f"INSERT INTO claims SELECT key, call, ?, '' FROM old_replays WHERE NOT ({_IS_CALL})"
        database.change(sql, now)
        database.change("UPDATE sessions SET used = ?", now)
        _move_results(database, keys)
        grant_requests = _read_the_log(database)
        _add_owners_to_calls(database, find_maker)
        _add_owners_to_requests(database, keys, find_maker)
        _add_owners_to_grants(database, keys, find_maker, grant_requests)
        database.run_script(_OLD_TABLES)


def _move_results(database: Database, keys: Keys) -> None:
    calls = Calls(database, keys)
    rows = _in_batches(database, "rowid", "call, sealed", "old_replays", "sealed IS NOT NULL", 0)
    for _, id, sealed in rows:
        stored = keys.unseal(sealed, id)
        if not isinstance(stored, list):  # it only says that a model response has been charged
            continue
        result = Result(*stored)
        state = "finished" if result.status in (*RAN, "timeout") else "refused"
        # If the log has been pruned, only a request can say who made the call.
        asked = database.rows("SELECT policy, session FROM requests WHERE id = ?", (id,))
        tool = Masker().text(result.tool)  # a refused call's name is whatever the model sent
        row = (id, state, tool, result.status, *(asked[0] if asked else ("", "")))
        sql = (
            "INSERT INTO calls (id, state, tool, status, policy, session) "
            "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        )
        if database.changed(sql, row):
            calls.save_result(result)


def _read_the_log(database: Database) -> dict[str, str]:
    """Fill in who made each call from the log. Returns the id of the request behind each grant."""
    grant_requests = {}
    # With IN or EXISTS, PostgreSQL may read all the calls again for each batch.
    where = "(SELECT 1 FROM calls WHERE id = records.call) = 1"
    for _, id, body in _in_batches(database, "position", "call, body", "records", where, 0):
        # A record that has been tampered with is for `gateway audit verify` to report.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = load(body)
            if record["kind"] == "grant":
                grant_requests[record["grant"]] = id
            elif record["kind"] == "decision":
                names = (record["policy"], record["session"], record["tool"], record["args_digest"])
                database.change(
                    "UPDATE calls SET policy = ?, session = ?, tool = ?, digest = ?, effect = ? "
                    "WHERE id = ? AND state != 'running'",
                    (*map(str, names), str(record.get("effect", "")), id),
                )
    return grant_requests


def _add_owners_to_calls(database: Database, find_maker: FindMaker) -> None:
    for id, policy, session in _in_batches(database, "id", "policy, session", "calls", "1 = 1", ""):
        if maker := find_maker(policy, session):
            sql = "UPDATE calls SET root = ?, subject = ? WHERE id = ? AND effect != 'model'"
            database.change(sql, (maker.root, maker.subject, id))


def _add_owners_to_requests(database: Database, keys: Keys, find_maker: FindMaker) -> None:
    rows = _in_batches(database, "id", "policy, sealed", "requests", "state != 'closed'", "")
    for id, policy, sealed in rows:
        details = keys.unseal(sealed, f"request {id}")
        maker = find_maker(policy, details["session"])
        details |= {"user": None, "tenant": None, "subject": maker.subject if maker else ""}
        sql = "UPDATE requests SET sealed = ? WHERE id = ?"
        database.change(sql, (keys.seal(details, f"request {id}"), id))


def _add_owners_to_grants(
    database: Database, keys: Keys, find_maker: FindMaker, grant_requests: dict[str, str]
) -> None:
    """A grant for a duration goes to the owner of the request that it answered."""
    grants = ApprovalGrants(database, keys)
    for id, sealed in database.rows("SELECT id, sealed FROM grants"):
        grant = keys.unseal(sealed, f"grant {id}")
        sql = "SELECT policy, session FROM requests WHERE id = ?"
        makers = [find_maker(*row) for row in database.rows(sql, (grant_requests.get(id, ""),))]
        subject = next((maker.subject for maker in makers if maker), "")
        grants.remove(id)
        grants.add(grant | {"user": None, "tenant": None, "subject": subject})


def _in_batches(
    database: Database, order: str, columns: str, table: str, where: str, start: Any
) -> Iterator[Any]:
    """Yield rows in order, a few at a time, since a table may not fit in memory."""
    sql = f"SELECT {order}, {columns} FROM {table} WHERE {order} > ? AND {where}"
    while rows := database.rows(f"{sql} ORDER BY {order} LIMIT {_BATCH}", (start,)):
        yield from rows
        start = rows[-1][0]
