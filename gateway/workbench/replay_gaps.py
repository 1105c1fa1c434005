"""Telling when an expression needs something that the log has masked, cut short or lost."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from gateway.base.masking import MASK
from gateway.core.identity import Identity
from gateway.policy.cel import tree
from gateway.policy.cel.analysis import HOST
from gateway.policy.cel.compiler import Expression, RuleError
from gateway.policy.cel.tree import Node
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.memory import Key, Memory
from gateway.policy.values import Values

# A variable, or `fact` and a fact's name, and then the fields that are read. None is any member.
Path = tuple[str | None, ...]

_GONE = f"{MASK} gone: "
_PRESENCE = "\0"  # no field has this name, so a path that ends in it reads no value


def gone(why: str) -> str:
    """Stands for a whole value. `why` goes on from "which"."""
    return _GONE + why


def hidden(value: Any, path: Path = ()) -> str | None:
    """Why this part of a logged value is not as it was, or None if it is."""
    if isinstance(value, str):
        if value.startswith(_GONE):
            return value.removeprefix(_GONE)
        return "is masked in the log" if MASK in value else None
    if not isinstance(value, dict | list):
        return None
    step, rest = (path[0] if path else None), path[1:]
    if isinstance(value, dict):
        if step is not None and step in value:
            return hidden(value[step], rest)
        if why := next(filter(None, map(hidden, value)), None):
            return why
    members = value.values() if isinstance(value, dict) else value
    reasons = (hidden(member, rest) for member in members if step is None)
    return next(filter(None, reasons), None)


@dataclass
class MemoryGaps:
    """What can't be rebuilt of one session's memory. Each reason goes on from "needs"."""

    start: str = ""
    trust: str = ""
    keys: dict[str, str] = field(default_factory=dict)  # facts kept under a key that is not known


class Needs:
    """Finds what one call's expressions need, and can't have."""

    def __init__(
        self,
        policy: Policy,
        tool: ToolPolicy,
        who: Identity,
        memory: Memory,
        gaps: MemoryGaps,
        unavailable: Collection[str],
        **variables: Any,
    ) -> None:
        """`variables` are `args`, `context` and perhaps `result`, as far as they are known."""
        self._policy, self._tool, self._who = policy, tool, who
        self._memory, self._gaps, self._unavailable = memory, gaps, unavailable
        self._variables = variables

    def missing(self, *expressions: object) -> str | None:
        """The first thing, as words that go on from "needs"."""
        real = (one for one in expressions if isinstance(one, Expression))
        return next(filter(None, map(self._missing, real)), None)

    def passes_masks_on(self, expression: Expression) -> bool:
        """Whether it only picks out a value, in which any mask will still be seen."""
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
            if why := hidden(self._variables.get(str(variable)), tuple(fields)):
                return f"`{_spelt((variable, *fields))}`, which {why}"
        if not expression.host_calls and "session" not in expression.reads:
            return None
        # Evaluated, because what it asks of the memory depends on the values.
        watched = _Watched(self._memory, self._gaps, paths)
        with contextlib.suppress(RuleError):
            expression.evaluate(self._values(expression, watched))
        return watched.missing

    def _values(self, expression: Expression, memory: Memory) -> Values:
        args, result = self._variables["args"], self._variables.get("result")
        shape = self._tool.arguments.shape
        return Values(self._policy, self._who, memory, expression.reads, args, result, shape)


class _Watched:
    def __init__(self, memory: Memory, gaps: MemoryGaps, paths: Collection[Path]) -> None:
        self._memory, self._gaps, self._paths = memory, gaps, paths
        self.missing: str | None = None

    def fact(self, name: str, key: Key) -> tuple[Any, ...]:
        found = self._memory.fact(name, key)
        self._note(self._gaps.keys.get(name) or ("" if found else self._gaps.start))
        for path in self._paths:
            if found and path[:2] == ("fact", name) and (why := hidden(found[0], path[2:])):
                self._note(f"the fact `{_spelt(path[1:])}`, which {why}")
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


def _spelt(path: Path) -> str:
    return ".".join(step or "*" for step in path if step != _PRESENCE)


def _root(expression: Expression) -> Node:
    return tree.decode(expression.program.serialize())


_known_paths: dict[str, tuple[Path, ...]] = {}


def _paths_of(expression: Expression) -> tuple[Path, ...]:
    if expression.text not in _known_paths:
        _known_paths[expression.text] = tuple(dict.fromkeys(_paths(_root(expression))))
    return _known_paths[expression.text]


def _paths(node: Node) -> Iterator[Path]:
    path, others = _chain(node)
    if path:
        yield path
    for other in others:
        yield from _paths(other)


def _chain(node: Node) -> tuple[Path | None, list[Node]]:
    """The path that this node reads, if it is one, and its other nodes."""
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
