"""Everything that a keeper and its template are told, worked out by the host."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from gateway.sandbox.permissions import SandboxPermissions

Method = Literal["landlock", "nono", "none"]


def lineage(path: str) -> Iterator[str]:
    """An absolute path, then each folder above it."""
    while path != "/":
        yield path
        path = os.path.dirname(path)
    yield path


def lies_in(path: str, roots: Collection[str]) -> bool:
    return any(step in roots for step in lineage(path))


@dataclass(frozen=True)
class Access:
    """Resolved paths, each with all that is beneath it."""

    read: frozenset[str]
    write: frozenset[str]
    listed: frozenset[str]  # folders whose names can be seen, but not their files' contents

    def allows(self, action: str, path: str) -> bool:
        return (
            lies_in(path, self.write)
            or (action != "write" and lies_in(path, self.read))
            or (action == "list" and lies_in(path, self.listed))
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
    """Landlock's bit masks at one ABI. Plain numbers, so that a template needs no binding."""

    files: int  # all that is denied unless a rule allows it
    network: int
    scopes: int
    list: int
    read: int
    write: int
    on_a_file: int  # those that a rule for something other than a folder may have


@dataclass(frozen=True)
class Imports:
    """How to find the host's modules."""

    path: tuple[str, ...]
    project_folders: tuple[str, ...]  # entries of `path` that may not be listed
    modules: Mapping[str, tuple[str | None, tuple[str, ...] | None]]  # file, package folders
    library_roots: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    grants: SandboxPermissions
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
    # Each worker imports the tool itself, as threads and connections do not survive a fork.
    import_in_worker: bool
    command: tuple[str, ...] = ()  # a program for the worker to become, in place of serving tools


def scratch_folder(root: str, cell: int) -> str:
    """Cell 0 is the template."""
    return f"{root}/{cell}"
