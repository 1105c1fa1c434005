"""What a session learns from a call that has run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.pipeline.admission import Admitted
from gateway.pipeline.ending import Ending, warn
from gateway.pipeline.engine import Engine
from gateway.policy import afterwards, trust
from gateway.policy.values import Values, parsed_result


def lessons(
    engine: Engine, call: Admitted, ending: Ending, values: Values, result: Any, told: str
) -> list[Callable[[], None]]:
    """The writes to make, in the transaction that records the outcome."""
    policy, tool, memory, args = call.policy, call.tool, call.memory, call.frozen.json
    writes: list[Callable[[], None]] = []
    # Kept under any policy, since a later one may ask.
    if ending.taints and call.identity.root not in engine.tainted:
        writes.append(memory.taint)
    if tool.remember and (ending.succeeded or (tool.effect != "read" and not ending.released)):
        for change in afterwards.fact_changes(tool, values, succeeded=ending.succeeded):
            if change.trouble:
                warn(call, f"the fact `{change.name}` can't be remembered, as {change.trouble}.")
            writes.append(partial(memory.change, change))
    if ending.succeeded and tool.name in policy.counted:
        keys = [(name, args.get(name)) for name in policy.counted[tool.name]]
        writes += [partial(memory.count, tool.name, key) for key in ((), *keys)]
    if policy.follows_data and ending.taints:
        source = f"the result of `{tool.name}` (call {call.id[-8:]})"
        text = "\n".join(trust.leaves(parsed_result(result))) or told
        writes.append(partial(memory.trace, source, text))
    elif policy.follows_data and ending.succeeded and tool.trusted and not ending.withheld:
        findings = trust.own_findings(parsed_result(result), args)
        writes.append(partial(memory.trust_findings, findings))
    return writes
