"""Makes the writes that the core asks for (core/writes.py), inside the caller's transaction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, assert_never

from gateway.base.jsonvalue import load
from gateway.base.units import amount_text
from gateway.core import settle, wording
from gateway.core import writes as w
from gateway.core.states import FINAL_STATES, CallState
from gateway.core.types import Result, StoredCall
from gateway.runtime import budgets, memory_updates, requests
from gateway.runtime.evaluation import Evaluation
from gateway.store import Store


class Target(NamedTuple):
    """The call that a list of writes is about."""

    row: StoredCall  # as it is to be stored, apart from its state
    result: Result | None = None  # for a move to a final state
    evaluation: Evaluation | None = None  # for all but recovery
    keys: Sequence[tuple[str, str]] = ()  # the replay key's digests, each with its sender's subject
    args: dict[str, Any] | None = None  # what it ran with, if its replay key does not say


def apply(store: Store, writes: Iterable[w.Write], target: Target) -> None:
    """Raises StateChanged if another process has moved the call, before anything is written."""
    row, calls, call = target.row, store.calls, target.evaluation
    for write in writes:
        match write:
            case w.MoveCall():
                _move(store, write, target)
            case w.Reserve():
                budgets.reserve(store, write.budgets)
            case w.Adjust():
                budgets.adjust(store, write.changes)
            case w.CountCall():
                counter = budgets.calls_counter(row.policy, row.root)
                store.counters.put(counter, Decimal(write.made), Decimal(write.limit), "", None)
            case w.ClaimKey():
                for key, subject in target.keys:
                    calls.claim_key(key, subject, write.call)
            case w.ReleaseKeys():
                calls.release_keys(row.id)
            case w.SetMark():
                calls.set_mark(write.scope, row.digest, write.mark, write.note)
            case w.ClearUnknown():
                calls.clear_unknown(write.scope, row.digest)
            case w.OpenRequest():
                assert call is not None
                requests.open_request(store, row.id, call, write)
            case w.CloseRequest():
                store.requests.close(write.request)
            case w.ReceiveResult():
                assert call is not None and target.result is not None
                memory_updates.receive(store, call, write.call, target.result, target.args)
            case w.Abandon():
                abandon(store, write.call.id)
            case _:
                assert_never(write)


def abandon(store: Store, id: str) -> None:
    """Settle and record a running call whose process can't do so, unless somebody has already."""
    call = store.calls.find(id)
    if call is None or call.state is not CallState.RUNNING:
        return
    status, writes = settle.abandon(call)
    content = wording.failure(status, "the gateway stopped while the call was running")
    apply(store, writes, Target(call, Result(id, call.tool, status, content)))
    reserved = budgets.reserved_amounts(call.reserved)
    spend = {budget: amount_text(amount) for (_, budget, _, _), amount in reserved.items()}
    names = store.sessions.user_fields(call.policy, call.session)
    if call.effect == "model":
        fields = {"policy": call.policy, "session": call.session, **names, "model": call.tool}
        cost = next(iter(spend.values()), None)
        store.log.append("model", None, fields | {"cost": cost, "estimated": True})
        return
    if status == "unknown":
        memory_updates.forget_at_stake(store, call, load(call.at_stake))
    fields = {"status": status, "cause": "abandoned", "message": content}
    store.log.append("outcome", id, fields | {"spend": spend, **names})


def _move(store: Store, move: w.MoveCall, target: Target) -> None:
    row, result = target.row, target.result
    if move.new not in FINAL_STATES:
        store.calls.move(move.old, row._replace(state=move.new))
    elif move.keeps_result:
        assert result is not None
        names = (row.policy, row.session, row.root, row.subject, row.tool, row.effect, row.digest)
        store.calls.move(move.old, StoredCall(row.id, move.new, *names, result.status))
        store.calls.save_result(result, target.args)
    else:
        store.calls.remove(row.id, move.old, move.new)
