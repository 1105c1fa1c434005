"""The log's index: a summary of each block of records, so that a search can skip most blocks.

A block with no row is always searched, and `gateway audit verify` recomputes every row.
The database does nearly all the work, so indexing leaves the interpreter free for calls.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from gateway.base.jsonvalue import dump_text, load
from gateway.store.database import Database, Snapshot
from gateway.store.dialect import Dialect

SIZE = 512
SHORT_ID = 8

_USER, _TENANT = "\tuser ", "\ttenant "  # no session's id holds a tab


def ends_call(dialect: Dialect, parsed: str) -> str:
    """Return SQL that tests whether a record is a call's last.

    An outcome without a duration was written by another process, so the real outcome may follow.
    """
    duration, verdict = (dialect.member.format(parsed, one) for one in ("duration_ms", "verdict"))
    return f"CASE WHEN {duration} IS NOT NULL OR {verdict} = 'deny' THEN 1 ELSE 0 END"


@functools.cache
def _summary_query(dialect: Dialect) -> str:
    """Return the SQL that summarizes a block. It reads the next block too, where calls may end."""
    member, joined = dialect.member.format, dialect.joined.format
    return f"""
WITH own_and_next AS (
    SELECT position, call, {dialect.parsed} AS parsed FROM records
    WHERE position BETWEEN ?1 AND ?3
        AND (position <= ?2 OR call IN (SELECT call FROM records WHERE position BETWEEN ?1 AND ?2))
        AND {dialect.is_json}
    {dialect.once}
), near AS (
    SELECT position <= ?2 AS own, call,
        {member("parsed", "time")} AS time, {member("parsed", "session")} AS session,
        {member("parsed", "user")} AS user_id, {member("parsed", "tenant")} AS tenant,
        {dialect.outline.format("parsed")} AS outline, {ends_call(dialect, "parsed")} AS ends
    FROM own_and_next {dialect.once}
)
SELECT min(time), max(time), min(call), max(call),
    (
        SELECT {joined("DISTINCT outlines")} FROM (
            SELECT '[' || max(ends) || ',' || {joined("outline")} || ']' AS outlines
            FROM near WHERE call IS NOT NULL GROUP BY call
        ) AS each_call
    ),
    {dialect.as_array.format("DISTINCT session")},
    {dialect.as_array.format(f"DISTINCT '{_USER}' || user_id")},
    {dialect.as_array.format(f"DISTINCT '{_TENANT}' || tenant")},
    {joined(f"DISTINCT substr(call, length(call) + 1 - {SHORT_ID})")}
FROM near WHERE own
"""


class Block(NamedTuple):
    number: int
    earliest: str
    latest: str
    lowest_call: str
    highest_call: str
    outlines: str  # JSON rows of principal, tool, status and rule; an open call has no status
    sessions: str  # JSON: the `indexed_names` of its sessions, users and tenants
    calls: str  # the ends of their ids


def indexed_names(session: str | None, user: str | None, tenant: str | None) -> list[str]:
    """Return the names under which a block lists a session, a user and a tenant."""
    named = (("", session), (_USER, user), (_TENANT, tenant))
    return [prefix + name for prefix, name in named if name is not None]


def number_of(position: int) -> int:
    return (position - 1) // SIZE


def span(number: int) -> tuple[int, int]:
    """Return a block's first and last positions."""
    return number * SIZE + 1, (number + 1) * SIZE


def first_whole(first_position: int) -> int:
    """Return the first block that pruning has left whole. Earlier index rows are ignored."""
    return number_of(first_position - 1) + 1


def last_final(last_position: int) -> int:
    """Return the last block whose row can't change, because the block after it is full too."""
    return last_position // SIZE - 2


def describe(source: Database | Snapshot, number: int) -> Block:
    ((*bounds, calls_outlines, sessions, users, tenants, calls),) = source.rows(
        _summary_query(source.dialect), (*span(number), span(number + 1)[1])
    )
    outlines: set[tuple[str | None, ...]] = set()
    nothing: set[Any] = {None}
    for ended, *records in load(f"[{calls_outlines or ''}]"):
        principals, tools, statuses, rules = (
            {value for value in column if type(value) is str} or nothing
            for column in zip(*records, strict=True)
        )
        outlines.update(itertools.product(principals, tools, statuses if ended else nothing, rules))
    names = itertools.chain(*map(load, (sessions, users, tenants)))
    return Block._make(
        (
            number,
            *(str(bound or "") for bound in bounds),
            dump_text(sorted(outlines, key=str)),
            dump_text(sorted(name for name in names if type(name) is str)),
            ",".join(sorted((calls or "").split(","))),
        )
    )


def catch_up(database: Database, most: int) -> int:
    """Index up to `most` blocks that can't change any more, and return their number."""
    ((first, last, described),) = database.rows(
        "SELECT (SELECT min(position) FROM records), (SELECT max(position) FROM records), "
        "(SELECT coalesce(max(number), -1) FROM blocks)"
    )
    if first is None:
        return 0
    numbers = range(max(first_whole(first), described + 1), last_final(last) + 1)[:most]
    if blocks := [describe(database, number) for number in numbers]:
        with database.transaction():
            for block in blocks:
                database.change(
                    "INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    block,
                )
    return len(blocks)
