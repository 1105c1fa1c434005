"""Waiting, on the event loop, for requests for approval to change. A wait costs nothing."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Iterator


class Watch:
    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.wake = self._event.set

    async def wait(self, seconds: float) -> bool:
        """Whether it has been woken since the last wait. That may be for no reason."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        woken = self._event.is_set()
        self._event.clear()
        return woken


class Changes:
    def __init__(self) -> None:
        self._watches: dict[str | None, set[Watch]] = {}

    @contextlib.contextmanager
    def watching(self, id: str | None = None) -> Iterator[Watch]:
        """One request, or any. Look at the store inside this block, and no change is missed."""
        watch = Watch()
        self._watches.setdefault(id, set()).add(watch)
        try:
            yield watch
        finally:
            self._watches[id].remove(watch)
            if not self._watches[id]:
                del self._watches[id]

    def announce(self, ids: Iterable[str | None]) -> None:
        for id in (None, *ids):
            for watch in self._watches.get(id, ()):
                watch.wake()

    def wake_all(self) -> None:
        self.announce(self._watches)
