"""The diff that an approver sees before a file is written. This runs in the host."""

from __future__ import annotations

import difflib
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gateway.base.errors import ToolError
from gateway.base.text import visible
from gateway.builtin import disk, files

_MAX_BYTES = 1024 * 1024
_MAX_CHARACTERS = 200_000
_MAX_LINES_TO_ALIGN = 500


def describe_change(
    handler: Callable[..., Any], args: Mapping[str, Any], readable: Sequence[str]
) -> str | None:
    if handler not in (files.write_file, files.edit_file):
        return None
    try:
        location = disk.find(args["path"])
        if not location.inside(readable):
            return "[No diff: the file is outside what the tool may read.]"
        if location.secret:
            return "[No diff: the file may hold secrets.]"
        with disk.explained("read", args["path"]):
            try:
                old = disk.read_whole(location.path, _MAX_BYTES).decode()
            except FileNotFoundError:
                if handler is files.edit_file:
                    raise
                old = None
        if handler is files.write_file:
            new = files.rewritten((old or "").encode(), args["content"])
        else:
            edit = args["old_text"], args["new_text"], args.get("replace_all", False)
            new, _ = files.edited(old or "", *edit)
    except ToolError as error:
        return f"[No diff: {error}]"
    if len(new) > _MAX_BYTES:
        return f"[No diff: the new text is larger than {_MAX_BYTES:,} characters.]"
    if old == new:
        return "[The file would not change.]"
    name = visible(location.path)
    diff = f"--- {'/dev/null' if old is None else name}\n+++ {name}\n"
    diff += "".join(_hunks(io.StringIO(old or "").readlines(), io.StringIO(new).readlines()))
    if len(diff) > _MAX_CHARACTERS:
        return f"{diff[:_MAX_CHARACTERS]}\n[Cut: the diff has {len(diff):,} characters.]"
    return diff


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _BoundedMatcher(old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _marked(" " if tag == "equal" else "-", old[old_start:old_end])
            if tag != "equal":
                yield from _marked("+", new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")


class _BoundedMatcher(difflib.SequenceMatcher[str]):
    """difflib can take cubic time, so a long stretch of changes is compared line for line."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self.old, self.new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        head = _common_start(self.old, self.new)
        tail = _common_start(self.old[head:][::-1], self.new[head:][::-1])
        old, new = self.old[head : len(self.old) - tail], self.new[head : len(self.new) - tail]
        blocks = [(0, 0, head)]
        if max(len(old), len(new)) <= _MAX_LINES_TO_ALIGN:
            aligned = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
            blocks += ((head + a, head + b, size) for a, b, size in aligned)
        elif len(old) == len(new):
            changed = [at for at, line in enumerate(old) if line != new[at]]
            for before, after in itertools.pairwise(changed):
                blocks.append((head + before + 1, head + before + 1, after - before - 1))
        blocks.append((head + len(old), head + len(new), tail))
        end = difflib.Match(len(self.old), len(self.new), 0)
        return [*(difflib.Match(*block) for block in blocks if block[2]), end]


def _common_start(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))
