"""A connection that is kept up for what it holds: a lock, or a place among the listeners."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from gateway.base.errors import StoreError
from gateway.store.postgres.link import Link, Statement, Target

_PAUSE = 0.2
_PING_EVERY = 10.0


class Tether:
    """`on_news` is called at each notification, and when some may have been missed."""

    def __init__(
        self, target: Target, hold: Statement, on_news: Callable[[], object] = lambda: None
    ) -> None:
        self._target, self._hold, self._on_news = target, hold, on_news
        self._link: Link | None = None
        self._ended = threading.Event()

    def connect(self) -> Link:
        link = Link(self._target)
        link.send([self._hold], prepare=False)
        self._link = link
        self._on_news()
        return link

    def keep_up(self) -> None:
        threading.Thread(target=self._keep_up, name="gateway-tether", daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def _keep_up(self) -> None:
        link, ping_at = self._link, time.monotonic() + _PING_EVERY
        while not self._ended.is_set():
            try:
                link = link or self.connect()
                if link.was_notified(_PAUSE):
                    self._on_news()
                if time.monotonic() > ping_at:
                    link.send([("SELECT 1", ())], patience=0.3)
                    ping_at = time.monotonic() + _PING_EVERY
            except StoreError:
                link = None
                self._ended.wait(_PAUSE)
        if link is not None:
            link.close()
