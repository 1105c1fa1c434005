"""Random histories of calls, through both drivers and on both stores, against one simple model.

Every move that the store makes is noted, and together they must be the core's transition tables.
"""

import asyncio
import itertools
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gateway import Gateway, ToolError
from gateway.core import states
from gateway.runtime import recovery, writer
from tests.support import logged_calls, policy

pytestmark = [pytest.mark.both_stores, pytest.mark.slow]

CAP = 20
POLICY = policy(
    {
        "pay": {
            "effect": "irreversible",
            "rules": [{"allow": "args.amount <= 2"}, {"deny": "args.amount > 4"}],
            "spend": {"money": "args.amount"},
            "breaker": "none",
        }
    },
    budgets={"money": {"limit": CAP, "per": "month"}},
)

amounts = st.integers(1, 5)
sessions = st.sampled_from(["a", "b"])
behaviours = st.sampled_from(["works", "works", "declines", "drops", "dies"])
styles = st.sampled_from(["sync", "async"])


class Calls(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store = store
        self.effects, self.gateway, self.call_ids = [], None, itertools.count()
        self.restart()
        # The model.
        self.used, self.expected_effects, self.statuses = 0, [], {}
        self.succeeded, self.rejected, self.unknown = set(), set(), set()
        self.finished, self.parked = [], None

    def teardown(self):
        self.gateway.close()

    def pay(self, amount: int):
        if self.behaviour == "declines":
            raise ToolError("Declined.")
        self.effects.append(amount)
        if self.behaviour == "drops":
            raise ConnectionError
        if self.behaviour == "dies":  # as another process would, once this one looks dead
            store = self.gateway._runtime.store
            with store.transaction():
                writer.abandon(store, store.calls.running()[0].id)

    def send(self, style, session, method, *args, **options):
        opened = self.gateway.session(id=session)
        if style == "sync":
            result = getattr(opened, method)(*args, **options)
        else:
            result = asyncio.run(getattr(opened, f"a{method}")(*args, **options))
        self.statuses[result.id] = result.status
        return result

    def verdict(self, session, amount):
        if amount > 4:
            return "denied"
        if self.used + amount > CAP:
            return "over_budget"
        if amount > 2 or (session, amount) in self.succeeded or amount in self.unknown:
            return "rejected" if (session, amount) in self.rejected else "ask"
        return "allow"

    def conclude(self, verdict, session, amount, approves):
        if verdict == "ask" and not approves:
            self.rejected.add((session, amount))
            return "rejected"
        if verdict not in ("ask", "allow"):
            return verdict
        if self.behaviour == "declines":
            return "error"
        self.used += amount
        self.expected_effects.append(amount)
        if self.behaviour in ("drops", "dies"):
            self.unknown.add(amount)
            return "unknown"
        self.unknown.discard(amount)
        self.succeeded.add((session, amount))
        return "ok"

    @rule()
    def restart(self):
        if self.gateway:
            self.gateway.close()
        self.gateway = Gateway(
            POLICY, tools=[self.pay], store=self.store, approver=lambda _: self.approves
        )

    @rule(style=styles, session=sessions, amount=amounts, does=behaviours, approves=st.booleans())
    def call(self, style, session, amount, does, approves):
        if self.parked and self.parked[2] == amount:
            return
        self.behaviour, self.approves = does, approves
        verdict, call_id = self.verdict(session, amount), str(next(self.call_ids))
        checked = self.gateway.session(id=session).check("pay", {"amount": amount})
        assert checked.verdict == (verdict if verdict in ("allow", "ask") else "deny")
        result = self.send(style, session, "call", "pay", {"amount": amount}, call_id=call_id)
        assert result.status == self.conclude(verdict, session, amount, approves)
        self.finished.append((session, amount, call_id, result))

    @precondition(lambda self: self.finished)
    @rule(style=styles, data=st.data())
    def send_again(self, style, data):
        session, amount, call_id, result = self.finished[
            data.draw(st.integers(0, 99)) % len(self.finished)
        ]
        assert (
            self.send(style, session, "call", "pay", {"amount": amount}, call_id=call_id) == result
        )

    @precondition(lambda self: not self.parked)
    @rule(style=styles, session=sessions, amount=amounts)
    def park(self, style, session, amount):
        if self.verdict(session, amount) == "ask":
            result = self.send(style, session, "call", "pay", {"amount": amount}, wait=False)
            assert result.status == "pending"
            self.parked = (result.id, session, amount)

    @precondition(lambda self: self.parked)
    @rule(style=styles, does=behaviours, approves=st.booleans())
    def answer_and_resume(self, style, does, approves):
        (id, session, amount), self.parked, self.behaviour = self.parked, None, does
        (self.gateway.approvals.approve if approves else self.gateway.approvals.reject)(id)
        verdict = self.verdict(session, amount) if approves else "ask"
        result = self.send(style, session, "resume", id)
        assert result.status == self.conclude(verdict, session, amount, approves)
        assert self.send(style, session, "resume", id) == result

    @precondition(lambda self: self.parked)
    @rule(style=styles, is_approved=st.booleans())
    def let_it_expire(self, style, is_approved):
        (id, session, _), self.parked = self.parked, None
        if is_approved:
            self.gateway.approvals.approve(id)
        assert recovery.end_overdue_requests(self.gateway._runtime.store, time.time() + 7200) == 1
        assert self.send(style, session, "resume", id).status == "expired"

    @precondition(lambda self: self.parked and self.verdict(*self.parked[1:]) == "ask")
    @rule(style=styles)
    def approve_and_withdraw_the_approver(self, style):
        id, session, _ = self.parked
        self.gateway.approvals.approve(id, by="ann", verified=True)
        self.gateway.approvals.withdraw("ann", by="bob")
        assert self.send(style, session, "resume", id, wait=False).status == "pending"
        assert self.gateway.approvals.is_open(id)

    @rule(session=sessions)
    def new_turn(self, session):
        self.gateway.session(id=session).new_turn()
        self.rejected = {pair for pair in self.rejected if pair[0] != session}

    @invariant()
    def the_world_and_the_log_agree_with_the_model(self):
        assert self.effects == self.expected_effects
        assert sum(self.effects) <= CAP
        assert {call["id"]: call["status"] for call in logged_calls(self.store)} == self.statuses


def test_random_histories_follow_the_model_and_make_every_legal_move(store_path, monkeypatch):
    moves, numbers = set(), itertools.count()

    def note_move(old, new):
        states.check_move(old, new)
        moves.add((type(old), old, new))

    def machine():
        store = f"{store_path}_{next(numbers)}"
        return Calls(Path(store) if isinstance(store_path, Path) else store)

    for module in ("calls", "requests"):
        monkeypatch.setattr(f"gateway.store.{module}.check_move", note_move)
    examples = 30 if isinstance(store_path, Path) else 12
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=40)
    )
    tables = (states.CALL_MOVES, states.REQUEST_MOVES)
    assert moves == {
        (type(old), old, new) for table in tables for old in table for new in table[old]
    }
