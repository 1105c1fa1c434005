"""Untrusted text as rows. All of it is shown, and none of it reaches the left margin."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from rich.cells import get_character_cell_size

from gateway.approval.prompt.screen import Row, Style
from gateway.base.text import visible

_MAX_STACKED_MARKS = 3  # real scripts need no more, and a taller stack draws over other rows
_LABEL_WIDTH = 11
_LONG_TEXT = 200


def escaped(text: str) -> str:
    text = visible(text)
    if text.isascii():
        return text
    shown = []
    stacked = 0
    for char in text:
        stacked = stacked + 1 if unicodedata.category(char) in ("Mn", "Me") else 0
        shown.append(char if stacked <= _MAX_STACKED_MARKS else ascii(char)[1:-1])
    return "".join(shown)


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON that is safe to print and reads back as the same value."""
    return re.sub(
        r"[^\n -~]",
        lambda char: char[0] if visible(char[0]) == char[0] else json.dumps(char[0])[1:-1],
        json.dumps(value, ensure_ascii=False, indent=indent),
    )


def note(text: str, width: int, style: Style = "plain") -> Iterator[Row]:
    """A sentence of the prompt's own, which may quote untrusted text."""
    return _wrap(escaped(text), width, "", "  ", style, at_spaces=True)


def field(label: str, text: str, width: int, style: Style = "plain") -> Iterator[Row]:
    first = label.ljust(_LABEL_WIDTH)
    return _wrap(escaped(text), width, first, " " * len(first), style, at_spaces=True)


def argument(number: int, name: str, value: Any, width: int, remark: str = "") -> Iterator[Row]:
    """Only an argument's first row has a number; every later row starts with a bar."""
    label = f"{argument_name(name)} ({remark})" if remark else argument_name(name)
    first = f"{number:>3}. "
    if isinstance(value, str) and "\n" in value:
        lines, remarks = _spelled_out(value)
        yield from _wrap(escaped(f"{label} = text ({remarks}):"), width, first, "     : ")
        digits = len(str(len(lines)))
        for count, line in enumerate(lines, 1):
            yield from _wrap(line, width, f"     | {count:>{digits}}  ", f"     : {'':{digits}}  ")
        return
    text = as_json(value)
    if len(text) > _LONG_TEXT and isinstance(value, str):
        label += f" ({len(value):,} characters)"
    elif len(first + label + text) + 3 >= width:
        text = as_json(value, indent=2)
    for line in f"{label} = {text}".split("\n"):
        yield from _wrap(escaped(line), width, first, "     : ")
        first = "     | "


def argument_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) and visible(name) == name else as_json(name)


def diff(text: str, width: int) -> Iterator[Row]:
    lines, remarks = _spelled_out(text, margin=1)
    yield from field("Changes", f"a diff ({remarks})", width)
    styles: dict[str, Style] = {"+": "added", "-": "removed"}
    for line in lines:
        yield from _wrap(line, width, "     | ", "     :  ", styles.get(line[:1], "plain"))


def duration(seconds: float) -> str:
    """Exact to the second, as in `1h 5s`."""
    left = max(0, round(seconds))
    parts = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts) or "0s"


def _spelled_out(text: str, margin: int = 0) -> tuple[list[str], str]:
    """The text's lines, and what a reader must know to tell exactly what it holds."""

    def spell(line: str) -> str:
        trailing_space = line.endswith(" ") and len(line) > margin
        return escaped(line[:-1]) + r"\x20" if trailing_space else escaped(line)

    lines = text.removesuffix("\n").split("\n")
    remarks = [f"{len(lines):,} line{'s' * (len(lines) != 1)}"]
    if text.endswith("\n") and not margin:
        remarks.append("final line break")
    if any(spell(line) != line for line in lines):
        # Otherwise an escape would look like the same characters typed out.
        lines = [spell(line.replace("\\", "\\\\")) for line in lines]
        remarks.append(r"with escapes, \\ is one backslash")
    return lines, ", ".join(remarks)


def _wrap(
    text: str, width: int, first: str, later: str, style: Style = "plain", at_spaces: bool = False
) -> Iterator[Row]:
    start, margin = 0, first
    while True:
        # The last column stays empty: terminals differ on when a full row wraps.
        end = _fitting(text, start, max(2, width - 1 - len(margin)))
        if at_spaces and end < len(text) and (space := text.rfind(" ", start, end + 1)) > start:
            yield Row(margin + text[start:space], style)
            end = space + 1
        else:
            yield Row(margin + text[start:end], style)
        if end >= len(text):
            return
        start, margin = end, later


def _fitting(text: str, start: int, room: int) -> int:
    """Where the longest piece from `start` that fits in `room` columns ends."""
    if text[start : start + room + 1].isascii():
        return min(len(text), start + room)
    for end in range(start, len(text)):
        room -= get_character_cell_size(text[end])
        if room < 0:
            return end
    return len(text)
