"""Reads a policy's YAML into plain data, and keeps the line number of each value.

Scalars follow YAML 1.2, so `no` is a word and `1:30` is not 90.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gateway.base.errors import PolicyError, Problem
from gateway.base.jsonvalue import BadJson, OverLimit, checked_copy, dump_text
from gateway.base.text import visible
from gateway.tooling.jsonform import json_form

Place = tuple[str | int, ...]

MAX_BYTES = 4 * 1024 * 1024
MAX_VALUES = 500_000  # with aliases expanded
MAX_DEPTH = 48
MAX_PROBLEMS = 100  # each problem may cost a search for a similar name

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?[0-9]+(?:_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(?:[0-9]++(?:_[0-9]++)*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2}\.[0-9]00")
_QUOTE_IT = "Put the whole value in quotes."
_TOO_DEEP = f"Nesting is over the limit of {MAX_DEPTH} levels."
_SHRINK_IT = "Move long lists into a host function, or split the policy."


@dataclass(frozen=True)
class Document:
    data: Any
    text: str  # as JSON, so that how the file was saved does not change the policy's digest
    folder: Path  # what relative paths start from
    path: Path | None = None
    name: str | None = None  # the file, as the user wrote it
    lines: Mapping[Place, int] = field(default_factory=dict)

    def problem(self, place: Place, message: str, suggestion: str | None = None) -> Problem:
        known = (place[:length] for length in range(len(place), -1, -1))
        line = next((self.lines[above] for above in known if above in self.lines), None)
        return Problem(visible(message), self.name, line, suggestion and visible(suggestion), place)

    def error(self, problems: Iterable[Problem]) -> PolicyError:
        """Return an error with at most MAX_PROBLEMS of these problems."""
        first = list(itertools.islice(problems, MAX_PROBLEMS + 1))
        if len(first) > MAX_PROBLEMS:
            message = f"It has over {MAX_PROBLEMS} faults."
            first[-1] = Problem(message, self.name, None, "Fix these to see the rest.")
        return PolicyError(*first)


def from_mapping(policy: Mapping[str, Any]) -> Document:
    try:
        data = checked_copy(json_form(policy), MAX_BYTES, MAX_DEPTH)
    except (ValueError, RecursionError) as error:
        raise PolicyError(Problem(f"The policy must be plain data: {error}.")) from None
    return Document(data, dump_text(data), Path.cwd())


def from_file(path: Path, name: str) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"The policy can't be read: {error.strerror}."
        where = "Check the path."
        if isinstance(error, FileNotFoundError) and not Path(name).is_absolute():
            where = (
                f"It was looked for from the working folder, at {path.absolute()}. "
                "Give its full path, or draft one with `gateway init tools.py`."
            )
        raise PolicyError(Problem(message, name, None, where)) from None
    if len(content) > MAX_BYTES:
        message = f"The policy is over the limit of {MAX_BYTES:,} bytes."
        raise PolicyError(Problem(message, name, None, _SHRINK_IT))
    reader = _Reader(name, content)
    try:
        data = checked_copy(reader.read(), 4 * MAX_BYTES, MAX_DEPTH + 1)
    except BadJson as error:
        line = reader.lines.get(tuple(error.path))
        fix = _SHRINK_IT if isinstance(error, OverLimit) else None
        raise PolicyError(Problem(visible(f"In the policy, {error}."), name, line, fix)) from None
    return Document(data, dump_text(data), path.parent, path, name, reader.lines)


class _Reader:
    """Builds values from the parser's events, which still show every tag and repeated key."""

    def __init__(self, name: str, content: bytes) -> None:
        self.lines: dict[Place, int] = {}
        self._name = name
        self._content = content
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        self._events: Iterator[Any] = yaml.parse(content, Loader=loader)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._anchor_lines: dict[str, int] = {}
        self._count = 0

    def read(self) -> Any:
        data = None
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    value = self._value(event, ())
                    if value is not None and data is not None:
                        raise self._error(event, "A second document starts here.", "Remove `---`.")
                    data = data if value is None else value
        except yaml.reader.ReaderError as error:
            line = self._content.count(b"\n", 0, error.position) + 1
            message = f"This is not UTF-8 text ({error.reason})."
            raise PolicyError(Problem(message, self._name, line, "Save it as UTF-8.")) from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        return data

    def _value(self, event: Any, place: Place) -> Any:
        self.lines.setdefault(place, _line(event))
        self._note_anchor(event)
        before = self._count
        self._count += 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"YAML reads `*{event.anchor}` as an alias.", _QUOTE_IT)
            value, size = self._anchors[event.anchor]
            self._count += size
        elif event.tag is not None:
            raise self._error(event, "YAML reads a leading `!` as a tag.", _QUOTE_IT)
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else self._plain(event, place)
        elif len(place) >= MAX_DEPTH:
            raise self._error(event, _TOO_DEEP, "Flatten it.")
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*place, i)) for i, item in enumerate(self._members())]
        else:
            value = self._mapping(place)
        if self._count > MAX_VALUES:
            message = f"With aliases expanded, it has over {MAX_VALUES:,} values."
            raise self._error(event, message, _SHRINK_IT)
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = (value, self._count - before)
        return value

    def _note_anchor(self, event: Any) -> None:
        """Refuse a repeated anchor, because YAML parsers disagree about which anchor is meant."""
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            if first := self._anchor_lines.get(event.anchor):
                message = f"`&{event.anchor}` is here and on line {first}."
                raise self._error(event, message, "Rename one.")
            self._anchor_lines[event.anchor] = _line(event)

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._members():
            if not isinstance(event, yaml.ScalarEvent) or event.tag is not None:
                raise self._error(event, "A key must be plain text.", _QUOTE_IT)
            self._note_anchor(event)
            key = event.value
            if key in own:
                first = self.lines[(*place, key)]
                raise self._error(event, f"`{key}` is here and on line {first}.", "Keep one.")
            self.lines[(*place, key)] = _line(event)
            own[key] = self._value(next(self._events), (*place, key))
            if own[key] is None and re.fullmatch(r"[0-9.]+", key):
                message = f"The comma before `{key}` ends the number."
                raise self._error(event, message, "Write numbers like 1000 or 1.50.")
        merged = own.pop("<<", [])
        inherited: dict[str, Any] = {}
        for base in reversed(merged) if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self._error(event, "`<<` takes a mapping.", "Point it at an anchored one.")
            inherited |= base
        return inherited | own

    def _plain(self, event: Any, place: Place) -> Any:
        text: str = event.value
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text) and len(text) < 1000:
            if re.match(r"[-+]?0[0-9_]", text):
                message = f"`{text}` has a leading zero, so it could be octal, decimal or text."
                raise self._error(event, message, "Drop the zero, or put it in quotes.")
            return int(text)
        if AMBIGUOUS_NUMBER.fullmatch(text):
            message = f"In `{text}`, the point could mark decimals or thousands."
            raise self._error(event, message, f"Write {float(text):g} or {text.replace('.', '')}.")
        return float(text) if _FLOAT.fullmatch(text) else text

    def _error(self, event: Any, message: str, suggestion: str | None = None) -> PolicyError:
        line = _line(event)
        return PolicyError(Problem(visible(message), self._name, line, suggestion))

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> PolicyError:
        context = error.context or ""
        # An unclosed quote or bracket is noticed far from where it opened.
        opened = any(word in context for word in ("flow", "quoted", "simple key"))
        mark = (error.context_mark if opened else None) or error.problem_mark
        number = mark.line + 1 if mark else 1
        if "nesting depth" in str(error.problem):  # the parser's own limit can be hit first
            return PolicyError(Problem(_TOO_DEEP, self._name, number, "Flatten it."))
        lines = self._content.splitlines()
        line = b"".join(lines[number - 1 : number])
        # A key with the wrong space after it is noticed on the next line.
        nearby = b"".join(lines[max(number - 2, 0) : number])
        if re.match(rb"[ -]*\t", line):
            fix = "Indent with spaces, not tabs."
        elif "\u00a0".encode() in nearby or "\u3000".encode() in nearby:
            fix = "This line or the one above holds a no-break or wide space: use plain spaces."
        elif line.lstrip().startswith(b"```"):
            fix = "Remove the lines of backticks that came with the copied text."
        elif "：".encode() in line:
            fix = "The line holds a wide colon: write `: ` after a key."
        elif re.search(rb":\s+!", line):
            fix = f"YAML reads a leading `!` as a tag. {_QUOTE_IT}"
        elif "flow" in context or "quoted" in context:
            fix = "Close the bracket or quote, and quote any value that holds `,`, `[` or `{`."
        else:
            fix = (
                "Check the indentation, and quote any value that holds `: ` or starts with a quote."
            )
        return PolicyError(Problem(f"Not valid YAML: {error.problem}.", self._name, number, fix))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
