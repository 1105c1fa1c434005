"""Writes a policy as commented YAML: whole, or as a diff that keeps a file's own layout."""

from __future__ import annotations

import contextlib
import difflib
import io
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from gateway.base.errors import PolicyError
from gateway.base.text import shorten, visible
from gateway.policy import document

WIDTH = 100

_PLAIN = re.compile(r"(?:[A-Za-z_/]|\.\.?/)[A-Za-z0-9_./-]*")
# Outside brackets, most expressions need no quotes.
_PLAIN_LINE = re.compile(r"[A-Za-z_](?:[ -\"$-9;-~]*[!\"$-9;-~])?")
_NOT_TEXT = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}
_LONGEST_SIMPLE_KEY = 200
Edit = tuple[int, int, list[str]]  # the lines from and to, and what takes their place


@dataclass(frozen=True)
class Commented:
    """A value with comments. A mapping or list that holds one has a line for each entry."""

    value: Any
    beside: str = ""
    above: tuple[str, ...] = ()  # a line each
    gap: bool = False  # a blank line goes first


def render(policy: Mapping[str, Any], heading: tuple[str, ...] = ()) -> str:
    """Write plain data, in which any member may be `Commented`. All text is safely quoted."""
    return "".join(f"{line}\n" for line in (*map(_comment, heading), *_block(policy, 0)))


def _block(collection: Any, indent: int) -> Iterator[str]:
    margin = " " * indent
    keyed = isinstance(collection, Mapping)
    for key, member in collection.items() if keyed else enumerate(collection):
        noted = member if isinstance(member, Commented) else Commented(member)
        if noted.gap:
            yield ""
        yield from (margin + _comment(line) for line in noted.above)
        start = f"{margin}{_text(str(key))}:" if keyed else f"{margin}-"
        if len(start) > _LONGEST_SIMPLE_KEY:
            yield f"{margin}? {_text(str(key))}"
            start = f"{margin}:"
        beside = f"  {_comment(noted.beside)}" if noted.beside else ""
        if (line := _one_line(noted.value, WIDTH - len(start) - 1)) is not None:
            yield f"{start} {line}{beside}"
            continue
        first, *rest = _block(noted.value, indent + 2)
        if keyed or beside or first.lstrip()[:1] in ("", "#"):
            yield from (start + beside, first, *rest)
        else:
            yield from (f"{start} {first.lstrip()}", *rest)


def _one_line(value: Any, room: int) -> str | None:
    if isinstance(value, str) and _PLAIN_LINE.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    if not isinstance(value, Mapping | list | tuple) or not value:
        return _flow(value)
    return None if _has_notes(value) or len(line := _flow(value)) > room else line


def _has_notes(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_notes, value.values()))
    return (
        any(map(_has_notes, value)) if isinstance(value, list | tuple) else type(value) is Commented
    )


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_text(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    return _text(value) if isinstance(value, str) else json.dumps(value, allow_nan=False)


def _text(text: str) -> str:
    if _PLAIN.fullmatch(text) and text.lower() not in _NOT_TEXT:
        return text
    if '"' in text and "'" not in text and visible(text) == text:
        return f"'{text}'"
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _comment(text: str) -> str:
    return f"# {shorten(visible(text), 2 * WIDTH)}".rstrip()


def plain(value: Any) -> Any:
    """Return the value without its comments."""
    if isinstance(value, Commented):
        return plain(value.value)
    if isinstance(value, Mapping):
        return {key: plain(member) for key, member in value.items()}
    return [plain(member) for member in value] if isinstance(value, list) else value


def diff(path: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    if plain(new) == old:
        return ""
    content = path.read_bytes()
    before = content.decode(yaml.reader.Reader(content).encoding or "utf-8")
    sides = (list(io.StringIO(text, newline="\n")) for text in (before, _edited(before, old, new)))
    lines = difflib.unified_diff(next(sides), next(sides), str(path), str(path))
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


def _edited(text: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    # An edit to something with an anchor reaches its aliases too, so each try is read back.
    for expand in (False, True):
        with contextlib.suppress(yaml.YAMLError, PolicyError):
            edited = _Editor(text, expand).applied(old, new)
            with tempfile.NamedTemporaryFile() as file:
                file.write(edited.encode())
                file.flush()
                if document.from_file(Path(file.name), "").data == plain(new):
                    return edited
    return render(new)


class _Editor:
    def __init__(self, text: str, expand: bool) -> None:
        """With `expand`, each alias is written out."""
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._text = text if text.endswith("\n") else text + self._newline
        self._lines, self._expand = self._text.splitlines(keepends=True), expand

    def applied(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
        lines, root = list(self._lines), yaml.compose(self._text, yaml.SafeLoader)
        for start, stop, others in reversed(list(self._edits(root, old, new, len(lines)))):
            lines[start:stop] = others
        return "".join(lines)

    def _edits(self, node: Any, old: Any, new: Any, end: int) -> Iterator[Edit]:
        """Yield the edits in the order of the file."""
        starts = [key.start_mark.line for key, _ in node.value]
        indent, stop = node.value[0][0].start_mark.column, end
        for (key, value), start, stop in zip(node.value, starts, [*starts[1:], end], strict=True):
            while stop > start + 1 and self._lines[stop - 1].strip()[:1] in ("", "#"):
                stop -= 1
            name, at = key.value, key.start_mark.index
            if name == "<<":
                continue
            if name not in new:
                yield self._removal(start, stop, first=start == starts[0])
                continue
            wanted = new[name].value if isinstance(new[name], Commented) else new[name]
            aliased = self._expand and _has_alias(value, at)
            if plain(wanted) == old[name] and not aliased:
                continue
            is_block = value.start_mark.index > at and not getattr(value, "flow_style", True)
            merges = (
                isinstance(wanted, dict)
                and is_block
                and any(k.value == "<<" for k, _ in value.value)
            )
            if is_block and isinstance(wanted, dict) and wanted and not (merges and aliased):
                yield from self._edits(value, old[name], wanted, stop)
            elif is_block and not aliased and _extends(wanted, old[name]):
                dash = self._lines[value.value[0].start_mark.line]
                margin = len(dash) - len(dash.lstrip())
                added = [
                    Commented(one) if not isinstance(one, Commented) else one
                    for one in wanted[len(old[name]) :]
                ]
                yield stop, stop, [line[2:] for line in self._rendered("list", added, margin)[1:]]
            else:
                yield start, stop, self._rendered(name, new[name], indent)
        own = {key.value for key, _ in node.value}
        for name in new:
            if name not in own and (name not in old or plain(new[name]) != old[name]):
                yield stop, stop, self._rendered(name, new[name], indent)

    def _removal(self, start: int, stop: int, *, first: bool) -> Edit:
        """Remove an entry with the comments above it, unless they may be about all the entries."""
        while not first and self._lines[start - 1].lstrip().startswith("#"):
            start -= 1
        following = self._lines[stop : stop + 1]
        if following and following[0].isspace() and (first or self._lines[start - 1].isspace()):
            stop += 1
        return start, stop, []

    def _rendered(self, name: str, value: Any, indent: int) -> list[str]:
        lines = render({name: value}).splitlines()
        return [" " * indent + line + self._newline for line in lines]


def _extends(new: Any, old: Any) -> bool:
    return isinstance(new, list) and isinstance(old, list) and plain(new[: len(old)]) == old


def _has_alias(node: Any, after: int) -> bool:
    """A composed alias is the anchored node itself, which lies earlier in the text."""
    if node.start_mark.index < after:
        return True
    if isinstance(node, yaml.MappingNode):
        return any(_has_alias(value, key.start_mark.index) for key, value in node.value)
    return isinstance(node, yaml.SequenceNode) and any(_has_alias(one, after) for one in node.value)
