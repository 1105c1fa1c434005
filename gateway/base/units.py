"""Durations, sizes and amounts, as people write them."""

from __future__ import annotations

import decimal
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

# Wide enough that adding any two floats' decimal forms is exact, whatever the host's own context.
EXACT = decimal.Context(prec=2000)

_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in {
        "ms msec millisecond milliseconds": "0.001",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
        "w week weeks": "604800",
    }.items()
    for name in names.split()
}
_BYTES = {"b": Decimal(1), "bytes": Decimal(1)} | {
    prefix + suffix: Decimal(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"b": 1000, "ib": 1024, "i": 1024, "": 1024}.items()
}
_TERM = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")
_MAX_SECONDS = 366 * 86400
_MAX_TEXT_LENGTH = 100


def parse_duration(value: object) -> float:
    """Return seconds, from a number of seconds or text such as `30s`, `1.5 hours` or `1h30m`."""
    text = _plain(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds: float | None = value
    elif re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
    else:
        total = _sum_of_terms(text.removeprefix("pt"), _SECONDS)
        seconds = None if total is None else float(total)
    if seconds is None:
        raise ValueError(f"{value!r} is not a duration. {_comma_hint(text)}Write 30s, 5m or 1.5h.")
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{value!r} is out of range. Use more than zero and at most 366 days.")
    return float(seconds)


def parse_age(value: object) -> float:
    """Like `parse_duration`, but whole days or years may exceed a year, as in `7y`."""
    if many := re.fullmatch(r"([1-9]\d{0,5}) *(d|days?|y|years?)", _plain(value)):
        return int(many[1]) * 86400 * (365.25 if many[2][0] == "y" else 1)
    return parse_duration(value)


def parse_size(value: object) -> int:
    """Return bytes, from text such as `512MiB` or `2 GB`. A number without a unit is refused."""
    text = _plain(value)
    size = _sum_of_terms(text, _BYTES)
    if size is None or not 1 <= size < 2**62:
        raise ValueError(f"{value!r} is not a size. {_comma_hint(text)}Write 512MiB or 2GB.")
    return int(size)


def amount_text(amount: Decimal) -> str:
    """Return plain digits, with no exponent and no trailing zeros."""
    return f"{amount.normalize(EXACT):f}"


def _plain(value: object) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def _sum_of_terms(text: str, units: Mapping[str, Decimal]) -> Decimal | None:
    if len(text) > _MAX_TEXT_LENGTH:
        return None
    total, position = Decimal(0), 0
    while term := _TERM.match(text, position):
        if term[2] not in units:
            return None
        total += Decimal(term[1].replace("_", "")) * units[term[2]]
        position = term.end()
    return total if text and position == len(text) else None


def _comma_hint(text: str) -> str:
    return "A comma could mark decimals or thousands. " if re.search(r"\d,\d", text) else ""
