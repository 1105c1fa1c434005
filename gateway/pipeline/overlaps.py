"""Which running calls, in any process, must end before another is admitted. In a transaction."""

from __future__ import annotations

from gateway.base.errors import StoreError
from gateway.pipeline import recovery
from gateway.pipeline.assessment import Assessment
from gateway.pipeline.nesting import Nested
from gateway.store import Store
from gateway.store.effects import Running


def still_runs(store: Store, id: str) -> bool:
    """If its process has died, it is settled now."""
    for work in store.effects.related(id, "", "", ""):
        if work.call == id:
            if not recovery.is_orphan(store, work):
                return True
            recovery.settle_orphan(store, work)
            return False
    raise StoreError(f"The store has lost track of the call {id}.")


def must_wait(store: Store, call: Assessment, nested: Nested | None) -> bool:
    """Also notes, in the call, those that it would run beside."""
    tool, who = call.tool, call.identity
    if tool is None or not tool.in_order:
        return False
    busy, within = False, nested.within if nested else ()
    alongside = []
    for work in store.effects.related("", call.policy.name, who.root, call.digest):
        if recovery.is_orphan(store, work):
            recovery.settle_orphan(store, work)
        elif not store.liveness.is_alive(work.owner):
            busy = True  # it may be about to end `unknown`
        elif work.root == who.root and work.call not in within:
            alongside.append(work)
    call.alongside = tuple(sorted(alongside))
    ahead = [work.call for work in alongside if _must_follow(call, work, bool(nested))]
    return bool(nested.may_wait_for(ahead) if nested else ahead) or busy


def _must_follow(call: Assessment, work: Running, nested: bool) -> bool:
    """Whether the call waits for running work that shares its memory."""
    policy, tool, other = call.policy, call.tool, call.policy.tools.get(work.tool)
    if tool is None or not tool.tool.ordered or work.effect == "model":
        return False
    if work.effect == "read" and not (other and other.in_order):
        return False
    if other and not other.tool.ordered:  # a client's tool may be the sub-agent that is calling
        return tool.recalls and bool(other.remember)
    if work.session == call.identity.session and not nested:
        return True
    if work.digest == call.digest and tool.effect == "irreversible":
        return True
    # Two sub-agents that waited for any sibling would each wait for the other.
    marks = other is not None and bool(other.remember or other.name in policy.counted)
    return (tool.recalls or tool.effect == "read") and (marks or not nested)
