"""Limits for loops and text functions, whose work can be the product of two inputs' sizes."""

from __future__ import annotations

import threading
import time
from typing import Any

from gateway.policy.cel import tree
from gateway.policy.cel.tree import Node

IN_TIME, AFFORDABLE = "_in_time", "_affordable"

_LOOP_SECONDS = 2.0
# The limit on a text's length times an argument's length. A search is quicker than a copy.
MAX_PRODUCTS = {
    **dict.fromkeys(("contains", "indexOf", "lastIndexOf", "split"), 10**10),
    **dict.fromkeys(("matches", "replace", "join"), 10**8),
}

_clock = threading.local()


def start_clock() -> None:
    """Start the loops' time limit. It counts processor time, so a busy machine denies no call."""
    _clock.until = time.thread_time() + _LOOP_SECONDS


def in_time(condition: Any) -> Any:
    if time.thread_time() > _clock.until:
        raise ValueError(f"its loops ran past the limit of {_LOOP_SECONDS:g} s. Send fewer items")
    return condition


def affordable(argument: Any, length: int, name: str) -> Any:
    if isinstance(argument, str) and len(argument) * length > MAX_PRODUCTS[name]:
        raise ValueError(
            f"the lengths given to {name}() multiply to over the limit of {MAX_PRODUCTS[name]:,}. "
            "Send shorter text"
        )
    return argument


def bound_call(node: Node, name: str) -> None:
    """Rewrite a call on text that is not a literal, so that it checks the lengths first."""
    text, *others = tree.operands_of(node)
    unknown = [other for other in others if not tree.constant_of(other)]
    if tree.constant_of(text) or not unknown:
        return
    # A loop over an empty list binds a variable in CEL, so the text is evaluated only once.
    variable = tree.Expr(ident_expr={"name": "@text"})
    binding = tree.Expr(
        comprehension_expr={
            "iter_var": "#unused",
            "iter_range": {"list_expr": {"elements": []}},
            "accu_var": "@text",
            "accu_init": text,
            "loop_condition": tree.boolean(False),
            "loop_step": variable,
        }
    )
    text.CopyFrom(variable)
    label = tree.Expr(const_expr={"string_value": name})
    for other in unknown:
        tree.wrap(other, AFFORDABLE, tree.call("size", variable), label)
    binding.comprehension_expr.result.CopyFrom(node)
    node.CopyFrom(binding)
