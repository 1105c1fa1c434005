"""Which values count as the user's own words, or as a trusted tool's own finding."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gateway.base.jsonvalue import canonical

# Not `/`, `-` or a leading `.`: without those, a path or a number is another value.
_OPENERS = "\"'`*([{<“‘«¿¡$€£¥"
_CLOSERS = "\"'`*)]}>”’».,;:!?…"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts that put no spaces round a word
_BREAKS = re.compile(
    rf"[\u3000-\u3002\u3008-\u3011，：；！？（）]"
    rf"|(?<=[{_UNSPACED}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{_UNSPACED}])"
)


def spaced(text: str) -> str:
    """With a space wherever Chinese, Japanese or Korean text has a break between words."""
    return text if text.isascii() else _BREAKS.sub(r" \g<0> ", text)


def words(text: str) -> set[str]:
    return {word.lstrip(_OPENERS).rstrip(_CLOSERS) for word in spaced(text).split()}


def has_run(text: str, value: str) -> bool:
    """Whether the value is a run of whole words in the text, surrounding punctuation aside."""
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


def leaves(value: Any) -> Iterator[str]:
    """Each text, number and truth value in it, as text."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    elif value is not None and value != "":
        yield value if isinstance(value, str) else canonical(value).decode()


def own_findings(result: Any, arguments: Any) -> set[str]:
    """A result's leaves, but for those that are part of an argument or are made of arguments."""
    given = sorted({_letters(leaf) for leaf in leaves(arguments)}, key=len, reverse=True)
    whole = "\n".join(given)
    found = set()
    for leaf in set(leaves(result)):
        rest = _letters(leaf)
        if rest not in whole:
            for argument in given[:64]:
                rest = rest.replace(argument, "")
            if rest:
                found.add(leaf)
    return found


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()
