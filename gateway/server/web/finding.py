"""The calls of one policy, newest first and a page at a time."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Generator

from gateway.audit.calls import Call, calls_with_records
from gateway.audit.search import Filter, Record
from gateway.runtime.runtime import Runtime

Place = tuple[str, str]  # a call's time and its id

PAGE_BYTES = 8 * 1024 * 1024


def newest(
    engine: Runtime, only: Filter, before: Place | None, count: int
) -> tuple[list[Call], bool]:
    """A page of calls from before that place, and whether there are older ones.

    New calls never shift the later pages. Large calls make a page shorter.
    """
    if before:
        # `until` leaves out its own moment, which other calls may share. This sorts just after it.
        end = f"{before[0]}+"
        only = dataclasses.replace(only, until=min(only.until or end, end))
    page, more = _page(engine, only, before, count, to_the_end=False)
    if more:
        # The log is only roughly in order of time, but its index says where else these times are.
        only = dataclasses.replace(only, since=place_of(page[-1])[0])
        page, _ = _page(engine, only, before, count, to_the_end=True)
    return page, more


def _page(
    engine: Runtime, only: Filter, before: Place | None, count: int, *, to_the_end: bool
) -> tuple[list[Call], bool]:
    kept: list[tuple[Place, int, Call]] = []  # oldest first, each with its size
    dropped: Place | None = None
    size = 0
    with contextlib.closing(own_stories(engine, only, others=False)) as matches:
        for call, _ in matches:
            if call is None or (before and place_of(call) >= before):
                continue
            if dropped is None or place_of(call) > dropped:
                entry = (place_of(call), len(ascii(call)), call)
                bisect.insort(kept, entry, key=lambda one: one[0])
                size += entry[1]
            while len(kept) > count or (size > PAGE_BYTES and len(kept) > 1):
                dropped, freed, _call = kept.pop(0)
                size -= freed
            if dropped and not to_the_end:
                break
    return [call for _, _, call in reversed(kept)], dropped is not None


def place_of(call: Call) -> Place:
    return str(call["time"]), str(call["id"])


def own_stories(
    engine: Runtime, only: Filter, *, others: bool
) -> Generator[tuple[Call | None, list[Record]], None, None]:
    for call, records in calls_with_records(engine.store, only, newest_first=True, others=others):
        if (call or records[0]).get("policy") == engine.name:
            yield call, records
