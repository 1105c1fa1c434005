"""The limits on what one node takes on. Only the event loop uses these classes."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from gateway.base.caller import Caller
from gateway.base.jsonvalue import MAX_BYTES
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession
from gateway.server.errors import HttpError
from gateway.store.requests import WAITING
from gateway.store.tokens import Token

_MOST_KEYS = 10_000
_PENDING = f"SELECT count(*) FROM requests WHERE {WAITING} AND policy = ? AND session LIKE ?"


@dataclass(frozen=True)
class Limits:
    body: int = MAX_BYTES
    bodies: int = 16  # how many bodies of that size may be in memory at once
    rate: float = 200  # requests a second, for each token
    burst_seconds: float = 10  # so many seconds' worth of that rate may be used at once
    failures: float = 1  # failed sign-ins a second, for each address
    running: int = 512  # requests at work
    waiting: int = 4096  # queued calls, long polls and streams
    pending: int = 2000  # calls that wait for a person, for each token, across nodes
    connections: int = 8192
    head_seconds: float = 10  # for a request's headers to arrive
    body_seconds: float = 30
    patience: float = 45  # how long an MCP call waits for a person. Most clients allow a minute.


class RateLimiter:
    """A leaky bucket for each key, stored as the moment when the bucket will be empty."""

    def __init__(self, rate: float, burst_seconds: float, what: str) -> None:
        self._interval, self._what = 1 / rate, what
        self._depth = max(burst_seconds, self._interval)
        self._empty_at: dict[str, float] = {}

    def take(self, key: str) -> None:
        now = time.monotonic()
        level = max(self._empty_at.get(key, now) - now, 0) + self._interval
        if level > self._depth:
            message = f"Too many {self._what}: the limit is {1 / self._interval:g} a second."
            raise HttpError(429, "rate_limited", message, retry_after=level - self._depth)
        self._empty_at.pop(key, None)  # keeps the least recently used key first
        self._empty_at[key] = now + level
        if len(self._empty_at) > _MOST_KEYS:
            del self._empty_at[next(iter(self._empty_at))]


class Quota:
    """Room for a number of things at once. No token may take more than half of the room."""

    def __init__(self, total: int, what: str) -> None:
        self.taken = 0
        self._total, self._share, self._what = total, max(total // 2, 1), what
        self._held = Counter[str]()

    def take(self, holder: str, count: int = 1) -> None:
        is_full = self.taken + count > self._total
        if is_full or self._held[holder] + count > self._share:
            whose = "The gateway" if is_full else "This token"
            message = f"{whose} has too many {self._what}. Wait for some to end."
            raise HttpError(429, "queue_full", message, retry_after=1)
        self.taken += count
        self._held[holder] += count

    def release(self, holder: str, count: int = 1) -> None:
        self.taken -= count
        self._held[holder] -= count
        if not self._held[holder]:
            del self._held[holder]


class Quotas:
    """The quotas of one role. Each role has its own, so agents can't crowd people out."""

    def __init__(self, limits: Limits) -> None:
        self.running = Quota(limits.running, "requests at work")
        self.waiting = Quota(limits.waiting, "queued calls, long polls and streams")
        self.bodies = Quota(limits.bodies * limits.body, "large bodies in memory")


class PendingLimit:
    """Limits a token's calls that wait for a person, so that no agent can flood the approvers.

    The calls are counted only after one has had to wait, so other calls pay nothing for the count.
    Calls that are under way at that moment may take a token past its limit.
    """

    def __init__(self, runtime: Runtime, most: int) -> None:
        self._runtime, self._most = runtime, most
        self._full: set[str] = set()  # the ids of tokens

    def count(self, token_id: str = "") -> int:
        """Count the pending calls of one token, or of the whole policy. This blocks."""
        store = self._runtime.store
        parameters = (store.now(), self._runtime.name, f"{token_id}%")
        return int(store.database.rows(_PENDING, parameters)[0][0])

    async def recount(self, token: Token, caller: Caller) -> bool:
        """Note whether the token is at its limit, and return that."""
        count = await self._runtime.store.offload(caller, partial(self.count, token.id))
        (self._full.add if count >= self._most else self._full.discard)(token.id)
        return count >= self._most

    async def check(
        self, token: Token, session: RuntimeSession, tool: Any, args: Any, caller: Caller
    ) -> None:
        """Raise HttpError if the token is at its limit and this call would need a person."""
        if (
            token.id in self._full
            and (await session.acheck(tool, args, caller)).verdict == "ask"
            and await self.recount(token, caller)
        ):
            message = f"{self._most:,} of this token's calls wait for a person, which is the limit."
            raise HttpError(429, "queue_full", message, retry_after=10)
