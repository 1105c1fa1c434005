"""Dropping stored results. Their calls keep their rows, so that none of them runs again."""

from __future__ import annotations

from gateway.store.database import Database
from gateway.store.log import first_id_at

RESULTS_ARE_KEPT = 30 * 86400.0

_BATCH = 500


def drop_results(database: Database, before: float) -> int:
    """Drop the results of all calls made before this moment. Returns how many there were."""
    dropped = 0
    while some := drop_some_results(database, before):
        dropped += some
    return dropped


def drop_some_results(database: Database, before: float) -> int:
    """Like `drop_results`, for one short transaction's worth. Ids sort by time."""
    oldest = f"SELECT call FROM results WHERE call < ? ORDER BY call LIMIT {_BATCH}"
    if not database.rows(oldest, (first_id_at(before),)):
        return 0
    with database.transaction("dropping results"):
        sql = f"DELETE FROM results WHERE call IN ({oldest})"
        return database.changed(sql, (first_id_at(before),))
