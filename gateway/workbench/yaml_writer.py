"""Writes a policy as commented YAML. No name or description can break out of its quotes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gateway.base.text import shorten, visible

WIDTH = 100

_PLAIN = re.compile(r"(?:[A-Za-z_/]|\.\.?/)[A-Za-z0-9_./-]*")
# Outside brackets, most expressions need no quotes.
_PLAIN_LINE = re.compile(r"[A-Za-z_](?:[ -\"$-9;-~]*[!\"$-9;-~])?")
_NOT_TEXT = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}
_LONGEST_SIMPLE_KEY = 200


@dataclass(frozen=True)
class Commented:
    """A value with comments. A mapping or list that holds one has a line for each entry."""

    value: Any
    beside: str = ""
    above: tuple[str, ...] = ()  # a line each
    gap: bool = False  # a blank line goes first


def render(policy: Mapping[str, Any], heading: tuple[str, ...] = ()) -> str:
    """`policy` is plain data, in which any member may be `Commented`."""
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
