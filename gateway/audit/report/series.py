"""Calls and spend over time, in as many steps as a chart has room for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

_MOST_STEPS = 72
# Factors by which the step grows. Each step is a multiple of the last, so counts can be merged.
_WIDENINGS = (5, 3, 4, 5, 3, 2, 2, 3, 2, 4, 7)


class Series:
    def __init__(self) -> None:
        self._step, self._widenings = 1, iter(_WIDENINGS)
        self._start = self._end = 0
        self._amounts: defaultdict[tuple[str, str, int], float] = defaultdict(float)

    def add(self, time: Any, group: str | None, spend: Mapping[str, Decimal]) -> None:
        """Count one event. `spend` is keyed by budget, and the model's cost has the empty key."""
        try:
            second = int(datetime.fromisoformat(time).timestamp())
        except (TypeError, ValueError, OverflowError):
            return
        if not self._amounts:
            self._start = self._end = second
        self._start, self._end = min(self._start, second), max(self._end, second)
        while self._end // self._step - self._start // self._step >= _MOST_STEPS:
            self._widen(next(self._widenings, 2))
        if group:
            self._amounts["calls", group, second // self._step] += 1
        for budget, spent in spend.items():
            self._amounts["spend", budget, second // self._step] += min(float(spent), 1e300)

    def _widen(self, factor: int) -> None:
        narrow, self._amounts = self._amounts, defaultdict(float)
        self._step *= factor
        for (chart, name, number), value in narrow.items():
            self._amounts[chart, name, number // factor] += value

    def as_json(self) -> dict[str, Any]:
        first = self._start // self._step
        length = self._end // self._step - first + 1
        charts: dict[str, dict[str, list[float]]] = {"calls": {}, "spend": {}}
        for (chart, name, number), value in sorted(self._amounts.items()):
            charts[chart].setdefault(name, [0] * length)[number - first] = value
        return {"start": first * self._step, "step": self._step, "length": length, **charts}
