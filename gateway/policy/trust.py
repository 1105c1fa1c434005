"""Decides which values count as the user's own words, or as found by a trusted tool."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from gateway.base.jsonvalue import canonical
from gateway.tooling.shape import ANY, Shape

# These limit the work after one call. Values beyond a limit are not trusted, which is safe.
_MAX_GIVEN = 256
_MAX_FINDINGS = 10_000
_MIN_UNTRUSTED_LENGTH = 4
_NAME = re.compile(r"(?:[^\W\d_]|[ '’-]|\. )*+")

# Punctuation around a word. `/`, `-` and a leading `.` are not listed: they change a value.
_OPENERS = "\"'`*([{<“‘«¿¡$€£¥"
_CLOSERS = "\"'`*)]}>”’».,;:!?…"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts that put no spaces round a word
_BREAKS = re.compile(
    rf"[\u3000-\u3002\u3008-\u3011，：；！？（）]"
    rf"|(?<=[{_UNSPACED}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{_UNSPACED}])"
)


def spaced(text: str) -> str:
    """Add a space wherever Chinese, Japanese or Korean text has a break between words."""
    return text if text.isascii() else _BREAKS.sub(r" \g<0> ", text)


def words(text: str) -> set[str]:
    return {word.lstrip(_OPENERS).rstrip(_CLOSERS) for word in spaced(text).split()}


def has_run(text: str, value: str) -> bool:
    """Return whether the value occurs in the text as whole words, ignoring outer punctuation."""
    text, value = spaced(text), spaced(value)
    if value != value.strip() and not value.isascii():
        value = value.strip(" ")
    start = text.find(value)
    while start >= 0:
        before, after = start, start + len(value)
        while before and start - before < 8 and text[before - 1] in _OPENERS:
            before -= 1
        while after < len(text) and after - start - len(value) < 8 and text[after] in _CLOSERS:
            after += 1
        if not (text[before - 1 : before].strip() or text[after : after + 1].strip()):
            return True
        start = text.find(value, start + 1)
    return False


def scalars(value: Any) -> Iterator[str | float]:
    """Yield each non-empty string, number and boolean in the value."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from scalars(member)
    elif value is not None and value != "":
        yield value


def leaves(value: Any) -> Iterator[str]:
    """Yield each scalar in the value as text."""
    return (spellings(scalar)[0] for scalar in scalars(value))


def spellings(scalar: str | float) -> list[str]:
    """Return the value as text: its JSON form and, for a number, the forms used for money."""
    if isinstance(scalar, str):
        return [scalar]
    found = [canonical(scalar).decode()]
    if not isinstance(scalar, bool) and abs(scalar) < 1e12 and round(scalar, 2) == scalar:
        found += [f"{scalar:.2f}", f"{scalar:,.2f}"]
    return list(dict.fromkeys(found))


def keys(value: Any, declared: Shape = ANY) -> Iterator[str]:
    """Yield the keys that the schema does not declare. The model chose them, so they are data."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, declared.items)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key not in declared.fields:
                yield key
            yield from keys(member, declared.field(key))


def supplied(arguments: Any, declared: Shape = ANY) -> set[str]:
    """Return every value and undeclared key in the arguments, as text."""
    return {*leaves(arguments), *keys(arguments, declared)}


def own_findings(
    result: Any, given: Collection[str], is_trusted: Callable[[str], bool]
) -> set[str]:
    """Return the values in a result, except the values that only repeat the `given` arguments."""
    if len(given) > _MAX_GIVEN:
        return set()
    parts = sorted({*map(gist, given), *(gist(unquote(one)) for one in given)}, key=len)[::-1]
    whole = "\n".join(parts)
    # A result that contains an untrusted argument is not trusted. A person's name is the exception,
    # because looking up a name often gives an address that contains the name.
    untrusted = [gist(one) for one in given if not (_NAME.fullmatch(one) or is_trusted(one))]
    untrusted = [one for one in untrusted if len(one) >= _MIN_UNTRUSTED_LENGTH]
    found = set()
    for leaf in islice(dict.fromkeys(leaves(result)), _MAX_FINDINGS):
        rest = gist(leaf)
        if rest not in whole and not any(one in rest for one in untrusted):
            for part in parts:
                rest = rest.replace(part, "")
            if rest:
                found.add(leaf)
    return found


def gist(text: str) -> str:
    """Keep only letters and digits, in one case, so that a reformatted value still matches."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text)).casefold()
