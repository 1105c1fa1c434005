"""What each stretch of the log holds, so that a search can pass over most of them.

A block with no row is always searched, and `gateway audit verify` works every row out again.
SQLite does nearly all the work here, which leaves the interpreter to the calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gateway.base.jsonvalue import dump_text, load
from gateway.store.database import Database

SIZE = 512
SHORT_ID = 8

# An outcome without a duration was written by another process, and the real one may yet follow.
ENDS_CALL = (
    "(json_extract(body, '$.duration_ms') IS NOT NULL OR json_extract(body, '$.verdict') IS 'deny')"
)

# A call often ends in the block after its own, so that one is read too.
_DESCRIBE = f"""
WITH near AS (
    SELECT position <= ?2 AS own, call,
        json_extract(body, '$.time') AS time, json_extract(body, '$.session') AS session,
        json_extract(body, '$.principal', '$.tool', '$.status', '$.rule') AS outline,
        {ENDS_CALL} AS ends
    FROM records
    WHERE position BETWEEN ?1 AND ?3
        AND (position <= ?2 OR call IN (SELECT call FROM records WHERE position BETWEEN ?1 AND ?2))
        AND json_valid(body)
    LIMIT -1
)
SELECT min(time), max(time), min(call), max(call),
    (
        SELECT group_concat(DISTINCT outlines) FROM (
            SELECT '[' || max(ends) || ',' || group_concat(outline) || ']' AS outlines
            FROM near WHERE call IS NOT NULL GROUP BY call
        )
    ),
    json_group_array(DISTINCT session), group_concat(DISTINCT substr(call, -{SHORT_ID}))
FROM near WHERE own
"""


class Block(NamedTuple):
    number: int
    earliest: str
    latest: str
    lowest_call: str
    highest_call: str
    outlines: str  # JSON: each principal, tool, status and rule. No status: any, and any rule.
    sessions: str  # JSON
    calls: str  # the ends of their ids


def number_of(position: int) -> int:
    return (position - 1) // SIZE


def span(number: int) -> tuple[int, int]:
    """Its first and last positions."""
    return number * SIZE + 1, (number + 1) * SIZE


def first_whole(first_position: int) -> int:
    """The first block that pruning has not cut into. Rows before it count for nothing."""
    return number_of(first_position - 1) + 1


def describe(rows: Callable[[str, Sequence[Any]], list[Any]], number: int) -> Block:
    ((*bounds, calls_outlines, sessions, calls),) = rows(
        _DESCRIBE, (*span(number), span(number + 1)[1])
    )
    outlines: set[tuple[str | None, ...]] = set()
    nothing: set[Any] = {None}
    for ended, *records in load(f"[{calls_outlines or ''}]"):
        principals, tools, statuses, rules = (
            {value for value in column if type(value) is str} or nothing
            for column in zip(*records, strict=True)
        )
        outlines.update(itertools.product(principals, tools, statuses if ended else nothing, rules))
    return Block._make(
        (
            number,
            *(str(bound or "") for bound in bounds),
            dump_text(sorted(outlines, key=str)),
            dump_text(sorted(session for session in load(sessions) if type(session) is str)),
            ",".join(sorted((calls or "").split(","))),
        )
    )


def catch_up(database: Database, most: int) -> int:
    """Describe blocks that can no longer change. Returns how many there were."""
    ((first, last, described),) = database.rows(
        "SELECT (SELECT min(position) FROM records), (SELECT max(position) FROM records), "
        "(SELECT coalesce(max(number), -1) FROM blocks)"
    )
    if first is None:
        return 0
    numbers = range(max(first_whole(first), described + 1), last // SIZE - 1)[:most]
    if blocks := [describe(database.rows, number) for number in numbers]:
        with database.transaction():
            for block in blocks:
                database.change(
                    "INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                    block,
                )
    return len(blocks)
