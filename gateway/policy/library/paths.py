"""Rule functions for paths. A path is resolved as the kernel would, then compared by component."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from gateway.policy.library.inputs import Texts, evaluating, quoted, texts
from gateway.policy.library.secret_files import has_secret_name

_MAX_LENGTH = 4096
_MAX_LINKS = 40
_NO_LINK = (errno.EINVAL, errno.ENOENT, errno.ENOTDIR)

# `named` with patterns, `inside` with folders, or `not`, `all` or `any` with other tests.
PathTest = tuple[str, tuple[Any, ...]]


@dataclass(frozen=True, slots=True)
class Location:
    """Where a path leads. The file need not exist."""

    path: str
    aliases: tuple[str, ...] = ()  # the path's other names, one for each link followed

    @property
    def secret(self) -> bool:
        return has_secret_name(self.path) or any(map(has_secret_name, self.aliases))

    def inside(self, folders: Iterable[str]) -> bool:
        return any(f"{self.path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def locate(path: str, start: str) -> Location:
    """Resolve `path` from the folder `start`, or raise ValueError.

    os.path.realpath is not safe here: after a loop or an error, it leaves later links unresolved.
    """
    if len(path) > _MAX_LENGTH:
        raise ValueError(f"A path may have at most {_MAX_LENGTH:,} characters.")
    reached = ""
    aliases: list[str] = []
    ahead = os.path.join(start, path).split("/")[::-1]
    while ahead:
        step = ahead.pop()
        if step in ("", "."):
            continue
        if step == "..":
            reached = reached.rpartition("/")[0]
            continue
        here = f"{reached}/{step}"
        try:
            target = os.readlink(here)
        except OSError as error:
            if error.errno not in _NO_LINK:
                raise ValueError(f"Can't resolve {quoted(path)}: {error.strerror}.") from None
            reached = here
            continue
        if here.startswith("/proc/"):
            raise ValueError(f"{quoted(path)} leads somewhere else in each process. Name the file.")
        if len(aliases) == _MAX_LINKS:
            raise ValueError(f"Can't resolve {quoted(path)}: its links form a loop.")
        aliases.append(os.path.normpath("/".join((here, *reversed(ahead)))))
        if target.startswith("/"):
            reached = ""
        ahead += target.split("/")[::-1]
    return Location(reached or "/", tuple(aliases))


def locate_argument(path: str, start: str) -> Location:
    """Resolve a path from a call. Refuse `~` and `file:`, which tools read in different ways."""
    if path.startswith("~") or path.lower().startswith("file:/"):
        raise ValueError(f"{quoted(path)} is ambiguous. Write the full path, starting with `/`.")
    return locate(path, start)


def matches(path: str, pattern: str) -> bool:
    """Whether `path` ends as `pattern` does. `*` stays within a name, and `**` spans names."""
    names = path.casefold().split("/")
    pattern = pattern.casefold().removeprefix("./")
    if pattern.endswith("/"):
        pattern += "**"
    positions = set(range(len(names)))
    for step in pattern.split("/"):
        if step == "**":
            positions = set(range(min(positions), len(names) + 1))
        else:
            positions = {
                at + 1 for at in positions if at < len(names) and fnmatchcase(names[at], step)
            }
        if not positions:
            return False
    return len(names) in positions


def meets(path: str, test: PathTest) -> bool:
    """Return whether a path passes a test. The path and the test's folders must be resolved."""
    kind, parts = test
    if kind == "named":
        return any(matches(path, pattern) for pattern in parts)
    if kind == "inside":
        return Location(path).inside(parts)
    results = [meets(path, part) for part in parts]
    return all(results) if kind == "all" else any(results) != (kind == "not")


@dataclass(frozen=True)
class PathRules:
    policy_folder: str
    own_folder: str

    @property
    def working_folder(self) -> str:
        return evaluating.values.who.folder or self.own_folder

    def folders(self, folders: Texts) -> list[str]:
        """Resolve the folders that a policy names."""
        return [
            locate(os.path.expanduser(folder), self.policy_folder).path for folder in texts(folders)
        ]

    def resolved(self, path: str) -> str:
        return locate_argument(path, self.working_folder).path

    def inside(self, paths: Texts, folders: Texts) -> bool:
        roots = self.folders(folders)
        return all(locate_argument(p, self.working_folder).inside(roots) for p in texts(paths))

    def secret_file(self, paths: Texts) -> bool:
        return any(locate_argument(path, self.working_folder).secret for path in texts(paths))

    def named(self, path: str, patterns: Texts) -> bool:
        resolved = self.resolved(path)
        return any(matches(resolved, pattern) for pattern in texts(patterns))
