"""Text that is safe to show, and hints for near misses."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

# Letters and marks that draw nothing, though Python counts them as printable.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def visible(text: str, *, keep: str = "") -> str:
    """Escape control, direction and invisible characters, except the characters in `keep`."""
    if text.isprintable() and not _BLANK.search(text):
        return text
    return "".join(
        char
        if char in keep or (char.isprintable() and not _BLANK.match(char))
        else char.encode("unicode_escape").decode()
        for char in text
    )


def json_text(value: Any, indent: int | None = None) -> str:
    """Return JSON that is safe to show. Letters of every script stay readable."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    hidden = (char for char in set(text) if visible(char, keep="\n") != char)
    return text.translate({ord(char): json.dumps(char)[1:-1] for char in hidden})


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:200].lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the likely choice, or else lists the choices."""
    names = sorted(choices)
    if near := nearest(word, names):
        return f"Did you mean `{near}`?"
    if not names:
        return "There are none."
    return f"Choose from: {shorten(', '.join(names), 400)}."
