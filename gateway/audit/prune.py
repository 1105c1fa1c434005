"""Removing old records behind a signed boundary, and the sealed values that went with them."""

from __future__ import annotations

import time
from dataclasses import dataclass

from gateway.audit.entries import boundary_of
from gateway.audit.search import Progress, Search
from gateway.base.errors import StoreError
from gateway.store import Store, blocks, retention
from gateway.store.checkpoints import Checkpoint, Heads, heads_between
from gateway.store.database import Snapshot
from gateway.store.log import timestamp
from gateway.store.schema import FORMAT_VERSION, SET_META

_BATCH = 5000  # records to a transaction, so that calls need not wait long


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
    with store.database.erasing():
        return _prune(store, before, by, progress)


def _prune(store: Store, before: float, by: str, progress: Progress | None) -> Pruned:
    done = Pruned()
    with store.snapshot() as snapshot:
        first, cut, boundary = snapshot.first, _cut(store, snapshot, before), boundary_of(snapshot)
        policies = [text for at, text in Search(snapshot).policies().items() if at <= cut]
        gone, active = _sessions(snapshot, first, cut), _sessions(snapshot, cut + 1, snapshot.last)
    done.records = cut - first + 1
    if done.records:
        with store.transaction():
            for policy in policies:
                names = ("policy", "policy_digest", "path", "text")
                carried = {name: policy.get(name) for name in names} | {"carried": True}
                store.log.append("policy", None, carried)
            fields = {"before": timestamp(before), "records": done.records, "by": by}
            store.log.append("prune", None, fields)
        store.maintenance.checkpoint()
        heads = dict(boundary.heads) if boundary else {}
        for start in range(first, cut + 1, _BATCH):
            _remove(store, heads, start, min(start + _BATCH - 1, cut))
            if progress:
                progress(start - first, done.records)
            time.sleep(0.002)  # lets a waiting writer in
        store.database.sync()
        with store.checkpoints.writing():
            store.checkpoints.drop_before(cut)
    done.results = retention.drop_results(store.database, before)
    done.sessions = _forget_sessions(store, gone, active)
    return done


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


def _sessions(snapshot: Snapshot, first: int, last: int) -> set[str]:
    sql = (
        f"SELECT DISTINCT {snapshot.dialect.of_body('session')} FROM records "
        "WHERE position BETWEEN ? AND ?"
    )
    return {session for (session,) in snapshot.rows(sql, (first, last)) if session}


def _forget_sessions(store: Store, gone: set[str], active: set[str]) -> int:
    """Remove contexts and trusted texts. Sessions and facts stay, as they make rules stricter."""
    database, sessions, forgotten = store.database, store.sessions, 0
    rows = database.rows("SELECT policy, id, root FROM sessions")
    active_roots = {(policy, root) for policy, id, root in rows if id in active}
    for policy, id, root in rows:
        if id not in gone or (policy, root) in active_roots:
            continue
        with store.transaction(("session", id), ("session", root)):
            where = "WHERE policy = ? AND session = ?"
            dropped = database.changed(f"DELETE FROM texts {where}", (policy, root))
            database.change(f"DELETE FROM words {where}", (policy, root))
            if (session := sessions.find(policy, id)) and session.context:
                sessions.save(policy, id, session._replace(context=None))
                dropped += 1
        forgotten += bool(dropped)
    return forgotten
