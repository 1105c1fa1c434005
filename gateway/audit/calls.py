"""Calls, put together from their records."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from gateway.base.errors import StoreError
from gateway.base.jsonvalue import load
from gateway.store import Store

Record = dict[str, Any]

BOOKKEEPING = {"v", "chain", "seq", "prev", "time", "kind", "call", "owner", "verdict", "continues"}
_ALWAYS = ("time", "session", "principal", "tool", "args", "status", "rule")
_SHORTEST_ID = 4


def calls(store: Store) -> Iterator[dict[str, Any]]:
    """Every call, oldest first."""
    rows = store.database.stream(
        "SELECT call, (SELECT body FROM records WHERE position = found.position) FROM "
        "(SELECT call, position FROM records WHERE call IS NOT NULL ORDER BY 1, 2 LIMIT -1) found"
    )
    for _, group in itertools.groupby(rows, key=lambda row: row[0]):
        yield summary(store, [_record(body) for _, body in group])


def newest_calls(store: Store) -> Iterator[dict[str, Any]]:
    """Every call, newest first, reading only as far back as is asked for."""
    later: dict[bytes, list[Record]] = {}
    sql = "SELECT call, body FROM records WHERE call IS NOT NULL ORDER BY position DESC"
    for call, body in store.database.stream(sql):
        record = _record(body)
        later.setdefault(call, []).append(record)
        if record.get("kind") == "decision" and not record.get("continues"):
            yield summary(store, later.pop(call)[::-1])


def find_calls(store: Store, id: str) -> list[str]:
    """The calls with this id, or whose ids end with these digits."""
    if len(id) < _SHORTEST_ID:
        return []
    sql = "SELECT DISTINCT call FROM records WHERE substr(call, -?) = ? LIMIT 10"
    return [call for (call,) in store.database.rows(sql, (len(id), id))]


def records_of(store: Store, call: str) -> list[Record]:
    sql = "SELECT body FROM records WHERE call = ? ORDER BY position"
    return [_record(body) for (body,) in store.database.stream(sql, (call,))]


def summary(store: Store, records: Sequence[Record]) -> dict[str, Any]:
    """One call as it stands: its latest decision and its outcome."""
    first = records[0]
    call: dict[str, Any] = {"id": first.get("call"), **dict.fromkeys(_ALWAYS)}
    call["time"] = first.get("time")
    decision: Record = {}
    answered = False
    for record in records:
        kind = record.get("kind")
        if kind == "decision":
            decision, answered = record, False
            call.pop("reason", None)
            call.pop("expires", None)
        answered |= kind == "answer"
        if kind in ("decision", "outcome"):
            call.update((key, value) for key, value in record.items() if key not in BOOKKEEPING)
    if call["status"] is None:
        call["status"] = _unfinished_status(store, decision, answered)
    return call


def _unfinished_status(store: Store, decision: Record, answered: bool) -> str:
    if decision.get("verdict") != "ask":
        return "running" if store.owners.is_alive(str(decision.get("owner"))) else "unknown"
    in_time = str(decision.get("expires")) > datetime.now(UTC).isoformat()
    return "pending" if answered or in_time else "expired"


def _record(body: bytes) -> Record:
    try:
        record = load(body)
    except (ValueError, TypeError):
        record = None
    if not isinstance(record, dict):
        raise StoreError("A record is damaged. Run `gateway audit verify`.")
    return record
