"""What a confined tool may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

MIB = 1024 * 1024


@dataclass(frozen=True)
class SandboxPermissions:
    """Tools with equal grants share a fork server process and, in warm mode, their workers."""

    read: tuple[str, ...] = ()  # absolute, resolved paths
    write: tuple[str, ...] = ()
    network: tuple[str, ...] = ()  # "api.example.com", "*.example.org", "db.internal:5432"
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # names and values
    memory: int = 2048 * MIB
    cpu: float | None = None  # seconds of processor time a call; None leaves it to the deadline
    file_size: int = 1024 * MIB
    processes: int = 64
    output: int = 64 * 1024  # bytes of stdout and stderr that are kept
    mode: Literal["fresh", "warm"] = "fresh"
    workers: int = 1
    setup: str | None = None  # "module:function", run once in each worker
    confine: bool = True


@dataclass(frozen=True)
class ConfinedTool:
    name: str
    handler: Callable[..., Any]
    permissions: SandboxPermissions
    # Classes that its arguments may be instances of, whose modules a worker must be able to import.
    argument_types: tuple[type, ...] = ()
