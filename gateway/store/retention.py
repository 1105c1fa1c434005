"""Deletes rows that have expired, in short transactions, so that no call waits for long.

Each generator deletes a batch at a time, and yields the number of rows. Its caller may stop at
any point, and may start again later.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from gateway.store.database import Database, Parameters
from gateway.store.keys import Keys
from gateway.store.log import first_id_at, time_of
from gateway.store.requests import LIVE
from gateway.store.sessions import USE_IS_NOTED_EVERY, Sessions

RESULTS_ARE_KEPT = 30 * 86400.0
# A mark does not name its policy, and another policy may have a session with the same id.
MARKS_OF_ENDED = (
    "session = ? AND NOT EXISTS "
    "(SELECT 1 FROM sessions WHERE root = ? AND id = root AND sessions.state = 'open')"
)

_BATCH = 200
_FEW_BATCHES = 25
_PAST_PERIODS_ARE_KEPT = 62 * 86400.0
_CLAIMS_OUTLAST_CALLS = 86400.0
_PRIMARY_KEYS = {
    "calls": "id",
    "claims": "name",
    "counters": "policy, budget, period, split",
    "facts": "policy, session, name, key",
    "grants": "id",
    "marks": "session, digest, state",
    "results": "call",
    "sessions": "policy, id",
    "texts": "policy, session, id",
    "words": "policy, session, word, text",
}
_OF_SESSION = "policy = ? AND session = ?"


def _batches(database: Database, table: str, where: str, values: Parameters) -> Iterator[list[Any]]:
    """Yield the primary keys of the rows that match. The search is outside any transaction."""
    key = _PRIMARY_KEYS[table]
    select, order = f"SELECT {key} FROM {table} WHERE {where}", f"ORDER BY {key} LIMIT {_BATCH}"
    rows = database.rows(f"{select} {order}", values)
    while rows:
        yield rows
        following = f"{select} AND ({key}) > ({_placeholders(key)}) {order}"
        rows = database.rows(following, (*values, *rows[-1])) if len(rows) == _BATCH else []


def delete(database: Database, table: str, where: str, *values: Any) -> Iterator[int]:
    key = _PRIMARY_KEYS[table]
    for rows in _batches(database, table, where, values):
        listed = ", ".join([f"({_placeholders(key)})"] * len(rows))
        batch = f"({key}) IN (SELECT * FROM (VALUES {listed}) AS batch)"
        sql = f"DELETE FROM {table} WHERE {where} AND {batch}"
        with database.transaction("expiry"):
            deleted = database.changed(sql, (*values, *itertools.chain(*rows)))
        yield deleted


def delete_some(deletion: Iterator[int]) -> None:
    """Delete a few batches, for work that comes round again soon."""
    sum(itertools.islice(deletion, _FEW_BATCHES))


def expire_lapsed(database: Database, now: float) -> Iterator[int]:
    """Delete the grants that have lapsed, and the counters of periods that are long past."""
    yield from delete(database, "grants", "expires <= ?", now)
    yield from delete(database, "counters", "ends < ?", now - _PAST_PERIODS_ARE_KEPT)


def expire_results(database: Database, before: float, policy: str | None = None) -> Iterator[int]:
    """Delete the results of older calls. The calls keep their rows, so none of them runs again."""
    if policy is None:
        return delete(database, "results", "call < ?", first_id_at(before))
    where = "call < ? AND (SELECT policy FROM calls WHERE id = call) = ?"
    return delete(database, "results", where, first_id_at(before), policy)


def expire_calls(database: Database, before: float, policy: str) -> Iterator[int]:
    """Forget older calls that have ended. A call that is sent again afterwards counts as new."""
    where = (
        "id < ? AND policy = ? AND state NOT IN ('pending', 'running') "
        "AND NOT EXISTS (SELECT 1 FROM requests WHERE requests.id = calls.id AND expires > ?)"
    )
    tables = {"replay_keys": "call", "results": "call", "requests": "id", "calls": "id"}
    for rows in _batches(database, "calls", where, (first_id_at(before), policy, before)):
        with database.transaction("expiry"):
            for table, column in tables.items():
                for row in rows:
                    database.change(f"DELETE FROM {table} WHERE {column} = ?", row)
        yield len(rows)
    # The claim on a client's key stops that key from naming another call, so it must go last.
    sql = "SELECT id FROM calls WHERE id < ? AND policy = ? ORDER BY id LIMIT 1"
    for (oldest,) in database.rows(sql, (first_id_at(before), policy)):
        before = time_of(oldest)
    where = "policy = ? AND made < ?"
    yield from delete(database, "claims", where, policy, before - _CLAIMS_OUTLAST_CALLS)


def expire_sessions(database: Database, keys: Keys, before: float, policy: str) -> Iterator[int]:
    """End the sessions that have been idle since this moment, and delete all that they held.

    A session is ended before anything is deleted, and its row stays. So a late call is refused,
    and never finds the session without its taint or with its budgets refilled.
    """
    in_use = database.rows(
        "SELECT root FROM calls WHERE state = 'running' "
        f"UNION SELECT root FROM calls WHERE id IN (SELECT id FROM requests WHERE {LIVE}) "
        "UNION SELECT id FROM tokens WHERE expires IS NULL OR expires > ?",  # a token's own session
        (before,),
    )
    spared, idle_since = {root for (root,) in in_use}, before - USE_IS_NOTED_EVERY
    idle = "policy = ? AND used < ? AND id = root AND state != 'cleared'"
    for rows in _batches(database, "sessions", idle, (policy, idle_since)):
        for root in {root for _, root in rows} - spared:
            with database.transaction(("session", root)):
                sql = f"UPDATE sessions SET state = 'ended' WHERE {idle} AND id = ?"
                has_ended = database.changed(sql, (policy, idle_since, root))
            if has_ended:
                yield from _clear_session(database, keys, policy, root)


def forget_texts(database: Database, keys: Keys, policy: str, root: str) -> Iterator[int]:
    """Delete a root session's texts, and its context and its children's."""
    for table in ("words", "texts"):
        yield from delete(database, table, _OF_SESSION, policy, root)
    sessions = Sessions(database, keys)
    for rows in _batches(database, "sessions", "root = ? AND policy = ?", (root, policy)):
        for _, id in rows:
            with database.transaction(("session", id)):
                if (session := sessions.find(policy, id)) and session.context:
                    sessions.save(policy, id, session._replace(context=None))
            yield bool(session and session.context)


def _clear_session(database: Database, keys: Keys, policy: str, root: str) -> Iterator[int]:
    yield from forget_texts(database, keys, policy, root)
    for table in ("facts", "grants"):
        yield from delete(database, table, _OF_SESSION, policy, root)
    where = "period = ? AND ends IS NULL AND policy = ?"
    yield from delete(database, "counters", where, f"session {root}", policy)
    yield from delete(database, "marks", MARKS_OF_ENDED, root, root)
    with database.transaction(("session", root)):
        sql = "UPDATE sessions SET state = 'cleared' WHERE policy = ? AND id = ?"
        database.change(sql, (policy, root))


def _placeholders(columns: str) -> str:
    return ", ".join("?" for _ in columns.split(","))
