"""The configuration that the host sends to a supervisor and its fork server."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gateway.base.running import SessionPaths
from gateway.sandbox.permissions import SandboxPermissions

Method = Literal["landlock", "nono", "none"]


def ancestors(path: str) -> Iterator[str]:
    """Yield an absolute path, and then each folder above it."""
    while path != "/":
        yield path
        path = os.path.dirname(path)
    yield path


def is_within(path: str, roots: Collection[str]) -> bool:
    return any(step in roots for step in ancestors(path))


@dataclass(frozen=True)
class Access:
    """The paths that a worker may use. Each is resolved, and includes everything beneath it."""

    read: frozenset[str]
    write: frozenset[str]
    listed: frozenset[str]  # folders that may be listed, although their files may not be read

    def adding(self, paths: SessionPaths) -> Access:
        return Access(self.read.union(paths.read), self.write.union(paths.write), self.listed)

    def allows(self, action: str, path: str) -> bool:
        return (
            is_within(path, self.write)
            or (action != "write" and is_within(path, self.read))
            or (action == "list" and is_within(path, self.listed))
        )


@dataclass(frozen=True)
class Filters:
    """Compiled seccomp programs."""

    brokered: bytes | None
    static: bytes  # for kernels that give no listener
    trapped: Mapping[int, str]  # the names of the system calls that reach the broker
    seccomp_number: int


@dataclass(frozen=True)
class Rights:
    """Landlock's bit masks for one ABI, as plain numbers, so the fork server needs no library."""

    files: int  # the file rights that are denied unless a rule allows them
    network: int
    scopes: int
    list: int
    read: int
    write: int
    on_a_file: int  # the rights that are valid in a rule for a file, as opposed to a folder


@dataclass(frozen=True)
class Imports:
    """How to find the host's modules."""

    path: tuple[str, ...]
    project_folders: tuple[str, ...]  # entries of `path` that may not be listed
    # For each module's name: its file, and its folders if it is a package.
    modules: Mapping[str, tuple[str | None, tuple[str, ...] | None]]
    library_roots: tuple[str, ...]


@dataclass(frozen=True)
class SandboxConfig:
    permissions: SandboxPermissions
    method: Method
    rights: Rights | None
    filters: Filters | None
    access: Access
    env: Mapping[str, str]
    imports: Imports
    snapshot: bytes
    scratch_parent: str
    working_folder: str
    addresses: Mapping[str, tuple[str, ...]]
    # Whether each worker imports the tools itself, because threads and connections do not survive a
    # fork.
    import_in_worker: bool
    idle_workers: int
    command: tuple[str, ...] = ()  # if set, the worker executes this program and serves no tools


@dataclass(frozen=True)
class Settings:
    landlock_abi: int | None = None  # behave like an older kernel with this ABI
    backend: Literal["landlock", "nono"] | None = None  # None chooses by operating system
    broker: bool = True  # False behaves like a kernel that refuses a seccomp listener
    addresses: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # fixed DNS answers
    idle_fresh: float = 60.0  # seconds until unused processes are ended
    idle_warm: float = 900.0
    idle_pools: int = 12  # how many idle pools may keep their processes
    idle_workers: int = 16  # how many a warm pool keeps for different sessions' paths
    import_timeout: float = 120.0


# Each new Sandbox reads this, so a test can replace it.
settings = Settings()


def scratch_folder(root: str, number: int) -> str:
    """Return the path of a worker's scratch folder. Number 0 is the fork server."""
    return f"{root}/{number}"
