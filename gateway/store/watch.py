"""Tells subscribers when any process opens, answers or closes an approval request.

One thread reads the requests and compares them with its previous reading. A commit in this process
wakes the thread at once. The database reports the commits of other processes, or is polled.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store import background
from gateway.store.database import Database
from gateway.store.log import first_id_at

Subscriber = Callable[[set[str]], object]

_IDLE_SECONDS = 10.0  # how long the thread outlives its last subscriber
_FAULT_PAUSE = 0.25
# A flood of changes costs a bounded amount: each kind of reading has a rate, in rows a second.
_LIVE_RATE, _CLOSED_RATE = 100_000, 20_000
_BURST = 0.1  # seconds' worth of live rows that may be read without a pause
_CLOSED_PAUSE = 0.02
_RECENT = 10.0  # seconds
# A sealed answer starts with its nonce, which is new at every change.
_LIVE = "SELECT id, state, expires, substr(answer, 1, 13) FROM requests WHERE state != 'closed'"
_RECENTLY_CLOSED = "SELECT id FROM requests WHERE id > ? AND state = 'closed'"


class Watch:
    _has_thread: bool

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reset()
        on_fork(self, Watch._reset)

    @contextlib.contextmanager
    def subscribe(self, subscriber: Subscriber) -> Iterator[None]:
        """Call `subscriber` with the ids of requests that may have changed. Expiry is no change."""
        token = object()
        with self._lock:
            self._subscribers[token] = subscriber
            if not self._has_thread:
                self._has_thread = True
                background.start("gateway-watch", self._watch)
        try:
            yield
        finally:
            self._last_used = time.monotonic()
            self._subscribers.pop(token, None)

    def tell(self, ids: set[str]) -> None:
        """Call every subscriber with these ids, on this thread."""
        for subscriber in self._subscribers.copy().values():
            try:
                subscriber(ids)
            except Exception as error:
                diagnostics.error(
                    "subscriber_failed",
                    "A change to a request was not passed on: {error}",
                    error=repr(error),
                )

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _watch(self) -> None:
        reader = _Reader(self._database)
        seen: object = self  # differs from every version, so the first reading reports everything
        with self._database.listening(self._wake) as version:
            while True:
                self._wake.clear()
                if not self._is_needed():
                    return
                try:
                    if (latest := version()) != seen:
                        self._tell_if_any(reader.changed_live())
                        seen = latest
                    self._tell_if_any(reader.newly_closed())
                except StoreError:
                    self._closed.wait(_FAULT_PAUSE)
                    continue
                if (pause := reader.live_due - time.monotonic()) > 0:
                    self._closed.wait(pause)
                self._wake.wait(min(self._database.news_every, reader.closed_due_in()))

    def _tell_if_any(self, ids: set[str]) -> None:
        if ids:
            self.tell(ids)

    def _is_needed(self) -> bool:
        with self._lock:
            in_use = bool(self._subscribers) or time.monotonic() < self._last_used + _IDLE_SECONDS
            self._has_thread = in_use and not self._closed.is_set()
            return self._has_thread

    def _reset(self) -> None:
        self._subscribers: dict[object, Subscriber] = {}
        self._lock = threading.Lock()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._has_thread, self._last_used = False, 0.0


class _Reader:
    """Finds the requests that differ from the previous reading."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._live: dict[str, Any] = {}
        self._closed: set[str] = set()
        self._closed_is_stale = False
        self.live_due = self._closed_due = 0.0  # the earliest times for the next readings

    def changed_live(self) -> set[str]:
        """Return the live requests that are new or have changed, and those no longer live."""
        before, self._live = self._live, {row[0]: row for row in self._database.rows(_LIVE)}
        self.live_due = max(self.live_due, time.monotonic() - _BURST) + len(self._live) / _LIVE_RATE
        gone = before.keys() - self._live.keys()
        self._closed |= gone
        self._closed_is_stale = True
        return gone | {id for id, row in self._live.items() if before.get(id) != row}

    def newly_closed(self) -> set[str]:
        """Return the requests that were both opened and closed between two readings."""
        if self.closed_due_in() > 0:
            return set()
        since = first_id_at(self._database.true_time() - _RECENT)
        rows = self._database.rows(_RECENTLY_CLOSED, (since,))
        before, self._closed = self._closed, {id for (id,) in rows}
        self._closed_due = time.monotonic() + _CLOSED_PAUSE + len(rows) / _CLOSED_RATE
        self._closed_is_stale = False
        return self._closed - before - self._live.keys()  # `changed_live` reports the live

    def closed_due_in(self) -> float:
        return self._closed_due - time.monotonic() if self._closed_is_stale else float("inf")
