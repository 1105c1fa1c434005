"""The calls of one policy, newest first and a page at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator
from datetime import datetime

from gateway.audit.calls import Call, stories
from gateway.audit.search import Filter, Record
from gateway.pipeline.engine import Engine
from gateway.store.log import timestamp

Place = tuple[str, str]  # a call's time and its id

# With several writers, the log's order is that of time only to within this many seconds.
_DISORDER = 2.0


def newest(engine: Engine, only: Filter, before: Place | None, count: int) -> list[Call]:
    """So many calls from before that place. New calls never shift the later pages."""
    if before:
        # `until` leaves out its own moment, which other calls may share. This sorts just after it.
        end = f"{before[0]}+"
        only = dataclasses.replace(only, until=min(only.until or end, end))
    found: list[Call] = []
    settled = ""  # no call older than this can belong on the page
    with contextlib.closing(own_stories(engine, only, others=False)) as matches:
        for call, _ in matches:
            if call is None or (before and place_of(call) >= before):
                continue
            if place_of(call)[0] < settled:
                break
            found.append(call)
            if len(found) == count:
                settled = _earlier(min(map(place_of, found))[0])
    return sorted(found, key=place_of, reverse=True)[:count]


def _earlier(time: str) -> str:
    try:
        return timestamp(datetime.fromisoformat(time).timestamp() - _DISORDER)
    except ValueError:  # only tampering makes such a time
        return time


def place_of(call: Call) -> Place:
    return str(call["time"]), str(call["id"])


def own_stories(
    engine: Engine, only: Filter, *, others: bool
) -> Generator[tuple[Call | None, list[Record]], None, None]:
    for call, records in stories(engine.store, only, newest_first=True, others=others):
        if (call or records[0]).get("policy") == engine.name:
            yield call, records
