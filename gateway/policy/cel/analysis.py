"""Checks an expression against the shapes of its variables, and adapts it to JSON's numbers.

CEL tells 150 from 150.0 and JSON does not, so arithmetic gets the conversions that it needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gateway.base.jsonvalue import dump_text
from gateway.base.text import suggest
from gateway.policy.cel import cost, tree
from gateway.policy.cel.tree import Message
from gateway.tooling.shape import ANY, NUMBERS, Shape

FINITE = "_finite"  # fails on NaN, which would make every comparison false
ADD, SUBTRACT = "_add", "_subtract"
HOST = "_host_"  # goes before a host function's name, which may be one of CEL's own

BOOLEAN, INTEGER, NUMBER = Shape.typed("boolean"), Shape.typed("integer"), Shape.typed("number")
_TYPE_NAMES = {"int", "uint", "double", "string", "bool", "bytes", "list", "map", "null_type"}
_WORD_HINTS = {"True": "true", "False": "false", "None": "null"}
_NAMESPACES = ("math", "lists", "strings", "optional")
_ARITHMETIC = {"_+_", "_-_", "_*_", "_/_", "_%_"}
_ORDERINGS = {"_<_", "_<=_", "_>_", "_>=_"}


class ExpressionFault(Exception):
    """What is wrong with an expression, and the likely fix."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message, self.fix = message, fix


class Signatures(Protocol):
    def result_of(
        self, name: str, target: Shape | None, arguments: Sequence[Shape], literals: Sequence[Any]
    ) -> Shape:
        """What this call returns. Raises ExpressionFault if there is no such function."""

    def is_host_function(self, name: str) -> bool: ...


class Analysis:
    """One walk over one expression's tree, which it rewrites in place."""

    def __init__(
        self, variables: Mapping[str, Shape], signatures: Signatures, maybe: frozenset[str]
    ) -> None:
        self._variables = variables
        self._signatures = signatures
        self._maybe = maybe  # arguments that `has` may test though this tool lacks them
        self._tested: set[str] = set()
        self._locals: dict[str, Shape] = {}
        # For each variable used, the fields that are read; None if it is used whole.
        self.reads: dict[str, set[str] | None] = {}
        self.computes = False
        self.is_timed = False  # it has a loop whose every turn may read a large value
        self._named: list[str] = []
        self.host_calls: list[tuple[str, tuple[Any, ...]]] = []  # each with its literals

    def shape_of(self, node: Message) -> Shape:
        kind = tree.kind_of(node)
        body = node.child(kind)
        if constant := tree.constant_of(node):
            return Shape.typed(constant[0])
        if kind == tree.NAME:
            return self._name(body.text(1), None)
        if kind == tree.SELECT:
            return self._select(body)
        if kind == tree.CALL:
            return self._call(node, body)
        if kind == tree.LIST:
            types = [self.shape_of(item).types for item in body.children(1)]
            known = [] if None in types else sorted({t for one in types for t in one or ()})
            return Shape.of({"type": "array", "items": {"type": known}})
        if kind == tree.MAP:
            if body.text(1):
                raise ExpressionFault(f"There is no type `{body.text(1)}`.", "Write a plain map.")
            for entry in body.children(2):
                self.shape_of(entry.child(3))
                self.shape_of(entry.child(4))
            return Shape.typed("object")
        return self._loop(body)

    def condition(self, node: Message) -> None:
        shape = self.shape_of(node)
        if shape.types is not None and "boolean" not in shape.types:
            raise ExpressionFault(
                f"{_label(node, shape)} is not true or false.", "Compare it with something."
            )

    def _name(self, name: str, field: str | None) -> Shape:
        self._named.append(name)
        if name in self._locals:
            return self._locals[name]
        if name in self._variables:
            fields = self.reads.setdefault(name, set())
            if field is None:
                self.reads[name] = None
            elif fields is not None:
                fields.add(field)
            return self._variables[name]
        if name in _TYPE_NAMES:
            return ANY
        if name in _WORD_HINTS:
            fix = f"Write `{_WORD_HINTS[name]}`."
        elif name in self._variables.get("args", ANY).fields:
            fix = f"Did you mean `args.{name}`?"
        else:
            fix = f"{suggest(name, self._variables)} Text goes in quotes."
            if "args" in self._variables and not self._variables["args"].fields:
                fix += f" An argument is written `args.{name}`."
        raise ExpressionFault(f"`{name}` is not known here.", fix)

    def _select(self, select: Message) -> Shape:
        owner, name = select.child(1), select.text(2)
        if not select.fields.get(3):
            return self._field(owner, name)
        if tree.path_of(owner) == "args" and name in self._maybe:
            self._tested.add(name)
        self._field(owner, name)
        return BOOLEAN

    def _field(self, owner: Message, name: str) -> Shape:
        path = tree.path_of(owner)
        is_name = tree.kind_of(owner) == tree.NAME
        shape = self._name(path, name) if is_name and path else self.shape_of(owner)
        if shape.types is not None and "object" not in shape.types:
            raise ExpressionFault(
                f"{_label(owner, shape)} has no field `{name}`.",
                "Use size(x) for a length, and brackets to call a method.",
            )
        is_arguments = path == "args" and "args" not in self._locals
        if is_arguments and name in self._tested:
            return shape.field(name)
        closed = not shape.invites_others if is_arguments else shape.closed
        if closed and name not in shape.fields:
            what = "The tool has no argument" if is_arguments else f"`{path or 'It'}` has no field"
            raise ExpressionFault(f"{what} `{name}`.", suggest(name, shape.fields))
        return shape.field(name)

    def _loop(self, loop: Message) -> Shape:
        over = self.shape_of(loop.child(2))
        if over.types is not None and not over.types & {"array", "object"}:
            raise ExpressionFault(f"{_label(loop.child(2), over)} is not a list or a map.")
        start = self.shape_of(loop.child(4))
        outer = self._locals
        item = over.items if over.only("array") else ANY
        self._locals = {**outer, loop.text(1): item, loop.text(3): start}
        before = len(self._named)
        self.shape_of(loop.child(5))
        self.shape_of(loop.child(6))
        if set(self._named[before:]) - {loop.text(1), loop.text(3)}:
            cost.bound_loop(loop)
            self.is_timed = True
        result = self.shape_of(loop.child(7))
        self._locals = outer
        return result

    def _call(self, node: Message, call: Message) -> Shape:
        name, arguments = call.text(2), call.children(3)
        if name in ("_&&_", "_||_", "!_", "@not_strictly_false"):
            for argument in arguments:
                self.condition(argument)
            return BOOLEAN
        if name == "_?_:_":
            self.condition(arguments[0])
            first, second = (self.shape_of(branch).types for branch in arguments[1:])
            return Shape.typed(*first | second) if first and second else ANY
        if name in ("_[_]", "_[?_]", "_?._"):
            found = self._index(*arguments)
            return found if name == "_[_]" else ANY
        if name == "@in":
            return self._membership(*arguments)
        if name in _ORDERINGS or name in ("_==_", "_!=_"):
            return self._comparison(node, name, *arguments)
        if name in _ARITHMETIC:
            return self._arithmetic(node, name, *arguments)
        if name == "-_":
            return self.shape_of(arguments[0])
        return self._function(node, call, name, arguments)

    def _index(self, owner: Message, key: Message) -> Shape:
        constant = tree.constant_of(key)
        if constant and constant[0] == "string":
            return self._field(owner, constant[1])
        self.shape_of(key)
        shape = self.shape_of(owner)
        return shape.items if shape.only("array") else ANY

    def _membership(self, item: Message, group: Message) -> Shape:
        constant = tree.constant_of(item)
        if constant and constant[0] == "string" and tree.path_of(group) == "args":
            self._field(group, constant[1])
            return BOOLEAN
        item_shape, group_shape = self.shape_of(item), self.shape_of(group)
        if group_shape.types is not None and not group_shape.types & {"array", "object"}:
            raise ExpressionFault(
                f"`in` needs a list or a map, not {_label(group, group_shape)}.",
                "To look inside text, write text.contains(part).",
            )
        if group_shape.only("array"):
            _check_comparable(item, item_shape, None, group_shape.items)
            _check_choice(group, group_shape.items, item)
        if tree.kind_of(group) == tree.LIST:
            for member in group.child(tree.LIST).children(1):
                _check_choice(item, item_shape, member)
        return BOOLEAN

    def _comparison(self, whole: Message, name: str, left: Message, right: Message) -> Shape:
        sides = [(left, self.shape_of(left)), (right, self.shape_of(right))]
        _check_comparable(*sides[0], *sides[1])
        for (node, shape), (other, other_shape) in (sides, sides[::-1]):
            if name in _ORDERINGS:
                if shape.only("array", "object"):
                    raise ExpressionFault(f"{_label(node, shape)} has no order.", "Use size(x).")
                if "date-time" in shape.keyword("format"):
                    message = f"{_label(node, shape)} is a time, which can't be ordered as text."
                    raise ExpressionFault(message, "Put timestamp(…) round both sides.")
                continue
            _check_choice(node, shape, other)
            if other_shape.describe() == "null" and tree.kind_of(node) == tree.SELECT:
                # A field that is absent counts as null here.
                has = Message.of(
                    {tree.SELECT: [Message.of(node.child(tree.SELECT).fields | {3: [1]})]}
                )
                absent = tree.literal(name == "_==_")
                whole.fields = tree.call("_?_:_", has, Message.of(whole.fields), absent).fields
            # `f() == true` would be false, in silence, if f answered "maybe".
            if other_shape.only("boolean") and _is_host_call(node):
                tree.wrap(node, "_?_:_", tree.literal(True), tree.literal(False))
        return BOOLEAN

    def _arithmetic(self, node: Message, name: str, left: Message, right: Message) -> Shape:
        sides = [(left, self.shape_of(left)), (right, self.shape_of(right))]
        shapes = [shape for _, shape in sides]
        if name in ("_+_", "_-_") and not any(shape.only(*NUMBERS) for shape in shapes):
            if any(shape.only("timestamp", "duration") for shape in shapes):
                return ANY
            _check_comparable(*sides[0], *sides[1])
            types = shapes[0].types or shapes[1].types
            if not types:  # they may yet turn out to be 1 and 1.5
                node.fields = tree.call(ADD if name == "_+_" else SUBTRACT, left, right).fields
                self.computes = True
            return Shape.typed(*types) if types else ANY
        self.computes = True
        whole = name == "_%_" or (name != "_/_" and all(shape.only("integer") for shape in shapes))
        for side, shape in sides:
            allowed = {"integer"} if name == "_%_" else NUMBERS
            if shape.types is not None and not shape.types & allowed:
                raise ExpressionFault(
                    f"`{name[1]}` can't take {_label(side, shape)}.",
                    "Convert it with int(x), double(x) or string(x).",
                )
            if not whole or shape.only("integer"):
                tree.wrap(side, "int" if whole else "double")
        if whole:
            return INTEGER
        tree.wrap(node, FINITE)
        return NUMBER

    def _function(self, node: Message, call: Message, name: str, arguments: list[Message]) -> Shape:
        target = None
        if call.fields.get(1):
            space = tree.path_of(call.child(1))
            if space in _NAMESPACES and space not in self._locals:
                name = f"{space}.{name}"
                call.fields = {2: [name.encode()], 3: arguments}
            else:
                target = self.shape_of(call.child(1))
        shapes = [self.shape_of(argument) for argument in arguments]
        literals = [(tree.constant_of(argument) or (None, None))[1] for argument in arguments]
        result = self._signatures.result_of(name, target, shapes, literals)
        if target is None and self._signatures.is_host_function(name):
            call.fields[2] = [(HOST + name).encode()]
            self.host_calls.append((name, tuple(literals)))
        else:
            cost.bound_call(node, name)
        if name in ("double", "math.sqrt"):
            tree.wrap(node, FINITE)
        return result


def _is_host_call(node: Message) -> bool:
    return tree.kind_of(node) == tree.CALL and node.child(tree.CALL).text(2).startswith(HOST)


def _label(node: Message | None, shape: Shape) -> str:
    constant = node and tree.constant_of(node)
    text = node and (repr(constant[1]) if constant else tree.path_of(node))
    return f"`{text}` ({shape.describe()})" if text else f"a value of type {shape.describe()}"


def _check_comparable(left: Message, one: Shape, right: Message | None, other: Shape) -> None:
    if one.types is None or other.types is None:
        return
    first, second = (t | NUMBERS if t & NUMBERS else t for t in (one.types, other.types))
    # Null may stand for a default, and says nothing about whether the real values can match.
    if "null" in (one.describe(), other.describe()) or (first & second) - {"null"}:
        return
    fix = "Text goes in quotes, and numbers, true and false without."
    if "timestamp" in first | second:
        fix = 'Convert with timestamp(x), or for a date timestamp(x + "T00:00:00Z").'
    elif "array" in first | second:
        fix = "Use size(list), `x in list`, or list.all(x, …)."
    raise ExpressionFault(f"{_label(left, one)} can never match {_label(right, other)}.", fix)


def _check_choice(node: Message, shape: Shape, other: Message) -> None:
    constant = tree.constant_of(other)
    if constant and constant[1] is not None and shape.choices and constant[1] not in shape.choices:
        choices = [one if isinstance(one, str) else dump_text(one) for one in shape.choices]
        raise ExpressionFault(
            f"`{tree.path_of(node) or 'That value'}` never holds {constant[1]!r}.",
            suggest(str(constant[1]), choices),
        )
