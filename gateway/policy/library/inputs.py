"""The values that rules hand to the library."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from gateway.base.text import shorten

Texts = str | Sequence[str]


def texts(value: Texts) -> Sequence[str]:
    """One string, or a list of them, as a list."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return value
    raise ValueError(f"Expected text or a list of texts, not {shorten(repr(value), 80)}.")


def quoted(text: str) -> str:
    """Untrusted text, fit for an error message."""
    return repr(shorten(text, 200))


def total(numbers: Sequence[Any]) -> float:
    """Exact in decimal, so that 0.1 and 0.2 come to 0.3."""
    if any(type(number) not in (int, float) for number in numbers):
        raise ValueError("It takes a list of numbers.")
    exact = sum((Fraction(repr(number)) for number in numbers), Fraction(0))
    return int(exact) if exact.denominator == 1 else float(exact)
