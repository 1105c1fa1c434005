"""Giving committed records their positions in the log. Writers never wait for this.

A record that depends on another arrived later than it, so it is also placed later.
"""

from __future__ import annotations

from gateway.store.postgres.link import Statement, Target

_PLACE = """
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


def placing(target: Target) -> list[Statement]:
    """For a transaction, which then has the end of the log to itself."""
    return [("SELECT pg_advisory_xact_lock(?)", (target.number_for("the log"),)), (_PLACE, ())]
