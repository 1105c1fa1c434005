"""Which running calls, in any process, must end before a call is decided."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.core.types import Call, Running, ToolTraits


def blockers(call: Call, tool: ToolTraits, running: Sequence[Running]) -> list[Running]:
    # The call of a missing process may be about to end `unknown`, which changes this decision.
    return [
        other for other in running if other.process == "missing" or _must_follow(call, tool, other)
    ]


def _must_follow(call: Call, tool: ToolTraits, other: Running) -> bool:
    if other.call.root != call.maker.root or other.waits_for_us:
        return False
    if not tool.ordered or other.call.effect == "model":
        return False
    if other.call.effect == "read" and not (other.tool and other.tool.exclusive):
        return False
    if other.tool and not other.tool.ordered:
        # A client's tool may be the sub-agent that makes this call, so wait only for its facts.
        return tool.reads_memory and other.tool.sets_facts
    if other.call.session == call.maker.session and not call.is_nested:
        return True
    if other.is_identical and tool.effect == "irreversible":
        return True
    # What is left is a call of a parent, child or sibling session. It matters only through the
    # memory that they share. Two sub-agents that waited for any sibling would wait for each other.
    changes_memory = other.tool is not None and (other.tool.sets_facts or other.tool.is_counted)
    needs_memory = tool.reads_memory or tool.effect == "read"
    return needs_memory and (changes_memory or not call.is_nested)
