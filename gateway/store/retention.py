"""Dropping stored results. Their rows stay, so that a call sent again is still not run again."""

from __future__ import annotations

from typing import Any

from gateway.store.database import Database
from gateway.store.keys import Keys
from gateway.store.log import first_id_at, is_id
from gateway.store.schema import SET_META

RESULTS_ARE_KEPT = 30 * 86400.0

_BATCH = 500
_DONE_TO = "results dropped to"


def drop_results(database: Database, keys: Keys, before: float) -> int:
    """All those of calls made before this moment. Returns how many there were."""
    dropped, after = 0, 0
    while rows := _following(database, after):
        dropped += _drop(database, keys, [row for row in rows if _is_older(row[1], before)])
        after = rows[-1][0]
    return dropped


def drop_some_results(database: Database, keys: Keys, before: float) -> None:
    """The next few. Rows are in order of time, so this costs little when none is due."""
    done = database.rows("SELECT value FROM meta WHERE name = ?", (_DONE_TO,))
    rows = _following(database, int(done[0][0]) if done else 0)
    young = (n for n, (_, call) in enumerate(rows) if is_id(call) and not _is_older(call, before))
    passed = rows[: next(young, len(rows))]
    due = [row for row in passed if is_id(row[1])]
    if due or len(passed) == _BATCH:
        with database.transaction():
            _drop(database, keys, due)
            database.change(SET_META, (_DONE_TO, str(passed[-1][0])))


def _following(database: Database, after: int) -> list[Any]:
    sql = f"SELECT rowid, call FROM replays WHERE rowid > ? ORDER BY rowid LIMIT {_BATCH}"
    return database.rows(sql, (after,))


def _is_older(call: str, moment: float) -> bool:
    # The other rows only say that a model's response has been charged.
    return is_id(call) and call < first_id_at(moment)


def _drop(database: Database, keys: Keys, rows: list[Any]) -> int:
    dropped = 0
    with database.transaction():
        for row, call in rows:
            sql = "SELECT sealed FROM replays WHERE rowid = ? AND call = ? AND sealed IS NOT NULL"
            for (sealed,) in database.select_for_update(sql, (row, call)):
                id, tool, status, content, _, *rest = keys.unseal(sealed, call)
                note = (
                    f"This call was made before and ended `{status}`. It was not run again, and "
                    "its result is no longer kept."
                )
                if content != note:
                    sealed = keys.seal([id, tool, status, note, None, *rest], call)
                    database.change("UPDATE replays SET sealed = ? WHERE rowid = ?", (sealed, row))
                    dropped += 1
    return dropped
