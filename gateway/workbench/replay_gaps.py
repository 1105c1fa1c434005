"""Finds when an expression needs something that the log has masked, cut short or lost."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from gateway.base.masking import MASK
from gateway.policy.cel import tree
from gateway.policy.cel.analysis import HOST
from gateway.policy.cel.compiler import Expression, RuleError
from gateway.policy.cel.tree import Node
from gateway.policy.memory import Key, Memory
from gateway.policy.values import Values
from gateway.runtime.evaluation import Evaluation
from gateway.store.truncation import CUT

# A variable, or `fact` and a fact's name, and then the fields that are read. None is any member.
Path = tuple[str | None, ...]

_UNKNOWN = f"{MASK} gone: "
_PRESENCE = "\0"  # no field has this name, so a path that ends in it reads no value


def unknown_value(why: str) -> str:
    """Return a marker for a value that the log lacks. `why` follows the word "which"."""
    return _UNKNOWN + why


def why_hidden(value: Any, path: Path = ()) -> str | None:
    """Return why this part of a logged value differs from the real one, or None."""
    if isinstance(value, str):
        if value.startswith(_UNKNOWN):
            return value.removeprefix(_UNKNOWN)
        if CUT in value:
            return "was cut in the log"
        return "is masked in the log" if MASK in value else None
    if not isinstance(value, dict | list):
        return None
    step, rest = (path[0] if path else None), path[1:]
    if isinstance(value, dict):
        if step is not None and step in value:
            return why_hidden(value[step], rest)
        if why := next(filter(None, map(why_hidden, value)), None):
            return why
    members = value.values() if isinstance(value, dict) else value
    reasons = (why_hidden(member, rest) for member in members if step is None)
    return next(filter(None, reasons), None)


@dataclass
class MemoryGaps:
    """What can't be rebuilt of one session's memory. Each reason follows the word "needs"."""

    start: str = ""
    trust: str = ""
    keys: dict[str, str] = field(default_factory=dict)  # facts kept under a key that is not known


class GapFinder:
    """Finds what one call's expressions need and the log lacks."""

    def __init__(
        self, call: Evaluation, gaps: MemoryGaps, unavailable: Collection[str], variables: Any
    ) -> None:
        """`variables` has `args`, `context` and perhaps `result`, as far as they are known."""
        self._call, self._memory, self._gaps = call, call.memory, gaps
        self._unavailable, self._variables = unavailable, variables

    def missing(self, *expressions: object) -> str | None:
        """Name the first thing that is missing, in words that follow "needs"."""
        real = (one for one in expressions if isinstance(one, Expression))
        return next(filter(None, map(self._missing, real)), None)

    def only_selects(self, expression: Expression) -> bool:
        """Whether the expression only picks out a value, so that any mask stays visible."""
        if _chain(_root(expression))[0] is None or expression.host_calls:
            return False
        try:
            expression.evaluate(self._values(expression, self._memory))
        except RuleError:
            return False
        return not isinstance(self._variables["context"], str) or "context" not in expression.reads

    def _missing(self, expression: Expression) -> str | None:
        for name, _ in expression.host_calls:
            if name in self._unavailable:
                return f"the host's function `{name}`, which a replay does not run"
        paths = _paths_of(expression)
        for variable, *fields in paths:
            if why := why_hidden(self._variables.get(str(variable)), tuple(fields)):
                return f"`{_dotted((variable, *fields))}`, which {why}"
        if not expression.host_calls and "session" not in expression.reads:
            return None
        # What the expression reads from the memory depends on the values, so evaluate it.
        watched = _WatchedMemory(self._memory, self._gaps, paths)
        with contextlib.suppress(RuleError):
            expression.evaluate(self._values(expression, watched))
        return watched.missing

    def _values(self, expression: Expression, memory: Memory) -> Values:
        args, result = self._variables["args"], self._variables.get("result")
        call = self._call
        assert call.tool is not None
        shape = call.tool.arguments.shape
        return Values(call.policy, call.identity, memory, expression.reads, args, result, shape)


class _WatchedMemory:
    def __init__(self, memory: Memory, gaps: MemoryGaps, paths: Collection[Path]) -> None:
        self._memory, self._gaps, self._paths = memory, gaps, paths
        self.missing: str | None = None

    def fact(self, name: str, key: Key) -> tuple[Any, ...]:
        found = self._memory.fact(name, key)
        self._note(self._gaps.keys.get(name) or ("" if found else self._gaps.start))
        for path in self._paths:
            if found and path[:2] == ("fact", name) and (why := why_hidden(found[0], path[2:])):
                self._note(f"the fact `{_dotted(path[1:])}`, which {why}")
        return found

    def history(self, tool: str, argument_and_value: Key) -> int:
        self._note(self._gaps.start)
        return self._memory.history(tool, argument_and_value)

    def unknowns(self, tool: str, argument_and_value: Key) -> int:
        return self._memory.unknowns(tool, argument_and_value)

    def tainted(self) -> bool:
        answer = self._memory.tainted()
        self._note("" if answer else self._gaps.start)
        return answer

    def trusted(self, value: Any) -> bool:
        answer = self._memory.trusted(value)
        self._note("" if answer else self._gaps.trust or self._gaps.start)
        return answer

    def now(self) -> float:
        return self._memory.now()

    def _note(self, missing: str) -> None:
        self.missing = self.missing or missing or None


def _dotted(path: Path) -> str:
    return ".".join(step or "*" for step in path if step != _PRESENCE)


def _root(expression: Expression) -> Node:
    return tree.decode(expression.program.serialize())


@functools.lru_cache(maxsize=4096)
def _paths_of(expression: Expression) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(_paths(_root(expression))))


def _paths(node: Node) -> Iterator[Path]:
    path, others = _chain(node)
    if path:
        yield path
    for other in others:
        yield from _paths(other)


def _chain(node: Node) -> tuple[Path | None, list[Node]]:
    """Return the path that this node reads, if any, and the child nodes outside that path."""
    match node.WhichOneof("kind"):
        case "ident_expr":
            return (node.ident_expr.name,), []
        case "select_expr":
            select = node.select_expr
            path, others = _chain(select.operand)
            return path and (*path, _PRESENCE if select.test_only else select.field), others
        case "struct_expr":
            entries = node.struct_expr.entries
            return None, [part for entry in entries for part in (entry.map_key, entry.value)]
        case "list_expr":
            return None, list(node.list_expr.elements)
        case "comprehension_expr":
            loop = node.comprehension_expr
            parts = (loop.iter_range, loop.accu_init, loop.loop_condition, loop.loop_step)
            return None, [*parts, loop.result]
    function, operands = node.call_expr.function, tree.operands_of(node)
    if function == f"{HOST}fact":
        return ("fact", tree.text_of(operands[0])), operands[1:]
    if function in ("_[_]", "_[?_]", "_?._"):
        path, others = _chain(operands[0])
        return path and (*path, tree.text_of(operands[1])), [*others, operands[1]]
    return None, operands
