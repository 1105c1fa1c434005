"""The bounds on what one node takes on. All of this runs on the event loop."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gateway.base.jsonvalue import MAX_BYTES
from gateway.server.refusal import Refused

_MOST_KEYS = 10_000
SMALL_BODY = 16 * 1024  # so many bytes of each body are not counted


@dataclass(frozen=True)
class Limits:
    body: int = MAX_BYTES
    bodies: int = 16  # of that size fit in memory at once; one token may have half
    rate: float = 200  # requests a second, for each token
    burst_seconds: float = 10  # of that rate may be used at once
    failures: float = 1  # failed sign-ins a second, for each address
    running: int = 512  # requests at work; one token may have half
    waiting: int = 4096  # long polls and streams; one token may have half
    pending: int = 2000  # calls that wait for a person, for each token, across nodes
    connections: int = 8192
    head_seconds: float = 10  # for a request's headers to arrive
    body_seconds: float = 30
    patience: float = 45  # that an MCP call waits for a person: less than most clients would


class RateLimiter:
    """A leaky bucket for each key, kept as the moment when it will be empty."""

    def __init__(self, rate: float, burst_seconds: float, what: str) -> None:
        self._interval, self._what = 1 / rate, what
        self._depth = max(burst_seconds, self._interval)
        self._empty_at: dict[str, float] = {}

    def take(self, key: str) -> None:
        now = time.monotonic()
        backlog = max(self._empty_at.get(key, now) - now, 0) + self._interval
        if backlog > self._depth:
            message = f"Too many {self._what}: the limit is {1 / self._interval:g} a second."
            raise Refused(429, "rate_limited", message, retry_after=backlog - self._depth)
        self._empty_at.pop(key, None)  # the longest unused comes first
        self._empty_at[key] = now + backlog
        if len(self._empty_at) > _MOST_KEYS:
            del self._empty_at[next(iter(self._empty_at))]


class Places:
    """Room for so many at once. No holder can take more than half, and so shut the others out."""

    def __init__(self, total: int, what: str) -> None:
        self.taken = 0
        self._total, self._share, self._what = total, max(total // 2, 1), what
        self._held = Counter[str]()

    def take(self, holder: str, count: int = 1, *, even_if_full: bool = False) -> None:
        is_full = self.taken + count > self._total
        if not even_if_full and (is_full or self._held[holder] + count > self._share):
            whose = "The gateway" if is_full else "This token"
            message = f"{whose} has too many {self._what}. Wait for some to end."
            raise Refused(429, "queue_full", message, retry_after=1)
        self.taken += count
        self._held[holder] += count

    def leave(self, holder: str, count: int = 1) -> None:
        self.taken -= count
        self._held[holder] -= count
        if not self._held[holder]:
            del self._held[holder]

    @contextlib.contextmanager
    def one(self, holder: str) -> Iterator[None]:
        self.take(holder)
        try:
            yield
        finally:
            self.leave(holder)
