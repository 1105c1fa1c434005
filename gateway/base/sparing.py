"""Narrowing masks in a model's arguments, so that a command or a host can't hide under one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

Span = tuple[int, int]

_BLANK = re.compile(r"\s|\$\{?IFS")
# Where a shell would leave a value: an operator, a line's end, or a quote that is no apostrophe.
_LEAVES = re.compile(r"""[\n\r;&|<>`]|\$\(|(?<![\w\\])['"]|(?<!\\)['"](?!\w)""")
_COOKIES = re.compile(r"(?:[\w.-]++=[\w.%+/=:-]*+(?:; |\Z))++")
_LITERAL = re.compile(
    r"""[\s,:{}\[\]]*+(?:true|false|null|True|False|None|(-?\d[\d.]*+)"""
    r"""|b?"((?:[^"\\]|\\.)*+)"?|b?'((?:[^'\\]|\\.)*+)'?)"""
)
# What comes before these is the host, whatever follows.
_HOST = re.compile(r"[^:?#\\]*+(?::\d*+)?[?#\\]")


def in_values(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """The parts of these values, each of which follows a secret's name, that may be masked."""
    for start, end in spans:
        if text[start] not in "{[" or text[start - 1] in "'\"":
            yield from _before_command(text, start, end)
            continue
        while found := _LITERAL.match(text, start, end):
            if found.lastindex:
                yield from _before_command(text, *found.span(found.lastindex))
            start = found.end()


def in_url(text: str, start: int, end: int) -> Iterator[Span]:
    """Likewise for what seems to be a URL's user and password."""
    host = _HOST.match(text, start, end)
    return _before_command(text, host.end() if host else start, end)


def _before_command(text: str, start: int, end: int) -> Iterator[Span]:
    # One word is masked whole, since a random password may have any sign in it.
    if _BLANK.search(text, start, end) and not _COOKIES.fullmatch(text, start, end):
        leaves = _LEAVES.search(text, start, end)
        end = leaves.start() if leaves else end
    if end > start:
        yield start, end
