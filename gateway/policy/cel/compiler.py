"""Compiles and evaluates CEL expressions."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_optional, ext_strings
from google.protobuf.message import Error as ProtobufError

from gateway.base.errors import StoreError
from gateway.base.jsonvalue import checked_copy
from gateway.base.text import nearest, shorten
from gateway.policy.cel import cost, tree
from gateway.policy.cel.analysis import (
    ADD,
    FINITE,
    HOST,
    SUBTRACT,
    Analysis,
    ExpressionFault,
    path_test,
)
from gateway.policy.cel.syntax import refuse_misreadings, syntax_fault, too_deep
from gateway.policy.library import RuleFunction
from gateway.policy.library.inputs import evaluating
from gateway.policy.library.paths import PathTest
from gateway.tooling.jsonform import json_form
from gateway.tooling.shape import ANY, NUMBERS, Shape, type_of

# For each variable that is used, the fields that are read. None means the whole variable.
Reads = Mapping[str, frozenset[str] | None]

_MAX_LENGTH = 10_000
_TOO_DEEP = (ProtobufError, RuntimeError, ValueError)  # what a tree with too many levels raises
_SAMPLES = {
    "string": "''",
    "boolean": "true",
    "integer": "(1)",
    "number": "(1.0)",
    "array": "[dyn(0)]",
    "object": "{dyn(''): dyn(0)}",
    "timestamp": "timestamp(0)",
    "duration": "duration('1s')",
}
_RESULT_TYPES = {"BOOL": "boolean", "INT": "integer", "UINT": "integer", "DOUBLE": "number"} | {
    "STRING": "string",
    "LIST": "array",
    "MAP": "object",
    "TIMESTAMP": "timestamp",
    "DURATION": "duration",
}
_COMMON_FUNCTIONS = (
    "startsWith endsWith contains matches size lowerAscii upperAscii split trim replace join "
    "timestamp duration int double string exists all filter map has"
)
_PYTHON_NAMES = {"len": "size", "str": "string", "float": "double", "lower": "lowerAscii"}


class RuleError(Exception):
    """An expression could not be evaluated."""


class Unmet(RuleError):
    """An expression needs a fact that the model can look up. The message says how."""


class Values(Protocol):
    """What an expression is evaluated on."""

    evaluated: Mapping[Expression, Any]  # the results that a batch has already given

    def activation(self, reads: Collection[str] = ()) -> cel.Activation: ...


@dataclass(frozen=True, slots=True, eq=False)
class Expression:
    text: str
    program: cel.Expression
    shape: Shape
    reads: Reads
    computes: bool  # does arithmetic, so a float result may carry rounding noise
    host_calls: tuple[tuple[str, tuple[Any, ...]], ...]  # Python functions and literal arguments
    is_timed: bool
    uses_optionals: bool
    path_test: PathTest | None

    def evaluate(self, values: Values) -> Any:
        return values.evaluated[self] if self in values.evaluated else self._run(values)

    def evaluate_as_json(self, values: Values) -> Any:
        try:
            return json_form(self.evaluate(values))
        except ValueError:
            raise RuleError("it gave something that is not data") from None

    def holds(self, values: Values) -> bool:
        if type(value := self.evaluate(values)) is not bool:
            raise RuleError("it gave something other than true or false")
        return value

    def _run(self, values: Values) -> Any:
        activation = values.activation(self.reads)
        if self.host_calls:
            evaluating.values, evaluating.failure = values, None
        if self.is_timed:
            cost.start_clock()
        try:
            result = self.program.eval(activation)
            failed = result.type() == cel.Type.ERROR
            value = _convert(result) if self.uses_optionals else result.plain_value()
        except RuntimeError as error:
            raise RuleError(_explain(str(error))) from None
        except MemoryError:
            raise RuleError("it ran out of memory") from None
        finally:
            if self.host_calls:
                evaluating.values = None
        if self.host_calls and evaluating.failure:
            raise evaluating.failure
        if failed:
            raise RuleError(_explain(value))
        return value


@dataclass(frozen=True, slots=True)
class Batch:
    """Several expressions compiled as one CEL list, because each entry into CEL has a cost."""

    members: tuple[Expression, ...] = ()
    program: cel.Expression | None = None

    def evaluate(self, values: Values) -> dict[Expression, Any]:
        """Return each member's value, or nothing if any member fails.

        CEL does not say which member failed. The caller finds out by evaluating each one alone.
        """
        if self.program is None:
            return {}
        try:
            results = self.program.eval(values.activation()).plain_value()
        except (RuntimeError, MemoryError):
            return {}
        return dict(zip(self.members, results, strict=True)) if type(results) is list else {}


class Compiler:
    def __init__(self, functions: Iterable[RuleFunction]) -> None:
        self._functions: dict[str, dict[int, RuleFunction]] = {}
        for function in functions:
            self._functions.setdefault(function.name, {})[len(function.parameters)] = function
        declarations = [
            _declare(FINITE, {1: _finite}),
            _declare(cost.IN_TIME, {1: cost.in_time}),
            _declare(cost.AFFORDABLE, {3: cost.affordable}),
            _declare(ADD, {2: _mixed_arithmetic(operator.add)}),
            _declare(SUBTRACT, {2: _mixed_arithmetic(operator.sub)}),
        ] + [
            _declare(HOST + name, {count: _guarded(one) for count, one in overloads.items()})
            for name, overloads in self._functions.items()
        ]
        extensions = [
            ext_strings.ExtStrings(),
            ext_lists.ExtLists(),
            ext_math.ExtMath(),
            ext_optional.ExtOptional(),
        ]
        variables = dict.fromkeys(("args", "context", "session", "result"), cel.Type.DYN)
        variables["now"] = cel.Type.TIMESTAMP
        self._env = cel.NewEnv(variables=variables, extensions=extensions, functions=declarations)
        self.activate: Callable[[Mapping[str, Any]], cel.Activation] = self._env.Activation
        self._results: dict[str, Shape] = {}

    def compile(
        self,
        text: str,
        variables: Mapping[str, Shape],
        *,
        condition: bool = False,
        testable: frozenset[str] = frozenset(),
    ) -> Expression:
        """Check and compile an expression, or raise ExpressionFault.

        `testable` names the arguments that `has` may test even if this tool lacks them.
        """
        if len(text) > _MAX_LENGTH:
            raise ExpressionFault(f"It is over {_MAX_LENGTH:,} characters long.", "Split it.")
        try:
            parsed = self._env.compile(text, disable_check=True).serialize()
        except RuntimeError as error:
            raise syntax_fault(text, str(error)) from None
        refuse_misreadings(text)
        analysis = Analysis(variables, self, testable)
        shape = ANY
        try:
            root = tree.decode(parsed)
            if condition:
                analysis.condition(root)
            else:
                shape = analysis.shape_of(root)
            program = self._env.deserialize(tree.encode(root))
        except _TOO_DEEP:
            raise too_deep() from None
        reads = {
            name: None if fields is None else frozenset(fields)
            for name, fields in analysis.reads.items()
        }
        return Expression(
            text=text,
            program=program,
            shape=shape,
            reads=reads,
            computes=analysis.computes,
            host_calls=tuple(analysis.host_calls),
            is_timed=analysis.is_timed,
            uses_optionals=analysis.uses_optionals,
            path_test=path_test(root) if analysis.host_calls else None,
        )

    def batch(self, expressions: Iterable[Expression]) -> Batch:
        """Compile, as one list, the expressions that are safe to evaluate a second time.

        An expression that calls a function, or has a timed loop, is left out. It may have a side
        effect or take long, and it has its own error and its own time limit. An expression
        that uses optional values is left out too, because its result needs `_convert`.
        """
        members = tuple(
            one for one in expressions if not (one.host_calls or one.is_timed or one.uses_optionals)
        )
        if len(members) < 2:
            return Batch()
        try:
            elements = [tree.decode(member.program.serialize()) for member in members]
            root = tree.Expr(list_expr={"elements": elements})
            return Batch(members, self._env.deserialize(tree.encode(root)))
        except _TOO_DEEP:  # the list adds a level to its deepest member
            return Batch()

    def is_host_function(self, name: str) -> bool:
        return name in self._functions

    def result_of(
        self, name: str, target: Shape | None, arguments: Sequence[Shape], literals: Sequence[Any]
    ) -> Shape:
        if target is None and name in self._functions:
            return self._host_result(name, arguments)
        # Ask CEL's type checker about this call, with sample values. A literal pattern, time or
        # time zone is also evaluated, so that a mistake in the literal is found at load.
        evaluated = name in ("matches", "duration", "timestamp") or name.startswith("get")
        evaluated = evaluated and bool(literals) and isinstance(literals[-1], str)
        samples = [_sample(shape) for shape in arguments]
        if evaluated:
            samples[-1] = '"' + "".join(f"\\U{ord(char):08x}" for char in literals[-1]) + '"'
            stand_in = "timestamp" if name.startswith("get") else "string"
            samples[:-1] = ["''"] * (len(samples) - 1)
            target = Shape.typed(stand_in) if target and target.types is None else target
        probe = f"{f'{_sample(target)}.' if target else ''}{name}({', '.join(samples)})"
        if "@" in name:  # what a macro such as math.greatest or sortBy becomes
            return ANY
        if probe not in self._results:
            try:
                program = self._env.compile(probe)
            except RuntimeError as error:
                raise self._call_fault(name, target, arguments, str(error)) from None
            if evaluated and (result := program.eval()).type() == cel.Type.ERROR:
                raise ExpressionFault(f"{name}({literals[-1]!r}): {_explain(result.value())}.")
            kind = _RESULT_TYPES.get(program.return_type().name().partition("<")[0])
            self._results[probe] = Shape.typed(kind) if kind else ANY
        return self._results[probe]

    def _host_result(self, name: str, arguments: Sequence[Shape]) -> Shape:
        function = self._functions[name].get(len(arguments))
        if function is None:
            counts = " or ".join(map(str, sorted(self._functions[name])))
            raise ExpressionFault(f"`{name}` takes {counts} arguments, not {len(arguments)}.")
        for number, (given, wanted) in enumerate(
            zip(arguments, function.parameters, strict=True), 1
        ):
            if given.types and not any(_fits(one, wanted) for one in given.types):
                raise ExpressionFault(
                    f"Argument {number} of `{name}` is {given.describe()}.",
                    f"It must be {wanted.replace('|', ' or ')}.",
                )
        return ANY if function.returns == "any" else Shape.typed(*function.returns.split("|"))

    def _call_fault(
        self, name: str, target: Shape | None, arguments: Sequence[Shape], error: str
    ) -> ExpressionFault:
        if "undeclared reference" in error:
            known = [*self._functions, *_COMMON_FUNCTIONS.split()]
            near = _PYTHON_NAMES.get(name) or nearest(name, known)
            fix = f"Did you mean `{near}`?" if near else "Pass it in Gateway(functions=[…])."
            return ExpressionFault(f"There is no function `{name}`.", fix)
        given = ", ".join(shape.describe() for shape in arguments)
        called = f"{f'{target.describe()}.' if target else ''}{name}({given})"
        return ExpressionFault(f"There is no {called}.", "Check the types of the values.")


def _convert(result: cel.Value) -> Any:
    """Like `plain_value`, which crashes the process on a map that holds an optional value."""
    value = result.value()
    if type(value) is dict:
        return {key: _convert(member) for key, member in value.items()}
    return list(map(_convert, value)) if type(value) is list else value


def _sample(shape: Shape) -> str:
    return _SAMPLES.get(shape.describe(), "dyn(1)")


def _fits(given: str, wanted: str) -> bool:
    names = wanted.split("|")
    return wanted == "any" or given in names or (given in NUMBERS and "number" in names)


def _declare(name: str, overloads: Mapping[int, Callable[..., Any]]) -> cel.FunctionDecl:
    # A parameter declared `dyn` matches nothing at run time; `any` matches everything.
    return cel.FunctionDecl(
        name,
        [
            cel.Overload(f"{name}/{count}", cel.Type.DYN, [cel.Type("any")] * count, impl=call)
            for count, call in overloads.items()
        ],
    )


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError("a calculation gave no finite number")
    return number


def _mixed_arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap an operator that, unlike CEL's own, accepts an integer together with a double."""

    def call(left: Any, right: Any) -> Any:
        if bool in (type(left), type(right)):
            raise TypeError("true and false are not numbers")
        value = operation(left, right)
        return _finite(value) if type(value) is float else value

    return call


def _guarded(function: RuleFunction) -> Callable[..., Any]:
    """Wrap a function so that its result is checked and its failure is recorded."""

    def call(*arguments: Any) -> Any:
        try:
            value = checked_copy(json_form(function.call(*arguments)))
            if not _fits(type_of(value), function.returns):
                raise TypeError(f"it returned {type_of(value)}, not {function.returns}")
        except (Unmet, StoreError) as error:
            evaluating.failure = evaluating.failure or error
            raise ValueError(function.name) from None
        except Exception as error:
            why = f"{function.name}() failed: {shorten(str(error), 300) or repr(error)}"
            evaluating.failure = evaluating.failure or RuleError(why)
            raise ValueError(function.name) from None
        return value

    return call


def _explain(error: str) -> str:
    """Put an error from the CEL library in words that a model can act on."""
    if missing := re.search(r'Key not found in map : "?([^"]*)', error):
        return f"it needs `{shorten(missing[1], 80)}`, which was not given"
    if overload := re.search(r"No matching overloads found(?: : (.*))?", error):
        if "null_type" in error:
            return "it needs a value that was not given (null)"
        return f"a value has the wrong type{f' for {overload[1]}' if overload[1] else ''}"
    if "Unimplemented type" in error:
        return "it gave an optional value, which needs .orValue(…)"
    if "Iteration budget" in error:
        return "it would loop over more than 10,000 items. Send fewer"
    if "out of range for" in error:
        return "a number is too large to check"
    return shorten(re.sub(r"^[A-Z_]+: |\s*\[[A-Z_]+\]$", "", error).splitlines()[0], 200)
