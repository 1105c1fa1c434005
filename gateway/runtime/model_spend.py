"""Model usage, charged to the budgets that meter it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from gateway.base.errors import LimitReached, StoreError
from gateway.base.jsonvalue import canonical
from gateway.base.units import amount_text
from gateway.core import wording
from gateway.core.budgets import ZERO, adjustments, left_of, over_budget
from gateway.core.identity import Identity
from gateway.core.refusals import SESSION_ENDED
from gateway.core.states import CallState
from gateway.core.types import Budget, StoredCall
from gateway.policy import evaluate
from gateway.policy.evaluate import Charge, PolicyRefusal
from gateway.policy.model import Price
from gateway.runtime import budgets, records
from gateway.runtime.memory import SessionMemory
from gateway.runtime.messages import ModelUse
from gateway.runtime.runtime import Runtime
from gateway.store.calls import StateChanged
from gateway.store.log import new_id


class Reservation(NamedTuple):
    """The worst-case cost of one model request, which counts as spent until it is settled."""

    id: str
    model: str
    amount: Decimal
    budgets: Sequence[Budget]


class ModelSpend:
    """One session's model budgets. Its methods may block on the store."""

    def __init__(self, runtime: Runtime, identity: Identity) -> None:
        self._runtime, self._store, self._identity = runtime, runtime.store, identity

    @property
    def prices(self) -> Mapping[str, Price]:
        return self._runtime.current_policy().file.prices

    @property
    def capped(self) -> bool:
        return bool(self._runtime.current_policy().model_meters)

    def left(self) -> Decimal | None:
        return min(map(left_of, self._look_up(self._charges(ZERO))), default=None)

    def reserve(self, model: str, worst_case: Decimal) -> Reservation:
        """Raises LimitReached if some model budget can't cover the worst case."""
        store, id, charges = self._store, new_id(), self._charges(worst_case)
        if not charges:
            return Reservation(id, model, worst_case, ())
        store.retry_queue.flush()
        names = (self._runtime.name, self._identity.session, "", "", evaluate.printable(model))
        row = StoredCall(id, CallState.RUNNING, *names, "model", id, "", store.liveness.own_name())
        with store.transaction():
            drawn_on = self._look_up(charges)
            if refusal := over_budget(drawn_on):
                message = f"The next model request can't be afforded. {wording.reason(refusal)}"
                raise LimitReached(message, refusal.rule)
            budgets.reserve(store, drawn_on)
            store.calls.move(CallState.NEW, row._replace(reserved=budgets.reserved_text(drawn_on)))
        return Reservation(id, model, worst_case, drawn_on)

    def settle(self, reservation: Reservation, use: ModelUse | None) -> None:
        """Charge the real cost. With no usage to go by, the worst case stays charged."""
        known = use is not None and use.cost is not None
        cost = use.cost if use and known else reservation.amount if reservation.budgets else None

        def write() -> None:
            is_first = self._end(reservation, cost or ZERO)
            if use is not None:
                self._store.claims.put(self._key(use.fingerprint), "charged", self._runtime.name)
            if is_first:
                self._record(use.model if use else reservation.model, use, cost, not known)

        self._store.write_eventually(write)

    def release(self, reservation: Reservation) -> None:
        if reservation.budgets:
            self._store.write_eventually(lambda: self._end(reservation, ZERO))

    def charge(self, use: ModelUse) -> LimitReached | None:
        """Charge a response once. Returns the error to raise if a budget is now used up."""
        try:
            charges = self._charges(use.cost or ZERO)
        except LimitReached as error:
            return error

        def write() -> None:
            if not self.is_charged(use.fingerprint):
                budgets.reserve(self._store, self._look_up(charges))
                self._store.claims.put(self._key(use.fingerprint), "charged", self._runtime.name)
                self._record(use.model, use, use.cost, False)

        self._store.write_eventually(write, self._key(use.fingerprint))
        return self._used_up(charges, free=not use.cost)

    def is_charged(self, fingerprint: str) -> bool:
        return self._store.claims.get(self._key(fingerprint)) is not None

    def check(self) -> None:
        """Before a request whose cost can't be reserved: raise LimitReached if nothing is left."""
        if error := self._used_up(self._charges(ZERO), free=False):
            raise error

    def _used_up(self, charges: Sequence[Charge], *, free: bool) -> LimitReached | None:
        for budget in self._look_up(charges):
            if budget.used > budget.limit or (budget.used == budget.limit and not free):
                limit = amount_text(budget.limit)
                message = f"The budget `{budget.name}` of {limit} US dollars is used up."
                return LimitReached(message, f"budgets.{budget.name}")
        return None

    def _charges(self, amount: Decimal) -> tuple[Charge, ...]:
        policy, who = self._runtime.current_policy(), self._identity
        with contextlib.suppress(StoreError):  # reading a budget will report that
            if not self._store.sessions.use(policy.name, who.root, exact=False):
                raise LimitReached(wording.reason(SESSION_ENDED), SESSION_ENDED.rule)
        try:
            memory = SessionMemory(self._store, policy.name, who.root)
            return evaluate.model_charges(policy, who, memory, amount)
        except PolicyRefusal as error:
            raise LimitReached(wording.reason(error.refusal), error.refusal.rule) from None

    def _look_up(self, charges: Sequence[Charge]) -> list[Budget]:
        store, policy = self._store, self._runtime.policy
        return budgets.look_up(store, policy, self._identity, charges, store.now(), policy.masker)

    def _end(self, reservation: Reservation, cost: Decimal) -> bool:
        """Returns false if another process has abandoned and recorded the request already."""
        if reserved := reservation.budgets:
            try:
                self._store.calls.remove(reservation.id, CallState.RUNNING, CallState.FINISHED)
            except StateChanged:
                return False
            budgets.adjust(self._store, adjustments(reserved, [cost] * len(reserved)))
        return True

    def _key(self, fingerprint: str) -> str:
        return self._store.keys.digest(canonical(["model", self._runtime.name, fingerprint]))

    def _record(
        self, model: str, use: ModelUse | None, cost: Decimal | None, estimated: bool
    ) -> None:
        fields = records.about_session(self._runtime.name, self._identity) | {
            "model": evaluate.printable(model),
            "tokens": dict(use.tokens) if use else {},
            "cost": None if cost is None else amount_text(cost),
        }
        if estimated and cost is not None:
            fields["estimated"] = True
        self._store.log.append("model", None, fields)
