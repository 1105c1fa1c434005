"""Leaving a tool alone for a while once it keeps failing."""

from __future__ import annotations

import math
import threading
import time

from gateway.policy.compiled import ToolPolicy
from gateway.policy.decide import Refusal


class Breakers:
    """Counts failures in a row, for each tool, in this process."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        self._open_until: dict[str, float] = {}
        self._lock = threading.Lock()

    def check(self, tool: ToolPolicy) -> None:
        until = self._open_until.get(tool.name)
        if until and tool.entry.breaker and (left := until - time.monotonic()) > 0:
            raise Refusal(
                "denied",
                "breaker",
                f"`{tool.alias}` keeps failing, so it is switched off for the next "
                f"{math.ceil(left / 10) * 10} s or less. Do without it, or tell the user.",
            )

    def starting(self, tool: ToolPolicy) -> None:
        """After the cooldown one call is let through, and the others wait for how it ends."""
        if tool.name in self._open_until and tool.entry.breaker:
            self._open_until[tool.name] = time.monotonic() + tool.entry.breaker.cooldown

    def ended(self, tool: ToolPolicy, *, failed: bool) -> None:
        if not (failed or tool.name in self._failures) or tool.entry.breaker is None:
            return
        with self._lock:
            if not failed:
                self._failures.pop(tool.name, None)
                self._open_until.pop(tool.name, None)
                return
            count = self._failures[tool.name] = self._failures.get(tool.name, 0) + 1
            if count >= tool.entry.breaker.failures:
                self._open_until[tool.name] = time.monotonic() + tool.entry.breaker.cooldown
