"""Calls, put together from their records."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from gateway.audit.search import Filter, Progress, Record, Search, ends_call
from gateway.store import Store
from gateway.store.log import timestamp

Call = dict[str, Any]

BOOKKEEPING = {"v", "chain", "seq", "prev", "time", "kind", "call", "owner", "verdict", "continues"}
_ALWAYS = ("id", "time", "session", "principal", "tool", "args", "status", "rule")
_EVERYTHING = Filter()


def calls(
    store: Store,
    only: Filter = _EVERYTHING,
    *,
    newest_first: bool = False,
    progress: Progress | None = None,
) -> Iterator[Call]:
    """Yield calls in the order in which they began. The log is read only as far as needed."""
    found = calls_with_records(
        store, only, newest_first=newest_first, progress=progress, others=False
    )
    return (call for call, _ in found if call)


def calls_with_records(
    store: Store,
    only: Filter = _EVERYTHING,
    *,
    newest_first: bool = False,
    progress: Progress | None = None,
    others: bool = True,
) -> Generator[tuple[Call | None, list[Record]], None, None]:
    """Yield each call with its records. With `others`, also yield records that have no call."""
    with store.snapshot() as snapshot:
        for records in Search(snapshot).candidates(only, newest_first, others, progress):
            call = summary(store, records) if records[0].get("call") else None
            if only.admits(call or records[0], records):
                yield call, records


def summary(store: Store, records: Sequence[Record]) -> Call:
    """Merge a call's records into its current state: its latest decision and its outcome."""
    call: Call = dict.fromkeys(_ALWAYS)
    decision: Record = {}
    answered = False
    for record in records:
        kind = record.get("kind")
        if kind == "decision":
            decision, answered = record, False
            for outdated in ("reason", "expires", "sent", "repairs", "cut"):
                call.pop(outdated, None)
            call.update(record)
        elif kind == "outcome":
            cut = call.get("cut", {}) | record.get("cut", {})
            call.update(record, **({"cut": cut} if cut else {}))
        elif kind == "answer":
            answered = not record.get("needed")
            if record.get("edited"):
                call["edited"] = True
        if ends_call(record):
            break  # a record that was added later must not change a signed outcome
    for name in BOOKKEEPING:
        if name != "time":
            call.pop(name, None)
    call["id"], call["time"] = records[0].get("call"), records[0].get("time")
    if call["status"] is None:
        call["status"] = _unfinished_status(store, decision, answered)
    return call


def _unfinished_status(store: Store, decision: Record, answered: bool) -> str:
    if decision.get("verdict") != "ask":
        return "running" if store.liveness.is_alive(str(decision.get("owner"))) else "unknown"
    in_time = str(decision.get("expires")) > timestamp(store.true_time())
    return "pending" if answered or in_time else "expired"
