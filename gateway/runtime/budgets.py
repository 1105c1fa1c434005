"""Reading and writing the counters behind budgets. core/budgets.py has the arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

from gateway.base.jsonvalue import dump_text, load
from gateway.base.masking import Masker
from gateway.base.text import shorten
from gateway.base.units import EXACT, amount_text
from gateway.core.identity import Identity
from gateway.core.types import Budget, Counter
from gateway.policy.compiled import Meter, Policy
from gateway.policy.evaluate import Charge
from gateway.store import Store

CALLS = "limits.calls"
SESSION_PERIOD = "session "

_PERIODS = {"minute": "%Y-%m-%d %H:%M%z", "hour": "%Y-%m-%d %H:00%z", "day": "%Y-%m-%d"}
_windows: dict[tuple[str, tzinfo], tuple[str, float, float]] = {}


def window(per: str, zone: tzinfo, now: float) -> tuple[str, float]:
    """Return the name of the calendar period that holds this moment, and when it ends."""
    known = _windows.get((per, zone))
    if known is None or not known[1] <= now < known[2]:
        local = datetime.fromtimestamp(now, zone)
        midnight = local.replace(hour=0, minute=0, second=0, microsecond=0)
        if per == "month":
            ends = (midnight.replace(day=28) + timedelta(days=4)).replace(day=1).timestamp()
        elif per == "day":
            ends = (midnight + timedelta(days=1)).timestamp()
        else:
            passed = local.second + (local.minute * 60 if per == "hour" else 0)
            ends = int(local.timestamp()) - passed + (3600 if per == "hour" else 60)
        name = local.strftime(_PERIODS.get(per, "%Y-%m"))
        known = _windows[per, zone] = (name, now, ends)
    return known[0], known[2]


def period_of(meter: Meter, who: Identity, now: float) -> tuple[str, float | None]:
    """Return the period that a charge falls in, and when that period ends."""
    if meter.per == "session":
        return SESSION_PERIOD + who.root, None
    return window(meter.per, meter.zone, now)


def look_up(
    store: Store,
    policy: Policy,
    who: Identity,
    charges: Sequence[Charge],
    now: float,
    masker: Masker,
) -> list[Budget]:
    """Read the budgets for these charges. In a transaction, this locks their counters.

    `masker` knows the call's secrets, since a budget may be split by one.
    """
    found, is_locking = [], store.database.in_transaction
    for meter, key, _, _ in charges:
        period, ends = period_of(meter, who, now)
        split = store.keys.digest(key.encode()) if meter.by else ""
        found.append(((policy.name, meter.budget, period, split), ends))
    if is_locking:
        store.counters.lock([counter for counter, _ in found])
    budgets = []
    for (meter, key, amount, limit), (counter, ends) in zip(charges, found, strict=True):
        label = key and shorten(masker.knowing(dict(who.context)).text(key), 80)
        used, later = store.counters.used(counter), meter.actual is not None
        budgets.append(Budget(counter, meter.per, amount, limit, used, ends, label, later))
    return budgets


def reserve(store: Store, budgets: Iterable[Budget]) -> None:
    """Add each amount to its counter, in the transaction that looked the budgets up."""
    for budget in budgets:
        used = EXACT.add(budget.used, budget.amount)
        store.counters.put(budget.counter, used, budget.limit, budget.label, budget.ends)


def adjust(store: Store, changes: Mapping[Counter, Decimal]) -> None:
    store.counters.lock(changes)
    for counter, change in changes.items():
        store.counters.add(counter, change)


def reserved_text(budgets: Sequence[Budget]) -> str:
    return dump_text([(*budget.counter, budget.amount) for budget in budgets]) if budgets else "[]"


def reserved_amounts(text: str) -> dict[Counter, Decimal]:
    return {tuple(row[:4]): Decimal(row[4]) for row in load(text)}


def spend_field(budgets: Sequence[Budget], amounts: Iterable[Decimal]) -> dict[str, str]:
    return {one.name: amount_text(amount) for one, amount in zip(budgets, amounts, strict=True)}


def calls_counter(policy: str, session: str) -> Counter:
    """The counter behind `limits.calls`."""
    return policy, CALLS, SESSION_PERIOD + session, ""
