"""What a session learns from a call that has run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.pipeline import wording
from gateway.pipeline.admission import Admitted, counted_under
from gateway.pipeline.assessment import Assessment
from gateway.pipeline.ending import Ending, warn
from gateway.pipeline.engine import Engine
from gateway.pipeline.memory import SessionMemory
from gateway.pipeline.messages import Result
from gateway.policy import afterwards, trust
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.values import Values, parsed_result


def lessons(
    engine: Engine, call: Admitted, ending: Ending, values: Values, result: Any, told: str
) -> list[Callable[[], object]]:
    """The writes to make, in the transaction that records the outcome."""
    policy, tool, memory, args = call.policy, call.tool, call.memory, call.frozen.json
    writes: list[Callable[[], object]] = []
    may_have_changed = tool.effect != "read" and not ending.released
    given = trust.supplied(args, tool.arguments.shape) if policy.follows_data else set()
    if given and may_have_changed:
        writes.append(partial(memory.plant, given))
    # Kept under any policy, since a later one may ask.
    if ending.taints and call.identity.root not in engine.tainted:
        writes.append(memory.taint)
    if tool.remember and (ending.succeeded or may_have_changed):
        keep = memory.observe if tool.effect == "read" else memory.change
        for change in afterwards.fact_changes(tool, values, succeeded=ending.succeeded):
            if change.trouble:
                warn(call, f"the fact `{change.name}` can't be remembered, as {change.trouble}.")
            writes.append(partial(keep, change))
    if tool.name in policy.counted and (ending.succeeded or ending.status == "unknown"):
        writes.append(partial(_count, memory, policy, tool, args, ending.succeeded))
    if _leaves_a_mark(policy, tool):
        writes.append(partial(memory.note_call, call.id))
    if policy.follows_data and ending.taints:
        source = f"the result of `{tool.name}` (call {call.id[-8:]})"
        text = "\n".join(trust.leaves(parsed_result(result))) or told
        writes.append(partial(memory.trace, source, text))
    elif policy.follows_data and ending.succeeded and tool.trusted and not ending.withheld:
        findings = trust.own_findings(parsed_result(result), given, memory.trusted)
        writes.append(partial(memory.trust_findings, findings))
    return writes


def receive(engine: Engine, root: str, call: Assessment, result: Result) -> None:
    """Inside a transaction. A session that gets the result of another's call has had it too."""
    policy, memory = call.policy, SessionMemory(engine.store, engine.name, root)
    tool = policy.tools.get(result.tool)
    if not (tool and tool.trusted and result.ok):
        memory.taint()
    if tool is None:
        return
    if tool.effect == "irreversible" and result.ok:
        engine.store.effects.mark(root, call.digest, "succeeded")
    if not (_leaves_a_mark(policy, tool) and memory.note_call(result.id)):
        return
    if result.status in ("ok", "unknown") and tool.name in policy.counted:
        args = call.frozen.json if call.frozen else call.sent or {}
        _count(memory, policy, tool, args, result.ok)
    # A stored result is of any age, so it sets no fact.
    for memo in tool.remember if tool.effect != "read" else ():
        memory.change(afterwards.FactChange(memo.fact, None, (), memo.once, None))


def held_back(result: Result, *, is_read: bool) -> Result:
    """For a result whose taint is not stored yet: another process would judge the session clean."""
    status = "denied" if is_read and result.ok else result.status
    content = wording.withheld(status, "The store can't be written at the moment.")
    return result._replace(status=status, content=content, value=None, rule="store")


def _leaves_a_mark(policy: Policy, tool: ToolPolicy) -> bool:
    return tool.name in policy.counted or (bool(tool.remember) and tool.effect != "read")


def _count(
    memory: SessionMemory, policy: Policy, tool: ToolPolicy, args: dict[str, Any], succeeded: bool
) -> None:
    for key in counted_under(policy, tool.name, args):
        memory.count(tool.name, key, succeeded=succeeded)
