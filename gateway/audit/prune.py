"""Removing old records behind a signed boundary, and the sealed values that went with them."""

from __future__ import annotations

import time
from collections.abc import Container
from dataclasses import dataclass

from gateway.audit.entries import boundary_of
from gateway.audit.search import Progress, Search
from gateway.audit.verify import verify
from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.store import Store, blocks, retention
from gateway.store.checkpoints import Checkpoint, Heads, heads_between
from gateway.store.database import Snapshot
from gateway.store.log import timestamp
from gateway.store.schema import FORMAT_VERSION, SET_META

_BATCH = 5000  # records to a transaction, so that calls need not wait long
_MOST_OVERDUE = 86400.0
_HELD_UP = (
    "The records of `{policy}` are kept beyond its `retention.log`, because they follow records of "
    "`{other}`, which sets no limit. Give it one, or run `gateway audit prune`."
)


@dataclass
class Pruned:
    records: int = 0
    results: int = 0
    requests: int = 0
    sessions: int = 0


def prunable(store: Store, before: float) -> int:
    """Return how many records `prune` would remove."""
    with store.snapshot() as snapshot:
        return _cut(store, snapshot, before) - snapshot.first + 1


def prune(store: Store, before: float, by: str, progress: Progress | None = None) -> Pruned:
    """Remove older records. Verify the log first, because pruning destroys signs of tampering."""
    _ = store.calls  # this migrates the store
    with store.snapshot() as snapshot:
        cut = _cut(store, snapshot, before)
        gone = _first_positions(snapshot, "session", snapshot.first, cut)
        active = _first_positions(snapshot, "session", cut + 1, snapshot.last)
    with store.database.erasing():
        records = _remove_records(store, cut, before, by, progress)
        results = sum(retention.expire_results(store.database, before))
        return Pruned(records, results, sessions=_forget_sessions(store, gone, active))


def prune_expired(store: Store, policy: str, now: float, progress: Progress) -> None:
    """Remove the records that are past this policy's `retention.log`, if the log verifies.

    Only the start of the log can be removed. So this stops at the first record that another policy
    still keeps.
    """
    if (seconds := store.log.retention(policy)) is None:
        return
    with store.snapshot() as snapshot:
        # Verifying takes long, so it waits until there is more than a little to remove.
        if _cut(store, snapshot, now - seconds - min(seconds / 10, _MOST_OVERDUE)) < snapshot.first:
            return
        cut = _cut(store, snapshot, now - seconds)
        for other, first in _first_positions(snapshot, "policy", snapshot.first, cut).items():
            kept = store.log.retention(other)
            limit = max(first - 1, _cut(store, snapshot, now - kept) if kept else 0)
            if limit < cut and not kept:
                diagnostics.warning("pruning_held_up", _HELD_UP, policy=policy, other=other)
            cut = min(cut, limit)
        if cut < snapshot.first:
            return
    if fault := verify(store, progress=progress).fault:
        message = "The log was not pruned, because it fails verification. {fault}"
        diagnostics.error("log_not_pruned", message, fault=fault)
        return
    with store.database.erasing():
        _remove_records(store, cut, now - seconds, f"the retention of {policy}", progress)


def _remove_records(
    store: Store, cut: int, before: float, by: str, progress: Progress | None
) -> int:
    """Remove the records up to the position `cut`, and return their number."""
    with store.snapshot() as snapshot:
        first, boundary = snapshot.first, boundary_of(snapshot)
        policies = [text for at, text in Search(snapshot).policies().items() if at <= cut]
    if (count := cut - first + 1) <= 0:
        return 0
    with store.transaction():
        for policy in policies:
            names = ("policy", "policy_digest", "path", "text")
            carried = {name: policy.get(name) for name in names} | {"carried": True}
            store.log.append("policy", None, carried)
        store.log.append("prune", None, {"before": timestamp(before), "records": count, "by": by})
    store.maintenance.checkpoint()
    heads = dict(boundary.heads) if boundary else {}
    for start in range(first, cut + 1, _BATCH):
        _remove(store, heads, start, min(start + _BATCH - 1, cut))
        if progress:
            progress(start - first, count)
        time.sleep(0.002)  # lets a waiting writer in
    store.database.sync()
    store.maintenance.drop_checkpoints_before(cut)
    return count


def _cut(store: Store, snapshot: Snapshot, before: float) -> int:
    """Return the last position to remove. Newer records and the records of open calls stay."""
    sql = f"SELECT min(position) FROM records WHERE {snapshot.dialect.of_body('time')} >= ?"
    ((newer,),) = snapshot.rows(sql, (timestamp(before),))
    stops = [snapshot.last + 1] + ([] if newer is None else [newer])
    search = Search(snapshot)
    sql = (
        "SELECT id FROM calls WHERE state = 'running' "
        "UNION SELECT id FROM requests WHERE state != 'closed' AND expires >= ?"
    )
    is_migrated = store.database.format_version() == FORMAT_VERSION  # counting migrates nothing
    for (call,) in snapshot.rows(sql, (before,)) if is_migrated else ():
        stops += (position for position, _ in search.placed_records_of(call))
    return min(stops) - 1


def _remove(store: Store, heads: Heads, start: int, end: int) -> None:
    database = store.database
    with store.transaction("pruning"):
        if database.rows("SELECT min(position) FROM records") != [(start,)]:
            raise StoreError("Another process is pruning this store. Try again when it has ended.")
        heads |= heads_between(database, 0, end)
        boundary = Checkpoint.sign(store.keys, "boundary", heads)
        database.change(SET_META, ("boundary", boundary.line.decode()))
        database.change("DELETE FROM records WHERE position <= ?", (end,))
        database.change("DELETE FROM blocks WHERE number <= ?", (blocks.number_of(end),))


def _first_positions(snapshot: Snapshot, member: str, first: int, last: int) -> dict[str, int]:
    """Return where each value of a member first appears, apart from carried policies."""
    of_body = snapshot.dialect.of_body
    sql = (
        f"SELECT {of_body(member)}, min(position) FROM records "
        f"WHERE position BETWEEN ? AND ? AND {of_body('carried')} IS NULL GROUP BY 1"
    )
    return {name: position for name, position in snapshot.rows(sql, (first, last)) if name}


def _forget_sessions(store: Store, gone: Container[str], active: Container[str]) -> int:
    """Remove contexts and trusted texts. Sessions and facts stay, as they make rules stricter."""
    rows = store.database.rows("SELECT policy, id, root FROM sessions")
    idle = {(policy, root) for policy, id, root in rows if id in gone}
    idle -= {(policy, root) for policy, id, root in rows if id in active}
    return sum(bool(sum(retention.forget_texts(store.database, store.keys, *one))) for one in idle)
