"""Checks an expression against the shapes of its variables, and adapts it to JSON's numbers.

CEL tells 150 from 150.0 and JSON does not, so arithmetic gets the conversions that it needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gateway.base.jsonvalue import dump_text
from gateway.base.text import suggest
from gateway.policy.cel import cost, tree
from gateway.policy.cel.tree import Node
from gateway.policy.library.paths import PathTest
from gateway.tooling.shape import ANY, NUMBERS, Shape

FINITE = "_finite"  # fails on NaN, which would make every comparison false
ADD, SUBTRACT = "_add", "_subtract"
HOST = "_host_"  # the prefix of a function written in Python, whose name CEL may also use

BOOLEAN, INTEGER, NUMBER = Shape.typed("boolean"), Shape.typed("integer"), Shape.typed("number")
_TYPE_NAMES = {"int", "uint", "double", "string", "bool", "bytes", "list", "map", "null_type"}
_WORD_HINTS = {"True": "true", "False": "false", "None": "null"}
_NAMESPACES = ("math", "lists", "strings", "optional")
_ARITHMETIC = {"_+_", "_-_", "_*_", "_/_", "_%_"}
_ORDERINGS = {"_<_", "_<=_", "_>_", "_>=_"}
_CONNECTIVES = {"!_": "not", "_&&_": "all", "_||_": "any"}


class ExpressionFault(Exception):
    """What is wrong with an expression, and the likely fix."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.message, self.fix = message, fix


class Signatures(Protocol):
    def result_of(
        self, name: str, target: Shape | None, arguments: Sequence[Shape], literals: Sequence[Any]
    ) -> Shape:
        """Return the shape of a call's result. Raise ExpressionFault if there is no such call."""

    def is_host_function(self, name: str) -> bool: ...


class Analysis:
    """Walks one expression's tree, checks it, and rewrites it in place."""

    def __init__(
        self, variables: Mapping[str, Shape], signatures: Signatures, testable: frozenset[str]
    ) -> None:
        self._variables = variables
        self._signatures = signatures
        self._testable = testable  # arguments that `has` may test though this tool lacks them
        self._tested: set[str] = set()
        self._locals: dict[str, Shape] = {}
        # For each variable used, the fields that are read; None if it is used whole.
        self.reads: dict[str, set[str] | None] = {}
        self.computes = self.uses_optionals = False
        self.is_timed = False  # whether a loop reads outer values, and so needs a time limit
        self._names_read: list[str] = []
        self.host_calls: list[tuple[str, tuple[Any, ...]]] = []  # each with its literal arguments

    def shape_of(self, node: Node) -> Shape:
        """Check and rewrite the node, and return the shape of its value."""
        if constant := tree.constant_of(node):
            return Shape.typed(constant[0])
        match node.WhichOneof("kind"):
            case "ident_expr":
                return self._name(node.ident_expr.name, None)
            case "select_expr":
                return self._select(node.select_expr)
            case "call_expr":
                return self._call(node)
            case "list_expr":
                types = [self.shape_of(item).types for item in node.list_expr.elements]
                known = [] if None in types else sorted({t for one in types for t in one or ()})
                return Shape.of({"type": "array", "items": {"type": known}})
            case "struct_expr":
                if name := node.struct_expr.message_name:
                    raise ExpressionFault(f"There is no type `{name}`.", "Write a plain map.")
                for entry in node.struct_expr.entries:
                    self.shape_of(entry.map_key)
                    self.shape_of(entry.value)
                return Shape.typed("object")
        return self._loop(node.comprehension_expr)

    def condition(self, node: Node) -> None:
        shape = self.shape_of(node)
        if shape.types is not None and "boolean" not in shape.types:
            raise ExpressionFault(
                f"{_label(node, shape)} is not true or false.", "Compare it with something."
            )

    def _name(self, name: str, field: str | None) -> Shape:
        self._names_read.append(name)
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

    def _select(self, select: Any) -> Shape:
        owner, name = select.operand, select.field
        if not select.test_only:
            return self._field(owner, name)
        if tree.path_of(owner) == "args" and name in self._testable:
            self._tested.add(name)
        self._field(owner, name)
        return BOOLEAN

    def _field(self, owner: Node, name: str) -> Shape:
        path = tree.path_of(owner)
        is_name = owner.HasField("ident_expr")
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

    def _loop(self, loop: Any) -> Shape:
        over = self.shape_of(loop.iter_range)
        if over.types is not None and not over.types & {"array", "object"}:
            raise ExpressionFault(f"{_label(loop.iter_range, over)} is not a list or a map.")
        start = self.shape_of(loop.accu_init)
        outer = self._locals
        item = over.items if over.only("array") else ANY
        self._locals = {**outer, loop.iter_var: item, loop.accu_var: start}
        before = len(self._names_read)
        self.shape_of(loop.loop_condition)
        self.shape_of(loop.loop_step)
        if set(self._names_read[before:]) - {loop.iter_var, loop.accu_var}:
            tree.wrap(loop.loop_condition, cost.IN_TIME)
            self.is_timed = True
        result = self.shape_of(loop.result)
        self._locals = outer
        return result

    def _call(self, node: Node) -> Shape:
        name, arguments = node.call_expr.function, list(node.call_expr.args)
        self.uses_optionals |= tree.makes_optional(name)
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
        return self._function(node, name, arguments)

    def _index(self, owner: Node, key: Node) -> Shape:
        if (name := tree.text_of(key)) is not None:
            return self._field(owner, name)
        self.shape_of(key)
        shape = self.shape_of(owner)
        return shape.items if shape.only("array") else ANY

    def _membership(self, item: Node, group: Node) -> Shape:
        if (name := tree.text_of(item)) is not None and tree.path_of(group) == "args":
            self._field(group, name)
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
        for member in group.list_expr.elements:
            _check_choice(item, item_shape, member)
        return BOOLEAN

    def _comparison(self, whole: Node, name: str, left: Node, right: Node) -> Shape:
        sides = [(left, self.shape_of(left)), (right, self.shape_of(right))]
        _check_comparable(*sides[0], *sides[1])
        nullable = []
        for (node, shape), (other, other_shape) in (sides, sides[::-1]):
            if name in _ORDERINGS:
                if shape.only("array", "object"):
                    raise ExpressionFault(f"{_label(node, shape)} has no order.", "Use size(x).")
                if "date-time" in shape.keyword("format"):
                    message = f"{_label(node, shape)} is a time, which can't be ordered as text."
                    raise ExpressionFault(message, "Put timestamp(…) round both sides.")
                continue
            _check_choice(node, shape, other)
            if other_shape.describe() == "null" and node.HasField("select_expr"):
                nullable.append(node)
            # If f answered "maybe", `f() == true` would be false. The wrapper makes it an error.
            if other_shape.only("boolean") and node.call_expr.function.startswith(HOST):
                tree.wrap(node, "_?_:_", tree.boolean(True), tree.boolean(False))
        for node in nullable:  # in a comparison with null, an absent field counts as null
            has = tree.Expr(select_expr=node.select_expr)
            has.select_expr.test_only = True
            whole.CopyFrom(tree.call("_?_:_", has, whole, tree.boolean(name == "_==_")))
        return BOOLEAN

    def _arithmetic(self, node: Node, name: str, left: Node, right: Node) -> Shape:
        sides = [(left, self.shape_of(left)), (right, self.shape_of(right))]
        shapes = [shape for _, shape in sides]
        if name in ("_+_", "_-_") and not any(shape.only(*NUMBERS) for shape in shapes):
            if any(shape.only("timestamp", "duration") for shape in shapes):
                return ANY
            _check_comparable(*sides[0], *sides[1])
            types = shapes[0].types or shapes[1].types
            if not types:  # at run time the operands may be an integer and a double
                _refuse_optionals([left, right])
                node.call_expr.function = ADD if name == "_+_" else SUBTRACT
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

    def _function(self, node: Node, name: str, arguments: list[Node]) -> Shape:
        call, target = node.call_expr, None
        if call.HasField("target"):
            space = tree.path_of(call.target)
            if space in _NAMESPACES and space not in self._locals:
                name = call.function = f"{space}.{name}"
                call.ClearField("target")
                self.uses_optionals |= tree.makes_optional(name)
            else:
                target = self.shape_of(call.target)
        shapes = [self.shape_of(argument) for argument in arguments]
        literals = [(tree.constant_of(argument) or (None, None))[1] for argument in arguments]
        result = self._signatures.result_of(name, target, shapes, literals)
        if target is None and self._signatures.is_host_function(name):
            _refuse_optionals(arguments)
            call.function = HOST + name
            self.host_calls.append((name, tuple(literals)))
        elif name in cost.MAX_PRODUCTS:
            _refuse_optionals(arguments)
            cost.bound_call(node, name)
        if name in ("double", "math.sqrt"):
            tree.wrap(node, FINITE)
        return result


def path_test(node: Node) -> PathTest | None:
    """Return a checked condition's tests on `args.path`, as data that a worker can apply.

    Only `named` and `inside` with literal arguments are kept. Other operands are left out.
    """
    name, operands = node.call_expr.function, node.call_expr.args
    if name in _CONNECTIVES:
        parts = tuple(filter(None, map(path_test, operands)))
        return (_CONNECTIVES[name], parts) if parts else None
    if name not in (f"{HOST}named", f"{HOST}inside") or len(operands) != 2:
        return None
    subject, against = operands
    members = against.list_expr.elements if against.HasField("list_expr") else [against]
    texts = tuple(map(tree.text_of, members))
    if tree.path_of(subject) != "args.path" or None in texts:
        return None
    return name.removeprefix(HOST), texts


def _refuse_optionals(arguments: Sequence[Node]) -> None:
    """The CEL library crashes the process if it passes an optional value to a Python function."""
    if any(map(tree.holds_optional, arguments)):
        raise ExpressionFault("An optional value can't be used here.", "Add .orValue(…) to it.")


def _label(node: Node | None, shape: Shape) -> str:
    """Name a value in an error message."""
    text = None
    if node is not None:
        constant = tree.constant_of(node)
        text = repr(constant[1]) if constant else tree.path_of(node)
    return f"`{text}` ({shape.describe()})" if text else f"a value of type {shape.describe()}"


def _check_comparable(left: Node, one: Shape, right: Node | None, other: Shape) -> None:
    if one.types is None or other.types is None:
        return
    first, second = (t | NUMBERS if t & NUMBERS else t for t in (one.types, other.types))
    # Null may be only a default, so it does not show that the other types can match.
    if "null" in (one.describe(), other.describe()) or (first & second) - {"null"}:
        return
    fix = "Text goes in quotes, and numbers, true and false without."
    if "timestamp" in first | second:
        fix = 'Convert with timestamp(x), or for a date timestamp(x + "T00:00:00Z").'
    elif "array" in first | second:
        fix = "Use size(list), `x in list`, or list.all(x, …)."
    raise ExpressionFault(f"{_label(left, one)} can never match {_label(right, other)}.", fix)


def _check_choice(node: Node, shape: Shape, other: Node) -> None:
    constant = tree.constant_of(other)
    if constant and constant[1] is not None and shape.choices and constant[1] not in shape.choices:
        choices = [one if isinstance(one, str) else dump_text(one) for one in shape.choices]
        raise ExpressionFault(
            f"`{tree.path_of(node) or 'That value'}` never holds {constant[1]!r}.",
            suggest(str(constant[1]), choices),
        )
