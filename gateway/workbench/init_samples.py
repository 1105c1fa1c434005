"""Arguments that are likely to fit a schema, for a new policy's first tests."""

from __future__ import annotations

import math
from typing import Any

from gateway.tooling.shape import Shape

_FORMATS = {
    "date": "2027-01-04",
    "date-time": "2027-01-04T09:30:00Z",
    "time": "09:30:00",
    "duration": "PT1H",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_DEEPEST, _MOST = 4, 10


def sample(shape: Shape, depth: int = 0) -> Any:
    """Guess a value that has only the required fields. The caller checks whether it fits."""
    if depth > _DEEPEST:
        return None
    if shape.choices:
        return next((choice for choice in shape.choices if choice is not None), None)
    types = shape.types or {"object" if depth == 0 else "string"}
    if "object" in types:
        wanted = [name for name in shape.fields if name in shape.required]
        return {name: sample(shape.fields[name], depth + 1) for name in wanted}
    if "string" in types:
        known = (_FORMATS[name] for name in shape.keyword("format") if name in _FORMATS)
        shortest, longest = _bound(shape, "minLength", 0), _bound(shape, "maxLength", 100)
        return next(known, "example".ljust(min(int(shortest), 100), "x")[: int(longest)])
    if "array" in types:
        count = min(int(_bound(shape, "minItems", 1)), _MOST)
        return [sample(shape.items, depth + 1)] * count
    if "boolean" in types or types == {"null"}:
        return False if "boolean" in types else None
    low = max(_bound(shape, "minimum", -math.inf), _bound(shape, "exclusiveMinimum", -math.inf) + 1)
    high = min(_bound(shape, "maximum", math.inf), _bound(shape, "exclusiveMaximum", math.inf) - 1)
    if low > high:
        return (low + high) / 2
    number = min(max(1, low), high)
    return int(number) if number == int(number) else number


def _bound(shape: Shape, keyword: str, otherwise: float) -> float:
    stated = (value for value in shape.keyword(keyword) if type(value) in (int, float))
    return float(next(stated, otherwise))
