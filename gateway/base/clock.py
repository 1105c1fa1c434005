"""The time that policies go by. Tests and replays set their own; deadlines and the log never do."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar

override: ContextVar[Callable[[], float] | None] = ContextVar("clock", default=None)


def now() -> float:
    return (override.get() or time.time)()
