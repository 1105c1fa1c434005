"""The functions through which rules read what happened earlier in a session."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten, suggest
from gateway.policy import trust
from gateway.policy.cel.compiler import Expression, Unmet
from gateway.policy.library import RuleFunction
from gateway.policy.library.inputs import evaluating
from gateway.policy.model import ToolEntry
from gateway.tooling.shape import Shape

NAMES = frozenset({"fact", "known", "history", "trusted"})

Key = tuple[Any, ...]  # empty, or one value


class Memory(Protocol):
    def fact(self, name: str, key: Key) -> tuple[Any, ...]:
        """Return a tuple with the fact's value, or an empty tuple if the fact is not known."""

    def history(self, tool: str, argument_and_value: Key) -> int: ...

    def unknowns(self, tool: str, argument_and_value: Key) -> int:
        """Count the matching calls with status `unknown`, which may have succeeded."""

    def tainted(self) -> bool: ...

    def now(self) -> float: ...

    def trusted(self, value: Any) -> bool: ...


def memory_functions(suppliers: Mapping[str, Sequence[str]]) -> Iterator[RuleFunction]:
    """Yield the memory functions. `suppliers` names, for each fact, the tools that look it up."""

    def fact(name: str, *key: Any) -> Any:
        for value in evaluating.values.memory.fact(name, key):
            return value
        which = "".join(f" {shorten(dump_text(part), 80)}" for part in key)
        tools = " or ".join(f"`{tool}`" for tool in suppliers[name])
        raise Unmet(f"The {name}{which} is not known in this session. Call {tools} first.")

    def known(name: str, *key: Any) -> bool:
        return bool(evaluating.values.memory.fact(name, key))

    def history(tool: str, *argument_and_value: Any) -> Any:
        values = evaluating.values
        unknowns = values.memory.unknowns(tool, argument_and_value)
        values.met_unknowns |= unknowns > 0
        return values.memory.history(tool, argument_and_value) + unknowns * values.counts_unknowns

    def trusted(value: Any) -> bool:
        values = evaluating.values
        if keys := set(trust.keys(value)):
            value = [value, sorted(keys.intersection(trust.keys(values.args, values.shape)))]
        return bool(values.memory.trusted(value))

    for parameters in (("string",), ("string", "any")):
        yield RuleFunction("fact", parameters, "any", fact)
        yield RuleFunction("known", parameters, "boolean", known)
    yield RuleFunction("history", ("string",), "integer", history)
    yield RuleFunction("history", ("string", "string", "any"), "integer", history)
    yield RuleFunction("trusted", ("any",), "boolean", trusted)


def reads_own_updates(tool: str, facts: Collection[str], expressions: Iterable[Expression]) -> bool:
    """Return whether the expressions read this tool's own history, or a fact that the tool sets."""
    return any(
        literals[0] == tool if name == "history" else literals[0] in facts
        for expression in expressions
        for name, literals in expression.host_calls
        if name in ("history", "fact", "known")
    )


def suppliers_of(
    entries: Mapping[str, ToolEntry], aliases: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return, for each fact, the tools that a model is told to call to learn the fact.

    Tools that only read are preferred, so that the model is not told to make a change.
    """
    found: dict[str, dict[str, bool]] = {}
    for tool, entry in entries.items():
        for remembered in entry.remember:
            found.setdefault(remembered.fact, {})[aliases[tool]] = entry.effect == "read"
    return {
        fact: [tool for tool, is_read in tools.items() if is_read] or list(tools)
        for fact, tools in found.items()
    }


def call_fault(
    name: str,
    literals: Sequence[Any],
    entries: Mapping[str, ToolEntry],
    shapes: Mapping[str, Shape],
) -> tuple[str, str] | None:
    """Return what is wrong with this call of a memory function and the fix, or None."""
    if name == "trusted":
        return None
    named = literals[: 2 if name == "history" else 1]
    if not all(isinstance(literal, str) for literal in named):
        return f"`{name}` needs its names written out.", "Put each in quotes."
    if name == "history":
        tool, shape = named[0], shapes.get(named[0])
        if tool not in entries:
            return f"The policy has no tool `{tool}`.", suggest(tool, entries)
        if named[1:] and shape and not shape.invites_others and named[1] not in shape.fields:
            return f"`{tool}` has no argument `{named[1]}`.", suggest(named[1], shape.fields)
        return None
    stated = [remembered for entry in entries.values() for remembered in entry.remember]
    keyed = {one.key is not None for one in stated if one.fact == named[0]}
    if not keyed:
        facts = {one.fact for one in stated}
        fix = suggest(named[0], facts) if facts else "Add `remember` to the tool that finds it."
        return f"No tool remembers `{named[0]}`.", fix
    if keyed != {len(literals) == 2}:
        fix = "Use a key wherever it is remembered or read, or nowhere."
        return f"`{named[0]}` is used both with and without a key.", fix
    return None
