"""Checking, reserving and settling spend. A reservation counts as spent until it is released."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

from gateway.base.jsonvalue import dump_text, load
from gateway.base.masking import Masker
from gateway.base.text import shorten
from gateway.base.units import EXACT, amount_text
from gateway.policy.compiled import Policy
from gateway.policy.decide import Charge, Identity, Refusal
from gateway.store import Store
from gateway.store.counters import Counter

CALLS = "limits.calls"
SESSION_PERIOD = "session "

_PERIODS = {"minute": "%Y-%m-%d %H:%M%z", "hour": "%Y-%m-%d %H:00%z", "day": "%Y-%m-%d"}
_PHRASES = {"session": "in this session", "day": "today"}
_NOTHING = Decimal(0)
_windows: dict[tuple[str, tzinfo], tuple[str, float, float]] = {}


@dataclass(slots=True)
class Hold:
    charge: Charge
    counter: Counter
    used: Decimal  # before this charge
    ends: float | None

    @property
    def left(self) -> Decimal:
        return max(EXACT.subtract(self.charge.limit, self.used), _NOTHING)


def window(per: str, zone: tzinfo, now: float) -> tuple[str, float]:
    """The name of the calendar period that holds this moment, and when it ends."""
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


def look_up(store: Store, policy: Policy, who: Identity, charges: Iterable[Charge]) -> list[Hold]:
    holds = []
    for charge in charges:
        meter = charge.meter
        if meter.per == "session":
            period, ends = SESSION_PERIOD + who.root, None
        else:
            period, ends = window(meter.per, meter.zone, store.now())
        split = store.keys.digest(charge.key.encode()) if meter.by else ""
        counter = (policy.name, meter.budget, period, split)
        holds.append(Hold(charge, counter, _NOTHING, ends))
    if store.database.in_transaction:
        store.counters.hold(hold.counter for hold in holds)
    for hold in holds:
        hold.used = store.counters.used(hold.counter)
    return holds


def check(holds: Iterable[Hold]) -> None:
    for hold in holds:
        meter, amount, limit = hold.charge.meter, hold.charge.amount, hold.charge.limit
        # A cost that is known only afterwards can't be let through on an empty budget.
        if EXACT.add(hold.used, amount) > limit or (meter.actual and hold.used >= limit):
            when = _PHRASES.get(meter.per, f"this {meter.per}")
            raise Refusal(
                "over_budget",
                f"budgets.{meter.budget}",
                f"It needs {amount_text(amount)} from the budget `{meter.budget}`, which has "
                f"{amount_text(hold.left)} of {amount_text(limit)} left {when}.",
            )


def reserve(store: Store, holds: Sequence[Hold], masker: Masker, who: Identity) -> None:
    """In the transaction that looked them up."""
    for hold in holds:
        charge = hold.charge
        label = charge.key and shorten(masker.knowing(dict(who.context)).text(charge.key), 80)
        used = EXACT.add(hold.used, charge.amount)
        store.counters.put(hold.counter, used, charge.limit, label, hold.ends)


def settle(store: Store, holds: Sequence[Hold], amounts: Sequence[Decimal]) -> None:
    """In the period that the reservation was made in, even if that has ended."""
    changes = {
        hold.counter: EXACT.subtract(amount, hold.charge.amount)
        for hold, amount in zip(holds, amounts, strict=True)
        if amount != hold.charge.amount
    }
    store.counters.hold(changes)
    for counter, change in changes.items():
        store.counters.add(counter, change)


def held_text(holds: Sequence[Hold]) -> str:
    return dump_text([(*hold.counter, hold.charge.amount) for hold in holds]) if holds else "[]"


def held_amounts(text: str) -> dict[Counter, Decimal]:
    return {tuple(row[:4]): Decimal(row[4]) for row in load(text)}


def spend_field(holds: Sequence[Hold], amounts: Iterable[Decimal]) -> dict[str, str]:
    return {h.charge.meter.budget: amount_text(a) for h, a in zip(holds, amounts, strict=True)}


def calls_counter(policy: str, session: str) -> Counter:
    return policy, CALLS, SESSION_PERIOD + session, ""


def calls_made(store: Store, policy: Policy, who: Identity, limit: int) -> Decimal:
    """How many calls have run in this user turn. Raises Refusal if no more may."""
    made = store.counters.used(calls_counter(policy.name, who.root))
    if made >= limit:
        reason = f"The limit of {limit} calls for one user turn is reached. Answer the user."
        raise Refusal("denied", CALLS, reason)
    return made
