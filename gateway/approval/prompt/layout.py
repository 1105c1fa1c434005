"""Lays out untrusted text as rows. All of the text is shown, and never at the left margin."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from rich.cells import get_character_cell_size

from gateway.approval.prompt.screen import Row, Style
from gateway.base.text import counted, json_text, visible

_MAX_STACKED_MARKS = 3  # real scripts need no more, and a taller stack draws over other rows
_LABEL_WIDTH = 11
_LONG_TEXT = 200
_MAX_INDENTED = 100_000  # indenting can make a value many times longer


def escaped(text: str, keep: str = "") -> str:
    if text.isascii() and text.isprintable():
        return text
    chars = set(text).difference(keep)
    if marks := "".join(char for char in chars if unicodedata.category(char) in ("Mn", "Me")):
        excess = f"(?<=[{marks}]{{{_MAX_STACKED_MARKS}}})[{marks}]+"
        text = re.sub(excess, lambda stack: ascii(stack[0])[1:-1], text)
    return text.translate({ord(char): visible(char) for char in chars if visible(char) != char})


def note(text: str, width: int, style: Style = "plain") -> Iterator[Row]:
    """Lay out one of the prompt's own sentences, which may quote untrusted text."""
    return _wrap(escaped(text), width, "", "  ", style, at_spaces=True)


def field(label: str, text: str, width: int, style: Style = "plain") -> Iterator[Row]:
    first = label.ljust(_LABEL_WIDTH)
    return _wrap(escaped(text), width, first, " " * len(first), style, at_spaces=True)


def argument(number: int, name: str, value: Any, width: int, remark: str = "") -> Iterator[Row]:
    """Only an argument's first row has a number; every later row starts with a bar."""
    label = f"{argument_name(name)} ({remark})" if remark else argument_name(name)
    first = f"{number:>3}. "
    if isinstance(value, str) and "\n" in value:
        lines, remarks = spelled_out(value)
        yield from _wrap(escaped(f"{label} = text ({remarks})"), width, first, "     : ")
        digits = len(str(value.count("\n") + 1))
        for count, line in enumerate(lines, 1):
            yield from _wrap(line, width, f"     | {count:>{digits}}  ", f"     : {'':{digits}}  ")
        return
    text = json_text(value)
    if len(text) > _LONG_TEXT and isinstance(value, str):
        label += f" ({len(value):,} characters)"
    elif width <= len(first) + len(label) + len(text) + 3 < _MAX_INDENTED:
        text = json_text(value, indent=2)
    for line in f"{label} = {text}".split("\n"):
        yield from _wrap(escaped(line), width, first, "     : ")
        first = "     | "


def argument_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) and visible(name) == name else json_text(name)


def diff(text: str, width: int) -> Iterator[Row]:
    lines, remarks = spelled_out(text, margin=1)
    yield from field("Changes", f"a diff ({remarks})", width)
    styles: dict[str, Style] = {"+": "added", "-": "removed"}
    for line in lines:
        yield from _wrap(line, width, "     | ", "     :  ", styles.get(line[:1], "plain"))


def duration(seconds: float) -> str:
    """Format a duration to the second, as in `1h 5s`."""
    left = max(0, round(seconds))
    parts = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts) or "0s"


def spelled_out(text: str, margin: int = 0) -> tuple[Iterator[str], str]:
    """Return the text's lines, and the remarks that a reader needs to read them exactly."""
    body = text.removesuffix("\n")
    remarks = [counted(body.count("\n") + 1, "line")]
    if body != text and not margin:
        remarks.append("final line break")
    trailing_space = re.compile(f"(?m)(?<=.{{{margin}}}) $")
    flat = body.replace("\n", " ")
    if escaped(flat) != flat or trailing_space.search(body):
        # Otherwise an escape would look like the same characters typed out.
        body = trailing_space.sub(r"\\x20", body.replace("\\", "\\\\"))
        remarks.append("backslashes escaped")
        body = escaped(body, keep="\n")
    return (line[0] for line in re.finditer("(?m)^.*$", body)), ", ".join(remarks)


def _wrap(
    text: str, width: int, first: str, later: str, style: Style = "plain", at_spaces: bool = False
) -> Iterator[Row]:
    start, margin = 0, first
    while True:
        # The last column stays empty: terminals differ on when a full row wraps.
        end = _end_of_row(text, start, max(2, width - 1 - len(margin)))
        if at_spaces and end < len(text) and (space := text.rfind(" ", start, end + 1)) > start:
            yield Row(margin + text[start:space], style)
            end = space + 1
        else:
            yield Row(margin + text[start:end], style)
        if end >= len(text):
            return
        start, margin = end, later


def _end_of_row(text: str, start: int, room: int) -> int:
    """Return the end of the longest piece from `start` that fits in `room` columns."""
    if text[start : start + room + 1].isascii():
        return min(len(text), start + room)
    for end in range(start, len(text)):
        room -= get_character_cell_size(text[end])
        if room < 0:
            return end
    return len(text)
