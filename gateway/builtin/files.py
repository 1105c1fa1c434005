"""The built-in tools read_file, write_file and edit_file."""

import io
import re
from typing import Annotated, TextIO

from pydantic import Field

from gateway.base.errors import ToolError
from gateway.base.text import counted
from gateway.builtin import disk
from gateway.builtin.disk import BOM, MAX_OUTPUT

FilePath = Annotated[str, Field(min_length=1, max_length=4096)]


def read_file(
    path: FilePath,
    start_line: Annotated[int, Field(ge=1)] = 1,
    max_lines: Annotated[int, Field(ge=1)] = 2000,
    start_column: Annotated[int, Field(ge=1)] = 1,
) -> str:
    """Read a UTF-8 text file. If it is cut short, a last line in brackets says how to go on.

    Args:
        path: The file, absolute or relative to the working folder.
        start_line: The first line to return, counted from 1.
        max_lines: The most lines to return.
        start_column: Where to start in the first line, to go on with a very long one.
    """
    with disk.explained("read", path), disk.open_regular(disk.find(path).path) as raw:
        file = io.TextIOWrapper(raw, "utf-8-sig")
        _skip_to(file, start_line, start_column)
        text = file.read(MAX_OUTPUT + 1)
        file.detach()
    if "\0" in text:
        raise ToolError("The file is not UTF-8 text: it holds NUL bytes.")
    if not text:
        if (start_line, start_column) != (1, 1):
            raise ToolError(f"The file ends before line {start_line}, column {start_column}.")
        return "[The file is empty.]"
    lines = io.StringIO(text[:MAX_OUTPUT]).readlines()[:max_lines]
    if sum(map(len, lines)) == len(text):
        return text
    if not lines[0].endswith("\n"):
        rest = f"start_line={start_line}, start_column={start_column + MAX_OUTPUT}"
        return f"{lines[0]}\n[Cut in a long line. Go on with {rest}.]"
    if not lines[-1].endswith("\n"):
        lines.pop()
    return f"{''.join(lines)}[Cut. Go on with start_line={start_line + len(lines)}.]"


def _skip_to(file: TextIO, line: int, column: int) -> None:
    at = 1
    while at < line and (piece := file.readline(MAX_OUTPUT)):
        at += piece.endswith("\n")
    while column > 1 and (piece := file.readline(min(column - 1, MAX_OUTPUT))):
        if piece.endswith("\n"):
            raise ToolError(f"Line {line} ends before that column.")
        column -= len(piece)


def write_file(path: FilePath, content: str) -> str:
    """Create a text file, with any missing folders, or replace all of one.

    An existing file keeps its permissions and its style of line ends.

    Args:
        path: The file, absolute or relative to the working folder.
        content: All of its new text.
    """
    resolved = disk.find(path).path
    with disk.explained("write", path):
        if path.endswith("/"):
            raise OSError("it names a folder")
        try:
            with disk.open_regular(resolved) as file:
                old = file.read(MAX_OUTPUT)
        except FileNotFoundError:
            old = None
        data = rewritten(old or b"", content).encode()
        disk.replace(resolved, data)
    return f"{'Created' if old is None else 'Replaced'} {resolved} ({len(data):,} bytes)."


def edit_file(
    path: FilePath,
    old_text: Annotated[str, Field(min_length=1)],
    new_text: str,
    replace_all: bool = False,
) -> str:
    """Replace a piece of a text file, and leave the rest as it is.

    Args:
        path: The file, absolute or relative to the working folder.
        old_text: The exact text to replace, with enough around it to occur only once.
        new_text: What to put in its place.
        replace_all: Replace every occurrence.
    """
    resolved = disk.find(path).path
    with disk.explained("edit", path):
        text, count = edited(disk.read_whole(resolved).decode(), old_text, new_text, replace_all)
        disk.replace(resolved, text.encode())
    return f"Replaced {counted(count, 'occurrence')} in {resolved}."


def rewritten(old: bytes, content: str) -> str:
    """Return `content` with the byte order mark and line ends of the file that it replaces."""
    start = old[:MAX_OUTPUT].decode(errors="replace")
    if start.startswith(BOM) and not content.startswith(BOM):
        content = BOM + content
    return content if "\r" in content else content.replace("\n", _usual_line_end(start))


def edited(text: str, old_text: str, new_text: str, replace_all: bool) -> tuple[str, int]:
    """Return the edited text and the number of replacements. All kinds of line end match."""
    plain, wanted = _with_newlines(text), _with_newlines(old_text)
    if old_text == new_text:
        raise ToolError("old_text and new_text are the same.")
    count = plain.count(wanted)
    if not count:
        raise ToolError("old_text is not in the file. Read it again, and copy the text exactly.")
    if not replace_all and plain.find(wanted, plain.find(wanted) + 1) >= 0:
        raise ToolError(
            "old_text occurs more than once. Add some of the text around it, or set replace_all."
        )
    if "\r" not in new_text:
        new_text = new_text.replace("\n", _usual_line_end(text))
    if len(text) + count * (len(new_text) - len(wanted)) > disk.MAX_FILE_BYTES:
        raise ToolError(f"The file would outgrow the limit of {disk.MAX_FILE_BYTES:,} bytes.")
    if "\r" not in text:
        return text.replace(wanted, new_text), count
    pieces, at = [], 0
    for kept in plain.split(wanted):
        end = _advance(text, at, kept)
        pieces.append(text[at:end])
        at = _advance(text, end, wanted)
    return new_text.join(pieces), count


def _advance(text: str, at: int, plain: str) -> int:
    """Return where `plain` ends in `text`. A line end may take two characters in `text`."""
    *lines, last = plain.split("\n")
    for line in lines:
        at += len(line)
        at += 2 if text.startswith("\r\n", at) else 1
    return at + len(last)


def _with_newlines(text: str) -> str:
    return re.sub("\r\n?", "\n", text)


def _usual_line_end(text: str) -> str:
    both = text.count("\r\n")
    counts = {"\n": text.count("\n") - both, "\r\n": both, "\r": text.count("\r") - both}
    return max(counts, key=counts.__getitem__)
