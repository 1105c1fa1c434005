"""Helpers for the arguments that rules pass to built-in functions, and the function `sum`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from gateway.base.text import shorten

# CEL gives a Python function only its arguments, so the current `Values` are in `.values`.
# `.failure` holds a function's first error. In CEL, `error || true` is true, but a function that
# failed must deny the call whatever surrounds the function.
evaluating = threading.local()

Texts = str | Sequence[str]


def texts(value: Texts) -> Sequence[str]:
    """Return one string, or a list of strings, as a sequence."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return value
    raise ValueError(f"Expected text or a list of texts, not {shorten(repr(value), 80)}.")


def quoted(text: str) -> str:
    """Shorten and quote untrusted text for an error message."""
    return repr(shorten(text, 200))


def total(numbers: Sequence[Any]) -> float:
    """Add numbers exactly in decimal, so that 0.1 and 0.2 make 0.3."""
    if any(type(number) not in (int, float) for number in numbers):
        raise ValueError("It takes a list of numbers.")
    exact = sum((Fraction(repr(number)) for number in numbers), Fraction(0))
    return int(exact) if exact.denominator == 1 else float(exact)
