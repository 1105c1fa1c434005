"""Noticing when any process opens, answers or closes a request. One thread looks for all."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import Database
from gateway.store.log import first_id_at

Subscriber = Callable[[set[str]], object]

_REST = 0.02  # between looks, however much is going on
_FAULT_PAUSE = 0.25
# A request can be opened and closed between two looks, so the newest are read though closed.
_NEWEST = 10.0
# A sealed value starts with its nonce, which is new at every change.
_COLUMNS = "SELECT id, state, expires, substr(answer, 1, 13), sealed IS NULL FROM requests"
_LOOK = f"{_COLUMNS} WHERE sealed IS NOT NULL UNION ALL {_COLUMNS} WHERE id > ? AND sealed IS NULL"


class Watch:
    _watching: bool

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reset()
        on_fork(self, Watch._reset)

    @contextlib.contextmanager
    def subscribe(self, subscriber: Subscriber) -> Iterator[None]:
        """It gets the ids of requests that have, or may have, changed. Expiry is no change."""
        token = object()
        with self._lock:
            self._subscribers[token] = subscriber
            if not self._watching:
                threading.Thread(target=self._watch, name="gateway-watch", daemon=True).start()
                self._watching = True
        try:
            yield
        finally:
            with self._lock:
                self._subscribers.pop(token, None)
                if not self._subscribers:
                    self._wake.set()

    def tell(self, ids: set[str]) -> None:
        with self._lock:
            subscribers = list(self._subscribers.values())
        for subscriber in subscribers:
            subscriber(ids)

    def _watch(self) -> None:
        database = self._database
        known: dict[str, Any] = {}  # so the first look tells of all
        seen: object = self
        with database.listening(self._wake) as stamp:
            while self._is_wanted():
                self._wake.clear()
                try:
                    if (latest := stamp()) != seen:
                        rows = database.rows(_LOOK, (first_id_at(database.true_time() - _NEWEST),))
                        before, known, seen = known, {row[0]: row for row in rows}, latest
                        gone = {id for id in before.keys() - known.keys() if not before[id][-1]}
                        if changed := gone | {row[0] for row in rows if before.get(row[0]) != row}:
                            self.tell(changed)
                except StoreError:
                    time.sleep(_FAULT_PAUSE)
                    continue
                time.sleep(_REST)
                self._wake.wait(database.news_every)

    def _is_wanted(self) -> bool:
        with self._lock:
            self._watching = bool(self._subscribers)
            return self._watching

    def _reset(self) -> None:
        self._subscribers: dict[object, Subscriber] = {}
        self._lock, self._wake, self._watching = threading.Lock(), threading.Event(), False
