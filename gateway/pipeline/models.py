"""Model usage, charged to the budgets that meter it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gateway.base.errors import LimitReached
from gateway.base.jsonvalue import canonical
from gateway.base.units import amount_text
from gateway.pipeline import budgets
from gateway.pipeline.engine import Engine
from gateway.pipeline.memory import SessionMemory
from gateway.pipeline.messages import ModelUse
from gateway.policy import decide
from gateway.policy.decide import Identity, Refusal
from gateway.policy.model import Price
from gateway.store.effects import Running
from gateway.store.log import new_id

_LONGEST_REQUEST = 3600.0


class Hold(NamedTuple):
    """The worst case of one model request, reserved."""

    id: str
    model: str
    amount: Decimal
    holds: Sequence[budgets.Hold]


class ModelSpend:
    def __init__(self, engine: Engine, identity: Identity) -> None:
        self._engine, self._store, self._identity = engine, engine.store, identity

    @property
    def prices(self) -> Mapping[str, Price]:
        return self._engine.current().policy.file.prices

    @property
    def capped(self) -> bool:
        return bool(self._engine.current().policy.model_meters)

    def left(self) -> Decimal | None:
        holds = self._look_up(self._charges(Decimal(0)))
        return min((hold.left for hold in holds), default=None)

    def reserve(self, model: str, worst_case: Decimal) -> Hold:
        """Raises LimitReached if some model budget can't cover it."""
        store, id, charges = self._store, new_id(), self._charges(worst_case)
        if not charges:
            return Hold(id, model, worst_case, ())
        store.catch_up()
        owner, session = store.liveness.own_name(), self._identity.session
        with store.transaction():
            holds = self._look_up(charges)
            try:
                budgets.check(holds)
            except Refusal as refusal:
                message = f"The next model request can't be afforded. {refusal.reason}"
                raise LimitReached(message, refusal.rule) from None
            budgets.reserve(store, holds, self._engine.latest.masker, self._identity)
            work = (self._engine.name, session, decide.printable(model), "model", id, id)
            deadline = store.true_time() + _LONGEST_REQUEST
            store.effects.start(Running(id, owner, *work, deadline, budgets.held_text(holds)))
        return Hold(id, model, worst_case, holds)

    def settle(self, hold: Hold, use: ModelUse | None) -> None:
        """With no usage to go by, the worst case stays charged."""
        known = use is not None and use.cost is not None
        cost = use.cost if use and known else hold.amount if hold.holds else None

        def write() -> None:
            self._end(hold, cost or Decimal(0))
            if use is not None:
                self._note_charged(use)
            self._record(use.model if use else hold.model, use, cost, estimated=not known)

        self._store.write_eventually(write)

    def release(self, hold: Hold) -> None:
        if hold.holds:
            self._store.write_eventually(lambda: self._end(hold, Decimal(0)))

    def charge(self, use: ModelUse) -> LimitReached | None:
        """Charge a response once. Returns the error to raise if a budget is now used up."""
        try:
            charges = self._charges(use.cost or Decimal(0))
        except LimitReached as error:
            return error

        def write() -> None:
            if not self.is_charged(use.fingerprint):
                holds, masker = self._look_up(charges), self._engine.latest.masker
                budgets.reserve(self._store, holds, masker, self._identity)
                self._note_charged(use)
                self._record(use.model, use, use.cost, estimated=False)

        self._store.write_eventually(write, self._key(use.fingerprint))
        return self._used_up(charges, free=not use.cost)

    def is_charged(self, fingerprint: str) -> bool:
        return self._store.effects.recall(self._key(fingerprint)) is not None

    def check(self) -> None:
        """Before a request whose cost can't be reserved. Raises LimitReached if nothing is left."""
        if error := self._used_up(self._charges(Decimal(0)), free=False):
            raise error

    def _used_up(self, charges: Sequence[decide.Charge], *, free: bool) -> LimitReached | None:
        for hold in self._look_up(charges):
            limit, name = hold.charge.limit, hold.charge.meter.budget
            if hold.used > limit or (hold.used == limit and not free):
                message = f"The budget `{name}` of {amount_text(limit)} US dollars is used up."
                return LimitReached(message, f"budgets.{name}")
        return None

    def _charges(self, amount: Decimal) -> tuple[decide.Charge, ...]:
        try:
            policy, who = self._engine.current().policy, self._identity
            memory = SessionMemory(self._store, policy.name, who.root)
            return decide.model_charges(policy, who, memory, amount)
        except Refusal as refusal:
            raise LimitReached(refusal.reason, refusal.rule) from None

    def _look_up(self, charges: Sequence[decide.Charge]) -> list[budgets.Hold]:
        return budgets.look_up(self._store, self._engine.latest, self._identity, charges)

    def _end(self, hold: Hold, cost: Decimal) -> None:
        if hold.holds and self._store.effects.stop(hold.id):
            budgets.settle(self._store, hold.holds, [cost] * len(hold.holds))

    def _key(self, fingerprint: str) -> str:
        return self._store.keys.digest(canonical(["model", self._engine.name, fingerprint]))

    def _note_charged(self, use: ModelUse) -> None:
        key = self._key(use.fingerprint)
        self._store.effects.expect(key, key)
        self._store.effects.remember(key, True)

    def _record(
        self, model: str, use: ModelUse | None, cost: Decimal | None, *, estimated: bool
    ) -> None:
        fields: dict[str, Any] = {
            "policy": self._engine.name,
            "session": self._identity.session,
            "principal": self._identity.principal,
            "model": decide.printable(model),
            "tokens": dict(use.tokens) if use else {},
            "cost": None if cost is None else amount_text(cost),
        }
        if estimated and cost is not None:
            fields["estimated"] = True
        self._store.log.append("model", None, fields)
