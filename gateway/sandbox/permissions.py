"""What a confined tool may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

MIB = 1024 * 1024


class PathTemplate(NamedTuple):
    """A grant such as `data/${session.tenant}`. Each call brings the path that it stands for."""

    root: str  # the absolute, resolved folder that holds every session's path
    rest: str
    writable: bool


@dataclass(frozen=True)
class SandboxPermissions:
    """Tools with equal permissions share a fork server. In warm mode they also share workers."""

    read: tuple[str, ...] = ()  # absolute, resolved paths
    write: tuple[str, ...] = ()
    templates: tuple[PathTemplate, ...] = ()
    network: tuple[str, ...] = ()  # "api.example.com", "*.example.org", "db.internal:5432"
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # names and values
    memory: int = 2048 * MIB
    cpu: float | None = None  # CPU seconds for each call; with None, only the deadline applies
    file_size: int = 1024 * MIB
    processes: int = 64
    output: int = 64 * 1024  # bytes of stdout and stderr that are kept
    mode: Literal["fresh", "warm"] = "fresh"
    workers: int = 1
    setup: str | None = None  # "module:function", run once in each worker
    confine: bool = True

    @property
    def named_paths(self) -> tuple[str, ...]:
        return (*self.read, *self.write, *(template.root for template in self.templates))

    @property
    def shares_scratch(self) -> bool:
        """Whether workers may write in the fork server's scratch folder, which they all see."""
        return self.mode == "warm" and not self.templates


@dataclass(frozen=True)
class ConfinedTool:
    name: str
    handler: Callable[..., Any]
    permissions: SandboxPermissions
    # The classes of the tool's arguments. A worker must be able to import their modules.
    argument_types: tuple[type, ...] = ()
