"""How a session's memory changes when a call ends, is replayed to it, or is abandoned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.core.settle import CallOutcome
from gateway.core.types import Result, StoredCall
from gateway.policy import evaluate, trust
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.evaluate import FactChange
from gateway.policy.memory import Key
from gateway.policy.values import Values, parsed_result
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.memory import SessionMemory, counts_at_stake
from gateway.store import Store


def after_call(
    call: Evaluation,
    result: Result,
    outcome: CallOutcome,
    values: Values,
    returned: Any,
    is_tainted: bool,
    warn: Callable[[str], None],
) -> list[Callable[[], object]]:
    """Return the updates to make in the transaction that records the outcome."""
    policy, tool, memory, args = call.policy, call.tool, call.memory, values.args
    assert tool is not None
    updates: list[Callable[[], object]] = []
    may_have_changed = tool.effect != "read" and not outcome.changed_nothing
    given = trust.supplied(args, tool.arguments.shape) if policy.follows_data else set()
    if given and may_have_changed:
        updates.append(partial(memory.distrust, given))
    # Taint is stored under any policy, since a later policy may ask about it.
    if outcome.taints and not is_tainted:
        updates.append(memory.taint)
    if tool.remember and (outcome.succeeded or may_have_changed):
        keep = memory.observe if tool.effect == "read" else memory.change
        for change in evaluate.fact_changes(tool, values, succeeded=outcome.succeeded):
            if change.trouble:
                warn(f"the fact `{change.name}` can't be remembered, as {change.trouble}.")
            updates.append(partial(keep, change))
    if tool.name in policy.counted and (outcome.succeeded or outcome.status == "unknown"):
        updates.append(partial(_count, memory, policy, tool, args, outcome.succeeded))
    if _changes_memory(policy, tool):
        updates.append(partial(memory.note_call, result.id))
    if policy.follows_data and outcome.taints:
        source = f"the result of `{tool.name}` (call {result.id[-8:]})"
        text = "\n".join(trust.leaves(parsed_result(returned))) or result.content
        updates.append(partial(memory.add_untrusted_text, source, text))
    elif policy.follows_data and outcome.succeeded and tool.trusted and not outcome.withheld:
        findings = trust.own_findings(parsed_result(returned), given, memory.trusted)
        updates.append(partial(memory.trust_findings, findings))
    return updates


def receive(
    store: Store,
    call: Evaluation,
    stored: StoredCall,
    result: Result,
    args: Mapping[str, Any] | None,
) -> None:
    """Apply a replayed result's taint and history to the session that receives it."""
    policy, memory = call.policy, call.memory
    tool = policy.tools.get(result.tool)
    if not (tool and tool.trusted and result.ok):
        memory.taint()
    if tool is None:
        return
    if tool.effect == "irreversible" and result.ok:
        store.calls.set_mark(call.identity.root, stored.digest or call.digest(), "succeeded")
    if not (_changes_memory(policy, tool) and memory.note_call(result.id)):
        return
    if result.status in ("ok", "unknown") and tool.name in policy.counted:
        _count(memory, policy, tool, args or call.sent or {}, result.ok)
    # A stored result may be of any age, so it sets no fact.
    for memo in tool.remember if tool.effect != "read" else ():
        memory.change(FactChange(memo.fact, None, (), memo.once, None))


def at_stake(store: Store, id: str, call: Evaluation) -> str:
    """Describe what the call may change, for a process that has neither its policy nor its args."""
    policy, tool = call.policy, call.tool
    assert tool is not None
    if not (tool.remember or tool.name in policy.counted):
        return "{}"
    stake: dict[str, Any] = {"facts": [memo.fact for memo in tool.remember if not memo.once]}
    if tool.name in policy.counted:
        keys = _history_keys(policy, tool, call.result.args)
        stake["counts"] = store.keys.seal(keys, f"counts {id}").hex()
    return dump_text(stake)


def forget_at_stake(store: Store, call: StoredCall, stake: Mapping[str, Any]) -> None:
    """An abandoned call may have changed its facts, and counts in `history` as `unknown`."""
    memory = SessionMemory(store, call.policy, call.root)
    for fact in stake.get("facts", ()):
        memory.change(FactChange(fact, None, (), False, None))
    if "counts" in stake and memory.note_call(call.id):
        for key in counts_at_stake(store, call):
            memory.count(call.tool, key, succeeded=False)


def _changes_memory(policy: Policy, tool: ToolPolicy) -> bool:
    return tool.name in policy.counted or (bool(tool.remember) and tool.effect != "read")


def _history_keys(policy: Policy, tool: ToolPolicy, args: Mapping[str, Any]) -> list[Key]:
    return [(), *((name, args.get(name)) for name in policy.counted[tool.name])]


def _count(
    memory: SessionMemory,
    policy: Policy,
    tool: ToolPolicy,
    args: Mapping[str, Any],
    succeeded: bool,
) -> None:
    for key in _history_keys(policy, tool, args):
        memory.count(tool.name, key, succeeded=succeeded)
