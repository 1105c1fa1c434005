"""Circuit breakers: a tool that keeps failing is left alone for a while."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from gateway.base.forks import on_fork
from gateway.core.identity import Identity, Owner
from gateway.core.refusals import Code, Refusal
from gateway.policy.compiled import ToolPolicy


@dataclass
class _Outage:
    """A tool's failures in a row, by the owner of each call."""

    failures: Counter[Owner] = field(default_factory=Counter)
    open_until: float = 0.0

    def affects(self, owner: Owner, threshold: int) -> bool:
        """One owner's failures open the breaker for that owner alone.

        It opens for all once others have half of the failures that it takes. One tenant's users
        count as one there, because they may share a quota that is used up.
        """
        sources: Counter[object] = Counter()
        for failed, count in self.failures.items():
            sources[failed if failed.tenant is None else failed.tenant] += count
        total, most = sources.total(), max(sources.values(), default=0)
        is_shared = total >= threshold and total - most >= threshold / 2
        return is_shared or self.failures[owner] >= threshold


class Breakers:
    """The breakers of one gateway, in one process."""

    def __init__(self) -> None:
        self.reset()
        on_fork(self, Breakers.reset)

    def reset(self) -> None:
        self._outages: dict[str, _Outage] = {}
        self._lock = threading.Lock()

    def refusal(self, tool: ToolPolicy, maker: Identity) -> Refusal | None:
        outage = self._affecting(tool, maker) if self._outages else None
        if outage is None or (left := outage.open_until - time.monotonic()) <= 0:
            return None
        fields = {"tool": tool.alias, "seconds": math.ceil(left / 10) * 10}
        return Refusal(Code.BREAKER_OPEN, "breaker", fields)

    def call_started(self, tool: ToolPolicy, maker: Identity) -> None:
        """After the cooldown one call is let through, and the others are refused until it ends."""
        if self._outages and tool.entry.breaker and (outage := self._affecting(tool, maker)):
            outage.open_until = time.monotonic() + tool.entry.breaker.cooldown

    def call_ended(self, tool: ToolPolicy, maker: Identity, *, is_outage: bool) -> None:
        if not is_outage:
            self._outages.pop(tool.name, None)
        elif tool.entry.breaker:
            with self._lock:
                outage = self._outages.setdefault(tool.name, _Outage())
                outage.failures[maker.owner] += 1
                if outage.affects(maker.owner, tool.entry.breaker.failures):
                    outage.open_until = time.monotonic() + tool.entry.breaker.cooldown

    def _affecting(self, tool: ToolPolicy, maker: Identity) -> _Outage | None:
        outage, breaker = self._outages.get(tool.name), tool.entry.breaker
        with self._lock:
            affects = outage and breaker and outage.affects(maker.owner, breaker.failures)
        return outage if affects else None
