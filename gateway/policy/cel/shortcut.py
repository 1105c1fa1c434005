"""Answers the commonest expressions, such as `args.amount > 100`, without entering CEL.

Entering CEL costs more than all the rest of a decision. A shortcut answers only where the values
are present and of the plain type expected; for anything else, every error included, it returns
UNSURE and CEL decides. A property test holds the two to the same answers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from gateway.policy.cel import tree
from gateway.policy.cel.tree import Message

Shortcut = Callable[[Mapping[str, Any], Mapping[str, Any]], Any]  # takes args and context

UNSURE = object()

_EXACT = 2**53  # beyond this, CEL compares integers with doubles in its own way
_COMPARISONS = {
    "_<_": operator.lt,
    "_<=_": operator.le,
    "_>_": operator.gt,
    "_>=_": operator.ge,
    "_==_": operator.eq,
    "_!=_": operator.ne,
}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": operator.contains,
}


def shortcut_for(node: Message) -> Shortcut | None:
    if tree.kind_of(node) != tree.CALL:
        return _test(node, None, None, (str, bool, int, float))
    call = node.child(tree.CALL)
    name, operands = call.text(2), call.children(1) + call.children(3)
    if name in ("!_", "_&&_", "_||_"):
        parts = [part for operand in operands if (part := shortcut_for(operand))]
        if len(parts) < len(operands) or len(parts) > 2:
            return None
        return (
            _negation(parts[0]) if name == "!_" else _junction(parts[0], parts[1], name == "_||_")
        )
    if len(operands) != 2:
        return None
    if name == "@in" and tree.kind_of(operands[1]) == tree.LIST:
        members = [_literal(member) for member in operands[1].child(tree.LIST).children(1)]
        if all(type(member) is str for member in members):
            return _test(operands[0], lambda value, group: value in group, set(members), (str,))
    literal = _literal(operands[1])
    if type(literal) is str and (test := _TEXT_TESTS.get(name) or _COMPARISONS.get(name)):
        return _test(operands[0], test, literal, (str,))
    if type(literal) in (int, float) and abs(literal) < _EXACT and name in _COMPARISONS:
        return _test(operands[0], _COMPARISONS[name], literal, (int, float))
    return None


def _literal(node: Message) -> Any:
    return (tree.constant_of(node) or (None, None))[1]


def _test(
    node: Message, test: Callable[[Any, Any], Any] | None, literal: Any, types: tuple[type, ...]
) -> Shortcut | None:
    if tree.kind_of(node) != tree.SELECT or node.child(tree.SELECT).fields.get(3):
        return None
    variable, name = tree.path_of(node.child(tree.SELECT).child(1)), node.child(tree.SELECT).text(2)
    if variable not in ("args", "context"):
        return None
    from_args = variable == "args"

    def answer(args: Mapping[str, Any], context: Mapping[str, Any]) -> Any:
        value: Any = (args if from_args else context).get(name)
        kind = type(value)
        if kind not in types or (kind is int and not -_EXACT < value < _EXACT):
            return UNSURE
        return test(value, literal) if test else value

    return answer


def _negation(inner: Shortcut) -> Shortcut:
    def answer(args: Mapping[str, Any], context: Mapping[str, Any]) -> Any:
        value = inner(args, context)
        return not value if type(value) is bool else UNSURE

    return answer


def _junction(left: Shortcut, right: Shortcut, decisive: bool) -> Shortcut:
    def answer(args: Mapping[str, Any], context: Mapping[str, Any]) -> Any:
        first, second = left(args, context), right(args, context)
        if type(first) is not bool or type(second) is not bool:
            return UNSURE
        return (first or second) if decisive else (first and second)

    return answer
