"""Totals over calls and model turns, for `stats` and for the report."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from gateway.audit.calls import Call
from gateway.audit.search import Record
from gateway.base.units import EXACT, amount_text

REFUSED = ("denied", "invalid", "rejected", "expired", "over_budget")
# The lists among the totals: each one's title, and how many of its last columns are numbers.
TABLES = {
    "refusals": ("Refusals by rule", 1),
    "prompts": ("Rules that ask most", 1),
    "approvals": ("Answers by person", 3),
    "spend": ("Spend by budget", 1),
    "models": ("Model cost", 3),
    "slowest": ("Slowest tools", 3),
}


@dataclass
class _Timing:
    calls: int = 0
    total: float = 0.0
    longest: float = 0.0


class Tally:
    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self._refusals: Counter[tuple[str, str, str]] = Counter()
        self._prompts: Counter[tuple[str, str]] = Counter()
        self._answers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spend: defaultdict[tuple[str, str], Decimal] = defaultdict(Decimal)
        self._replies: Counter[str] = Counter()
        self._unpriced: Counter[str] = Counter()
        self._costs: defaultdict[str, Decimal] = defaultdict(Decimal)
        self._timings: defaultdict[str, _Timing] = defaultdict(_Timing)
        self._sessions: set[int] = set()
        self._blocked = 0
        self._first = self._last = ""

    def add(self, call: Call | None, records: list[Record]) -> None:
        if call is not None:
            self._add_call(call, records)
        elif records[0].get("kind") == "model":
            model, cost = str(records[0].get("model")), records[0].get("cost")
            self._replies[model] += 1
            self._unpriced[model] += cost is None
            self._costs[model] = EXACT.add(self._costs[model], amount(cost))
        else:
            return
        time = str(records[0].get("time"))
        self._first, self._last = min(self._first or time, time), max(self._last, time)
        self._sessions.add(hash(str(records[0].get("session"))))

    def _add_call(self, call: Call, records: list[Record]) -> None:
        tool, status = str(call["tool"]), str(call["status"])
        self._statuses[status] += 1
        self._blocked += "blocked" in call
        if status in REFUSED:
            self._refusals[str(call["rule"] or ""), tool, status] += 1
        for budget, spent in spend_of(call).items():
            key = (str(call.get("policy")), budget)
            self._spend[key] = EXACT.add(self._spend[key], spent)
        if isinstance(duration := call.get("duration_ms"), int | float):
            timing = self._timings[tool]
            timing.calls += 1
            timing.total += duration
            timing.longest = max(timing.longest, float(duration))
        for record in records:
            if record.get("verdict") == "ask":
                self._prompts[str(record.get("rule")), tool] += 1
            elif record.get("kind") == "answer" and not record.get("approver_failed"):
                answers = self._answers[_who_answered(record)]
                answers["approved" if record.get("approved") else "rejected"] += 1
                answers["edited"] += bool(record.get("edited"))

    def totals(self) -> dict[str, Any]:
        """Return the totals as plain JSON. Each list has its most important row first."""
        people = sorted(self._answers.items(), key=lambda item: (-item[1].total(), item[0]))
        tools = sorted(self._timings.items(), key=lambda item: -item[1].total / item[1].calls)
        return {
            "first": self._first or None,
            "last": self._last or None,
            "calls": self._statuses.total(),
            "sessions": len(self._sessions),
            "blocked": self._blocked,
            "statuses": dict(self._statuses.most_common()),
            "refusals": [
                {"rule": rule, "tool": tool, "status": status, "calls": count}
                for (rule, tool, status), count in self._refusals.most_common()
            ],
            "prompts": [
                {"rule": rule, "tool": tool, "asked": count}
                for (rule, tool), count in self._prompts.most_common()
            ],
            "approvals": [
                {"person": by} | {how: answers[how] for how in ("approved", "edited", "rejected")}
                for by, answers in people
            ],
            "spend": [
                {"budget": budget, "policy": policy, "spent": amount_text(spent)}
                for (policy, budget), spent in sorted(self._spend.items())
            ],
            "models": [
                {"model": model, "replies": count, "unpriced": self._unpriced[model]}
                | {"usd": amount_text(self._costs[model])}
                for model, count in self._replies.most_common()
            ],
            "slowest": [
                {"tool": tool, "calls": timing.calls}
                | {"mean_ms": round(timing.total / timing.calls, 3), "longest_ms": timing.longest}
                for tool, timing in tools
            ],
        }


def _who_answered(record: Record) -> str:
    """Name an end user with the tenant, since two tenants can have users with the same name."""
    by, tenant = record.get("by"), record.get("tenant")
    return f"{by} at {tenant}" if tenant and by == record.get("user") else str(by)


def spend_of(call: Call) -> dict[str, Decimal]:
    """Return what a call was charged, or what is reserved for it if it has not ended."""
    spend = call.get("spend")
    return {name: amount(text) for name, text in spend.items()} if type(spend) is dict else {}


def amount(text: Any) -> Decimal:
    try:
        value = Decimal(text if type(text) is str else 0)
    except InvalidOperation:
        return Decimal(0)
    return value if value.is_finite() else Decimal(0)
