"""JSON values: reading untrusted ones within limits, and writing them."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic_core import from_json, to_json

from gateway.base.text import shorten

if TYPE_CHECKING:
    from pathlib import Path

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 64
_MAX_INTEGER_BITS = 4096
_VARYING = frozenset({dict, list, float})  # equal values of these types may be written differently

dump = to_json
load = from_json


class BadJson(ValueError):
    """The gateway does not accept this value. The message says why."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.path: list[str | int] = []

    def __str__(self) -> str:
        return f"`{dotted(self.path)}` {self.args[0]}" if self.path else f"the value {self.args[0]}"


def dump_text(value: Any, indent: int | None = None) -> str:
    return to_json(value, indent=indent).decode()


def dotted(path: list[str | int] | tuple[str | int, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{shorten(step, 80)}" for step in path)
    return "".join(steps).removeprefix(".")


def parse(text: str | bytes, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH) -> Any:
    """Read untrusted JSON text."""
    if len(text) > max_bytes:
        raise _too_large(max_bytes)
    return checked_copy(decode(text, max_depth), max_bytes, max_depth)


def parse_file(path: Path) -> Any:
    """Read a JSON file that someone saved, in any of JSON's encodings. Raises ValueError."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes. Split it.")
    try:
        return parse(data.decode(json.detect_encoding(data)))
    except UnicodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error}). Save it as UTF-8.") from None


def decode(text: str | bytes, max_depth: int = MAX_DEPTH) -> Any:
    """Decode JSON text without checking it. Pass the value to `checked_copy` before any use."""
    try:
        return _decoder.decode(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise _too_deep(max_depth) from None
    except BadJson:
        raise
    except json.JSONDecodeError as error:
        raise BadJson(f"is not valid JSON ({error}{_syntax_hint(error)})") from None
    except UnicodeError as error:
        raise BadJson(f"is not valid JSON ({error})") from None
    except ValueError:  # Python's own limit on integers
        raise _too_many_digits() from None


def _syntax_hint(error: json.JSONDecodeError) -> str:
    before, here = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 2]
    if here in ("//", "/*") or here.startswith("#"):
        return "; it can't have comments"
    if here == "``":
        return "; remove the lines of backticks"
    if before == "," and here.startswith(("]", "}")):
        return "; remove the comma before the closing bracket"
    return "" if before or here else "; it is empty"


def checked_copy(value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH) -> Any:
    """Return a private copy made of plain JSON types, within the limits, or raise BadJson."""
    if type(value) is dict:
        return _copy(value, max_bytes, max_depth, (max_bytes, max_depth))[0]
    try:
        return _copy([value], max_bytes + 4, max_depth + 1, (max_bytes, max_depth))[0][0]
    except BadJson as error:
        del error.path[:1]
        raise


def _copy(container: Any, room: int, levels: int, limits: tuple[int, int]) -> tuple[Any, int]:
    """Return the copy and the bytes of room left. Scalars are checked inline, for speed."""
    if levels <= 0:
        raise _too_deep(limits[1])
    if isinstance(container, dict):
        copy: Any = dict(container)
        try:
            room -= _text_size("".join(copy)) + 3 * len(copy)
        except TypeError:
            raise BadJson("has a key that is not text") from None
        members = copy.items()
    elif isinstance(container, list | tuple):
        copy = list(container)
        members = enumerate(copy)
    else:
        raise BadJson(f"is a {type(container).__name__}, which is not a JSON value")
    room -= len(copy)
    for step, item in members:
        kind = type(item)
        try:
            if kind is str:
                room -= len(item) + 2 if item.isascii() and "\0" not in item else _text_size(item)
            elif kind is int:
                if (bits := item.bit_length()) > 64:
                    room -= bits * 3 // 10
                    if bits > _MAX_INTEGER_BITS:
                        raise _too_many_digits()
            elif kind is float:
                if not math.isfinite(item):
                    raise BadJson("must be a finite number")
            elif item is not None and kind is not bool:
                copy[step], room = _copy(item, room, levels - 1, limits)
        except BadJson as error:
            if not isinstance(error, OverLimit):
                error.path.insert(0, step)
            raise
        if room < 0:
            raise _too_large(limits[0])
    return copy, room


def canonical(value: Any) -> bytes:
    """Return the same bytes for equal values, whatever the order of keys, and for 150 and 150.0."""
    return to_json(ordered(value))


def ordered(value: Any) -> Any:
    """Return the value with its keys sorted and its whole floats as integers."""
    kind = type(value)
    if kind is dict:
        members = dict(sorted(value.items()))
        for key, member in members.items():
            if type(member) in _VARYING:
                members[key] = ordered(member)
        return members
    if kind is list:
        return [ordered(item) if type(item) in _VARYING else item for item in value]
    return int(value) if kind is float and value.is_integer() else value


def _text_size(text: str) -> int:
    # The rule engine and C libraries cut text at NUL, so they would check a different value.
    if "\0" in text:
        raise BadJson("must not contain a NUL character")
    if text.isascii():
        return len(text) + 2
    try:
        return len(text.encode()) + 2
    except UnicodeEncodeError:
        raise BadJson("must not contain a lone surrogate") from None


class OverLimit(BadJson):
    """The whole value is too large or too deep, so the error has no path."""

    def __init__(self, measure: str, why: str) -> None:
        super().__init__(why)
        self.measure = measure  # "size" or "depth"


def _too_large(max_bytes: int) -> BadJson:
    return OverLimit("size", f"is larger than the limit of {max_bytes:,} bytes")


def _too_deep(max_depth: int) -> BadJson:
    return OverLimit("depth", f"is nested deeper than the limit of {max_depth} levels")


def _too_many_digits() -> BadJson:
    return BadJson(f"has too many digits: over {_MAX_INTEGER_BITS:,} bits, write a number as text")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadJson(f"has the key {shorten(key, 80)!r} twice")
            seen.add(key)
    return members


def _refuse_constant(name: str) -> NoReturn:
    raise BadJson(f"holds {name}, but numbers must be finite")


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
