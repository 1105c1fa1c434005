"""The built-in tools list_files and search_files.

Rules see only the folder in a call, so these tools leave out secret files themselves.
"""

import io
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from gateway.base.errors import ToolError
from gateway.base.text import visible
from gateway.builtin import disk
from gateway.builtin.disk import MAX_OUTPUT
from gateway.builtin.files import FilePath
from gateway.policy.library.inputs import quoted
from gateway.policy.library.paths import PathTest, matches, meets
from gateway.policy.library.secret_files import has_secret_name

_MAX_SECONDS = 10.0
_MAX_LINE = 400
_BULKY = {".git", ".hg", ".svn", ".venv", "venv", "node_modules", "__pycache__", ".tox"}
_BULKY |= {".mypy_cache", ".pytest_cache", ".ruff_cache"}

NamePattern = Annotated[str, Field(max_length=200)]


def list_files(
    path: FilePath = ".",
    depth: Annotated[int, Field(ge=1, le=64)] = 2,
    name: NamePattern = "",
    max_results: Annotated[int, Field(ge=1, le=5000)] = 500,
) -> str:
    """List a folder. Folders end in `/` and links in `@`. Secret files are left out.

    Args:
        path: The folder, absolute or relative to the working folder.
        depth: How many levels to show.
        name: Show only paths that end like this pattern, such as `*.py` or `tests/**/*.json`.
        max_results: The most entries to show.
    """
    walk = _Walk(path, "list")
    if not os.path.isdir(walk.top):
        raise ToolError(f"{quoted(path)} is not a folder.")
    lines = (
        walk.shown(entry.path) + ("@" if entry.is_symlink() else "/" if entry.is_dir() else "")
        for entry in walk.entries(depth)
        if not name or matches(entry.path, name)
    )
    return walk.report(lines, max_results, f"[Nothing found within {depth} levels.]")


def search_files(
    pattern: Annotated[str, Field(min_length=1, max_length=2000)],
    path: FilePath = ".",
    name: NamePattern = "",
    ignore_case: bool = False,
    max_results: Annotated[int, Field(ge=1, le=2000)] = 200,
) -> str:
    """Find the lines that match a regular expression, as `file:line:text`. Skips secret files.

    Args:
        pattern: A regular expression, without look-around or back-references.
        path: A folder or one file, absolute or relative to the working folder.
        name: Search only paths that end like this pattern, such as `*.py`.
        ignore_case: Match capital and small letters alike.
        max_results: The most lines to show.
    """
    return search((), (), pattern, path, name, ignore_case, max_results)


def search(
    refused: Sequence[PathTest],
    asked: Sequence[PathTest],
    pattern: str,
    path: str,
    name: str,
    ignore_case: bool,
    max_results: int,
) -> str:
    """Search, and skip each file that meets a test in `refused`.

    A test that is also in `asked` is ignored if the searched path itself meets the test, because a
    person has then approved this search.
    """
    expression = _compile(pattern, ignore_case)
    walk = _Walk(path, "search")
    tests = [test for test in refused if not (test in asked and meets(walk.top, test))]

    def is_refused(file: str) -> bool:
        return any(meets(file, test) for test in tests)

    def lines() -> Iterator[str]:
        if not os.path.isdir(walk.top):
            if is_refused(walk.top):
                raise ToolError(f"Can't search {quoted(path)}: the policy restricts reading it.")
            with disk.explained("search", path):
                yield from _matching_lines(expression, walk.top, walk)
            return
        for entry in walk.entries(depth=64):
            if entry.is_symlink():
                walk.left_out["links"] += 1
            elif not entry.is_dir() and (not name or matches(entry.path, name)):
                if is_refused(entry.path):
                    walk.left_out["files that the policy restricts"] += 1
                    continue
                try:
                    yield from _matching_lines(expression, entry.path, walk)
                except OSError:
                    walk.left_out["binary, huge or unreadable files"] += 1

    return walk.report(lines(), max_results, "[No matches.]")


def _compile(pattern: str, ignore_case: bool) -> Any:
    # RE2 takes time in proportion to the text, whatever the pattern.
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    options.never_nl = options.never_capture = True
    options.case_sensitive = not ignore_case
    try:
        return re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace").replace("(?m)", "")
        raise ToolError(
            f"The pattern is not valid: {why}. Put a backslash before punctuation to match it. "
            "Look-around and back-references are not supported."
        ) from None


def _matching_lines(expression: Any, path: str, walk: "_Walk") -> Iterator[str]:
    raw = disk.read_whole(path)
    if b"\0" in raw:
        raise OSError("it is not UTF-8 text")
    data = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig", "replace").read().encode()
    at, number = 0, 1
    while at < len(data) and walk.has_time() and (found := expression.search(data, at)):
        start = data.rfind(b"\n", 0, found.start()) + 1
        if start == len(data):
            return
        end = data.find(b"\n", found.start())
        end = len(data) if end < 0 else end
        number += data.count(b"\n", at, start)
        line = data[start:end].decode()
        if len(line) > _MAX_LINE:
            column = len(data[start : found.start()].decode(errors="ignore"))
            first = max(0, column - _MAX_LINE // 4)
            line = f"{line[first : first + _MAX_LINE]} [cut; starts at column {first + 1}]"
        yield f"{walk.shown(path)}:{number}:{line}"
        at, number = end + 1, number + 1


class _Walk:
    """Visits a folder in name order, follows no links, and counts what it skips."""

    def __init__(self, path: str, verb: str) -> None:
        location = disk.find(path)
        if location.secret:
            raise ToolError(f"Can't {verb} {quoted(path)}: it may hold secrets.")
        self.written, self.verb, self.top = path, verb, location.path
        self.aliases = location.aliases
        self.left_out: Counter[str] = Counter()
        self.deadline = time.monotonic() + _MAX_SECONDS
        self.timed_out = False

    def has_time(self) -> bool:
        self.timed_out = time.monotonic() > self.deadline
        return not self.timed_out

    def shown(self, path: str) -> str:
        """Return the path on one line, in a form that the other file tools accept."""
        below = path[len(self.top) :].lstrip("/")
        shown = os.path.join(self.written, below) if below else self.written
        return visible(shown if shown.startswith("./~") else shown.removeprefix("./"))

    def entries(self, depth: int) -> Iterator[os.DirEntry[str]]:
        with disk.explained(self.verb, self.written):
            top = _sorted_entries(self.top)
        return self._visit(top, depth)

    def _visit(self, entries: list[os.DirEntry[str]], depth: int) -> Iterator[os.DirEntry[str]]:
        for entry in entries:
            if not self.has_time():
                return
            below = entry.path[len(self.top) :]
            if any(map(has_secret_name, (entry.path, *(top + below for top in self.aliases)))):
                self.left_out["secret files or folders"] += 1
                continue
            yield entry
            if depth == 1 or not entry.is_dir(follow_symlinks=False):
                continue
            if entry.name in _BULKY:
                self.left_out[f"contents of {entry.name} (give it as the path to look inside)"] += 1
                continue
            try:
                inner = _sorted_entries(entry.path)
            except OSError:
                self.left_out["unreadable folders"] += 1
            else:
                yield from self._visit(inner, depth - 1)

    def report(self, lines: Iterator[str], limit: int, if_none: str) -> str:
        kept: list[str] = []
        size = 0
        for line in lines:
            size += len(line) + 1
            if len(kept) == limit or size > MAX_OUTPUT:
                kept.append(f"[Cut after {len(kept):,} results. Narrow the path or the name.]")
                break
            kept.append(line)
        if self.timed_out:
            kept.append(f"[Cut after {_MAX_SECONDS:.0f} seconds. Narrow the path or the name.]")
        notes = [f"[Left out: {what}: {count:,}.]" for what, count in self.left_out.items()]
        return "\n".join([*(kept or [if_none]), *notes])


def _sorted_entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)
