"""Records as text for a terminal or a pipe, and progress on stderr."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from gateway.base.text import json_text, shorten, visible

_QUIET_FOR = 0.5  # seconds before progress shows
_BAR = 24


def local(moment: Any, pattern: str) -> str:
    try:
        return datetime.fromisoformat(moment).astimezone().strftime(pattern)
    except (TypeError, ValueError, OverflowError):
        return "?"


def as_typed(call: dict[str, Any]) -> str:
    """Format a call on one line, like a function call."""
    args = call["args"]
    if isinstance(args, dict):
        text = ", ".join(f"{name}={shorten(json_text(item), 200)}" for name, item in args.items())
    else:
        text = json_text(args)
    notice = "[cut in the log] " if "args" in call.get("cut", ()) else ""
    return f"{notice}{shorten(str(call['tool']), 64)}({shorten(text, 300)})"


def heading(text: str, style: str = "bold") -> None:
    say(text, style=style, later="  ")


def say(
    text: str, first: str = "", later: str | None = None, style: str = "", cut: bool = False
) -> None:
    """Print untrusted text, wrapped on a terminal, after the prefix `first`.

    Later lines are indented, so that the text can't imitate a line of the command's own.
    """
    later = " " * len(first) if later is None else later
    lines = visible(text, keep="\n" if later else "").split("\n")
    if not sys.stdout.isatty():
        print(first + f"\n{later}".join(lines))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False)
    room = max(console.width - max(len(first), len(later)), 20)
    for line in lines:
        fitted = Text(line, style)
        if cut:
            fitted.truncate(room, overflow="ellipsis")
        for row in fitted.wrap(console, room):
            row.rstrip()
            console.print(Text(first, "dim") + row, soft_wrap=True)
            first = later


def table(headings: Sequence[str], rows: Sequence[Sequence[Any]], numbers: int) -> None:
    """Print a table. The last `numbers` columns align right; the others are cut to fit."""
    from rich.cells import cell_len, set_cell_size

    lines = [headings, *([f"{c:,}" if type(c) is int else visible(c) for c in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    texts = len(widths) - numbers
    room = shutil.get_terminal_size().columns - 2 * len(widths)
    while sys.stdout.isatty() and sum(widths) > room and max(widths[:texts]) > 6:
        widest = widths.index(max(widths[:texts]))
        widths[widest] = min(widths[widest] - 1, room)
    for line in lines:
        cells = [
            cell.rjust(width)
            if place >= texts
            else set_cell_size(cell, width - (cut := cell_len(cell) > width)) + "…" * cut
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        say("  ".join(cells).rstrip(), "  ", style="dim" if line is headings else "")


@contextlib.contextmanager
def progress(doing: str, *, printing: bool = False) -> Iterator[Callable[[int, int], None] | None]:
    """Show a progress bar on a terminal once the work has taken a while.

    Set `printing` if the work prints as it goes: the bar is then left out of the same terminal.
    """
    if not sys.stderr.isatty() or (printing and sys.stdout.isatty()):
        yield None
        return
    next_at, shown = time.monotonic() + _QUIET_FOR, ""

    def show(done: int, total: int) -> None:
        nonlocal next_at, shown
        if time.monotonic() >= next_at:
            next_at, part = time.monotonic() + 0.1, min(max(done / max(total, 1), 0), 1)
            shown = f"{doing} [{'#' * int(part * _BAR):<{_BAR}}] {part:4.0%}"
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
