"""Step 6: reserve the spend and record the decision, in the transaction that decided."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.base.masking import Masker
from gateway.base.running import Runner
from gateway.pipeline import budgets
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.memory import SessionMemory
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.memory import Key
from gateway.policy.values import Identity
from gateway.store import Store
from gateway.store.effects import Running


@dataclass(slots=True)
class Admitted:
    """A call whose decision is committed and whose spend is reserved."""

    id: str
    policy: Policy
    tool: ToolPolicy
    identity: Identity
    runner: Runner
    frozen: Frozen
    memory: SessionMemory
    digest: str
    masker: Masker
    holds: Sequence[budgets.Hold]
    origin: str  # its idempotency key
    expected: bool  # somebody may come back for its result
    tracked: bool  # it has a row in `running`
    rule: str | None = None
    approver: str | None = None
    replay_key: str | None = None
    preface: str = ""
    question: str = ""


def admit(
    store: Store, id: str, call: Assessment, standing: Standing, runner: Runner, expected: bool
) -> tuple[Admitted, dict[str, Any]]:
    """The call, and the fields that admitting it adds to its decision."""
    policy, who, holds = call.policy, call.identity, standing.holds
    tool, frozen = call.tool, call.frozen
    assert tool is not None and frozen is not None
    owner, origin, digest = store.liveness.own_name(), standing.origin or id, call.digest
    masker = tool.masker.knowing(frozen.json)
    fields: dict[str, Any] = {"isolation": runner.isolation, "owner": owner}
    if holds:
        budgets.reserve(store, holds, masker, who)
        fields["spend"] = budgets.spend_field(holds, [hold.charge.amount for hold in holds])
    if standing.calls_made is not None:
        made, limit = Decimal(int(standing.calls_made) + 1), Decimal(policy.file.limits.calls or 0)
        store.counters.put(budgets.calls_counter(policy.name, who.root), made, limit, "", None)
    tracked = expected or tool.in_order or bool(holds)
    if tracked:
        work = (policy.name, who.session, tool.name, tool.effect, digest, origin)
        at_stake = (budgets.held_text(holds), who.root, _memory_at_stake(store, id, call))
        deadline = store.true_time() + tool.entry.timeout
        store.effects.start(Running(id, owner, *work, deadline, *at_stake))
    checked = (id, policy, tool, who, runner, frozen, call.memory, digest, masker, holds)
    return Admitted(*checked, origin, expected, tracked), fields


def _memory_at_stake(store: Store, id: str, call: Assessment) -> str:
    """Whoever settles it after a crash may have neither its policy nor its arguments."""
    tool = call.tool
    assert tool is not None and call.frozen is not None
    if not (tool.remember or tool.name in call.policy.counted):
        return "{}"
    stake: dict[str, Any] = {"facts": [memo.fact for memo in tool.remember if not memo.once]}
    if tool.name in call.policy.counted:
        keys = counted_under(call.policy, tool.name, call.frozen.json)
        stake["counts"] = store.keys.seal(keys, f"counts {id}").hex()
    return dump_text(stake)


def counted_under(policy: Policy, tool: str, args: dict[str, Any]) -> list[Key]:
    return [(), *((name, args.get(name)) for name in policy.counted[tool])]
