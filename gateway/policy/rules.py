"""Evaluates a tool's rules for one call."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.policy.cel.compiler import RuleError
from gateway.policy.compiled import ToolPolicy
from gateway.policy.values import Values


def rule_results(tool: ToolPolicy, values: Values) -> Sequence[bool | RuleError]:
    """Return the value of each of `tool.rules`, in order, or the error that prevented it.

    The tool's batch is evaluated first. It also holds the budget expressions, whose results stay
    in `values`. A rule is evaluated alone only if the batch gave no answer for that rule.
    """
    evaluated = values.evaluated = tool.batch.evaluate(values)
    results: list[bool | RuleError] = []
    for rule in tool.rules:
        result = evaluated.get(rule.expression)
        if type(result) is not bool:
            try:
                result = rule.expression.holds(values)
            except RuleError as error:
                result = error
        results.append(result)
    return results
