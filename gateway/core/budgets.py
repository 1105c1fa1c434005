"""The arithmetic of budgets, which is exact."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from gateway.base.units import EXACT
from gateway.core.refusals import Code, Refusal
from gateway.core.types import Budget, Counter

ZERO = Decimal(0)


def left_of(budget: Budget) -> Decimal:
    return max(EXACT.subtract(budget.limit, budget.used), ZERO)


def over_budget(budgets: Sequence[Budget]) -> Refusal | None:
    """Return the refusal for the first budget that can't cover its amount."""
    for budget in budgets:
        # A cost that is known only afterwards can't be let through on an empty budget.
        is_empty = budget.charged_later and budget.used >= budget.limit
        if is_empty or EXACT.add(budget.used, budget.amount) > budget.limit:
            fields = {"budget": budget.name, "per": budget.per, "amount": budget.amount}
            fields |= {"left": left_of(budget), "limit": budget.limit}
            return Refusal(Code.OVER_BUDGET, f"budgets.{budget.name}", fields)
    return None


def adjustments(reserved: Sequence[Budget], costs: Sequence[Decimal]) -> dict[Counter, Decimal]:
    """Return each real cost less its reservation, for the period that it was reserved in."""
    return {
        budget.counter: EXACT.subtract(cost, budget.amount)
        for budget, cost in zip(reserved, costs, strict=True)
        if cost != budget.amount
    }
