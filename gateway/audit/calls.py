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

_ENVELOPE = {"v", "chain", "seq", "prev", "time", "kind", "call", "owner", "verdict", "expires"}
_ALWAYS = ("time", "session", "principal", "tool", "args", "status", "rule")
_SHORTEST_ID = 4


def calls(store: Store, *, newest_first: bool = False) -> Iterator[dict[str, Any]]:
    order = "DESC" if newest_first else "ASC"
    rows = store.database.stream(
        "SELECT call, position, body FROM records WHERE call IS NOT NULL "
        f"ORDER BY call {order}, position {order}"
    )
    for _, group in itertools.groupby(rows, key=lambda row: row[0]):
        yield summary(store, [_record(body) for _, _, body in sorted(group)])


def find_calls(store: Store, id: str) -> list[str]:
    """The calls with this id, or whose ids end with these digits."""
    if store.database.rows("SELECT 1 FROM records WHERE call = ? LIMIT 1", (id,)):
        return [id]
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
        answered |= kind == "answer"
        if kind in ("decision", "outcome"):
            call.update((key, value) for key, value in record.items() if key not in _ENVELOPE)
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
