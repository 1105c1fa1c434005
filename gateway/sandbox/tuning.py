"""Settings that are no part of a policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Tuning:
    landlock_abi: int | None = None  # use no more of Landlock than an older kernel would have
    backend: Literal["landlock", "nono"] | None = None  # None chooses by operating system
    broker: bool = True  # False behaves like a kernel that refuses a seccomp listener
    addresses: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # in place of DNS
    idle_fresh: float = 60.0  # seconds until unused processes are ended
    idle_warm: float = 900.0
    idle_groups: int = 12  # how many unused sets of grants may keep their processes
    import_timeout: float = 120.0


# Each new Sandbox reads this, so a test can replace it.
current = Tuning()
