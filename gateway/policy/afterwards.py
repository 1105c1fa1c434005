"""What the policy says of a call that has run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.base.jsonvalue import BadJson, checked_copy
from gateway.policy.cel.compiler import Expression, RuleError
from gateway.policy.compiled import Rule, ToolPolicy
from gateway.policy.memory import Key
from gateway.policy.values import Values


@dataclass(frozen=True, slots=True)
class FactChange:
    name: str
    key: Key | None  # None: every key, since the one meant can't be told
    value: tuple[Any, ...]  # empty: forget it
    once: bool
    max_age: float | None
    trouble: str = ""


def withholding(tool: ToolPolicy, values: Values) -> Rule | None:
    """The rule that keeps this result from the model. One that can't be evaluated does."""
    for rule in tool.withholds:
        try:
            if rule.expression.holds(values):
                return rule
        except RuleError as error:
            reason = f"The rule `{rule.id}` could not be checked."
            return Rule(rule.id, rule.kind, rule.expression, reason, str(error))
    return None


def fact_changes(tool: ToolPolicy, values: Values, *, succeeded: bool) -> Iterator[FactChange]:
    """A fact that may be out of date is forgotten, so that it has to be looked up again."""
    for memo in tool.remember:
        key: Key | None = None
        value: tuple[Any, ...] = ()
        trouble = ""
        try:
            key = () if memo.key is None else (_plain(memo.key, values),)
            value = (_plain(memo.value, values),) if succeeded else ()
        except (RuleError, BadJson) as error:
            trouble = str(error) if succeeded else ""
        yield FactChange(memo.fact, key, value, memo.once, memo.max_age, trouble)


def _plain(expression: Expression, values: Values) -> Any:
    return checked_copy(expression.evaluate_as_json(values), 2**40)
