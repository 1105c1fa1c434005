"""What no hash covers, and yet could make a listing mislead: the tables and the index."""

from __future__ import annotations

import threading

from gateway.store import Store, blocks
from gateway.store.database import Snapshot

_STRETCH = 64 * blocks.SIZE


def layout_fault(store: Store, stop: threading.Event) -> str | None:
    with store.snapshot() as snapshot:
        return _changed_table(snapshot) or _unreadable(snapshot, stop) or _index(snapshot, stop)


def _changed_table(snapshot: Snapshot) -> str | None:
    """A view, an index or a trigger could give each query an answer of its own."""
    if part := snapshot.altered():
        return (
            f"The store's {part} is not as the gateway made it, so listings may mislead "
            "and new records may be lost. Undo that change, or restore the store from a backup."
        )
    return None


def _unreadable(snapshot: Snapshot, stop: threading.Event) -> str | None:
    sql = (
        f"SELECT max(position), min(CASE WHEN NOT {snapshot.dialect.is_json} THEN position END) "
        f"FROM (SELECT position, body FROM records WHERE position > ? ORDER BY 1 LIMIT {_STRETCH}) "
        "AS stretch"
    )
    done = 0
    while done is not None and not stop.is_set():
        ((done, bad),) = snapshot.rows(sql, (done,))
        if bad is not None:
            return f"Record {bad} of the log is not JSON, so the gateway did not write it."
    return None


def _index(snapshot: Snapshot, stop: threading.Event) -> str | None:
    columns = ", ".join(blocks.Block._fields)  # by name, as a search reads them
    sql = f"SELECT {columns} FROM blocks WHERE number >= ? ORDER BY number"
    for row in snapshot.stream(sql, (blocks.first_whole(snapshot.first),)):
        if stop.is_set():
            break
        start, end = blocks.span(row[0])
        if end + blocks.SIZE > snapshot.last or row != blocks.describe(snapshot, row[0]):
            return (
                f"The index of records {start} to {end} was altered, so listings may leave "
                "calls out. The records are intact: empty the table `blocks` to rebuild it."
            )
    return None
