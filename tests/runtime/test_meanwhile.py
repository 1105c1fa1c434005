"""What changes between a call's steps: the policy, a fact, the store, or who else is running."""

import json
import time
from decimal import Decimal

import pytest
from gateway.runtime.life import CallLife
from gateway.store.effects import Running

from gateway import Gateway, LimitReached, StoreError, Tool, ToolError
from gateway.base.caller import Caller
from gateway.base.running import Outcome
from gateway.runtime import recovery, turn
from gateway.runtime.messages import ModelUse, Observer, ReplayKey, ToolCall, Turn
from tests.runtime.scripted import BUDGET, Script, scripted, spent
from tests.support import policy, records, reply, session_for

DONE = Outcome("returned", "done")
ASK = {"rules": [{"ask": "true"}]}
MODEL = {"budgets": {"model": {"limit": 10, "per": "month", "meters": "model"}}}


def life_of(session, name, args, origin=None):
    conversation = session._session
    return CallLife(conversation.runtime, conversation.identity, name, args, origin)


def fail_to_record(store, monkeypatch):
    def append(*record):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(store.log, "append", append)


def give_up_on_all(store):
    with store.transaction():
        for work in store.calls.running():
            recovery.settle_orphan(store, work)


def waits_for_another(life, monkeypatch):
    monkeypatch.setattr(Caller, "sleep", lambda caller, seconds: caller.cancel())
    return life.live(Caller(), True).rule == "cancelled"


class TestThePolicy:
    @pytest.mark.parametrize("way", ["live", "park"])
    def test_a_changed_file_applies_to_the_next_call(self, tmp_path, way):
        def look():
            pass

        file = tmp_path / "policy.yaml"
        file.write_text(json.dumps(policy({"look": {"effect": "read"}})))
        gateway = Gateway(file, tools=[look])
        life = life_of(gateway.session(), "look", {}, ReplayKey("response", "call"))
        file.write_text(json.dumps(policy({"look": {"effect": "read", **ASK}})))
        life.live(Caller(), False) if way == "live" else life.park()
        assert len(gateway.approvals.list()) == 1

    def test_a_call_that_waited_must_fit_the_new_schema_each_time_it_is_judged(self):
        def send(amount: int):
            pass

        def rules(**more):
            return policy({"send": {"effect": "irreversible", **more}})

        gateway = Gateway(rules(), tools=[send])
        life = life_of(gateway.session(), "send", {"amount": 7}, ReplayKey("response", "call"))
        gateway.approvals.approve(life.park())
        gateway.reload(rules(schema={"properties": {"amount": {"maximum": 5}}}))
        life.park()
        assert life.live(Caller(), False).status == "invalid"

    def test_a_key_does_not_give_a_result_to_a_session_without_the_scope(self):
        principals = {"clerk": {"scopes": ["see"]}}
        session = scripted(Script(DONE, DONE), {"scopes": ["see"]}, principals=principals).session(
            "clerk"
        )
        for origin in (ReplayKey(None, "call", key="key"), ReplayKey("response", "call")):
            assert life_of(session, "work", {}, origin).live(Caller(), True).ok
            assert (
                life_of(session.child([]), "work", {}, origin).live(Caller(), True).rule == "scopes"
            )


def test_a_call_is_judged_and_bound_again_if_a_fact_changes_before_it_is_admitted():
    moves = ["bob"]

    def choose(name: str):
        pass

    def send(to: str):
        return to

    def meddle() -> bool:
        return not moves or session.call("choose", {"name": moves.pop()}).ok

    tools = {
        "choose": {"effect": "read", "remember": [{"fact": "chosen", "value": "args.name"}]},
        "send": {"effect": "write", "bind": {"to": "fact('chosen')"}},
    }
    tools["send"]["rules"] = [{"require": "meddle()"}]
    rules = policy(tools, limits={"function_timeout": "60s"})
    session = Gateway(rules, tools=[choose, send], functions=[meddle]).session()
    session.call("choose", {"name": "ann"})
    assert session.call("send").value == "bob"


class TestTheStore:
    @pytest.mark.parametrize(
        ("entry", "top"),
        [
            ({"effect": "write"}, {}),
            (ASK, {}),
            ({"spend": {"money": 1}}, BUDGET),
            ({}, {"limits": {"calls": 5}}),
        ],
        ids=["write", "ask", "spend", "limit"],
    )
    def test_a_decision_that_cannot_be_recorded_leaves_nothing(self, entry, top, monkeypatch):
        gateway = scripted(Script(), entry, **top)
        session, store = gateway.session(), gateway._runtime.store
        fail_to_record(store, monkeypatch)
        assert session.call("work", wait=False).rule == "store"
        assert (store.calls.running(), gateway.approvals.list(), spent(gateway)) == ([], [], 0)

    def test_a_run_stops_when_it_cannot_be_recorded(self, monkeypatch):
        gateway = scripted(Script())
        session = gateway.session()
        fail_to_record(gateway._runtime.store, monkeypatch)
        with pytest.raises(LimitReached, match="store can't be written"):
            session.handle(reply(("work", {})))
        monkeypatch.undo()

    def test_nothing_starts_while_an_outcome_is_owed(self):
        faults = [StoreError("The disk is full.")]

        def owed():
            for fault in faults:
                raise fault

        gateway = scripted(Script(DONE), **MODEL)
        session = gateway.session()
        gateway._runtime.store.write_eventually(owed)
        assert session.call("work").rule == "store"
        with pytest.raises(StoreError):
            session._session.models.reserve("model", Decimal(1))
        faults.clear()
        assert session.call("work").ok

    def test_a_call_that_it_has_lost_track_of_is_not_run_again(self):
        gateway = scripted(Script(DONE))
        store = gateway._runtime.store
        with store.transaction():
            store.calls.expect("key", "lost")
        life = life_of(gateway.session(), "work", {}, ReplayKey(None, "call", key="key"))
        assert "lost track of the call" in life.live(Caller(), True).content


class TestOthersRunning:
    def test_a_read_sent_again_waits_for_its_first_run(self, monkeypatch):
        again = []

        def look():
            life = life_of(session, "look", {}, ReplayKey(f"session {session.id}", "call"))
            again.append(waits_for_another(life, monkeypatch))

        session = session_for(look)
        assert session.call("look", call_id="call").ok
        assert again == [True]

    @pytest.mark.parametrize(("deadline", "waits"), [(60, True), (-3600, False)])
    def test_a_read_that_sets_a_fact_waits_for_a_siblings_write_unless_that_is_overdue(
        self, deadline, waits, monkeypatch
    ):
        tools = {
            "look": {"effect": "read", "remember": [{"fact": "seen"}]},
            "note": {"effect": "write"},
        }
        tools["look"]["rules"] = [{"withhold": "fact('seen') == 2"}]
        given = [Tool.from_function(lambda: 1, name=name) for name in tools]
        gateway = Gateway(policy(tools), tools=given)
        store, owner = gateway._runtime.store, gateway._runtime.store.liveness.own_name()
        work = ("call", owner, "test", "child", "note", "write", "digest", "call")
        with store.transaction():
            store.calls.start(Running(*work, time.time() + deadline, "[]", "root"))
        life = life_of(gateway.session(id="root"), "look", {})
        assert waits_for_another(life, monkeypatch) == waits

    def test_a_write_does_not_start_before_one_that_was_made_earlier(self):
        script, caller = Script(DONE, DONE), Caller()
        conversation = scripted(script, {"effect": "write"}).session()._session
        first, second = (conversation.begin("work", {"n": n}, None) for n in (1, 2))

        class Impatient(Caller):
            def on_cancel(self, callback):
                self.cancel()
                return super().on_cancel(callback)

        assert second.live(Impatient(), True).rule == "cancelled"
        assert first.live(caller, True).ok

    def test_a_call_given_up_for_dead_stays_unknown_and_charged_and_its_facts_go(self):
        def pay(dies: bool):
            if dies:
                (work,) = store.calls.running()
                give_up_on_all(store)
                with store.transaction():
                    recovery.settle_orphan(store, work)  # as another process might
                assert len(records("outcome")) == 2
                raise ToolError("Declined.")

        tools = {
            "pay": {"effect": "write", "spend": {"money": 5}},
            "look": {"effect": "read", "rules": [{"require": "fact('paid') == 1"}]},
        }
        tools["pay"]["remember"] = [{"fact": "paid", "value": "1"}]
        gateway = Gateway(policy(tools, **BUDGET), tools=[pay, Tool({"name": "look"}, print)])
        session, store = gateway.session(), gateway._runtime.store
        session.call("pay", {"dies": False})
        assert session.call("pay", {"dies": True}, call_id="call").content == "Declined."
        assert session.call("pay", {"dies": True}, call_id="call").status == "unknown"
        assert (spent(gateway), session.check("look").verdict) == (10, "deny")


class TestModelRequests:
    def test_one_given_up_for_dead_is_recorded_and_stays_charged(self):
        gateway = scripted(Script(), **MODEL)
        models = gateway.session()._session.models
        hold = models.reserve("model", Decimal(4))
        give_up_on_all(gateway._runtime.store)
        models.release(hold)
        assert (spent(gateway), [record["cost"] for record in records("model")]) == (4, ["4"])

    @pytest.mark.parametrize("cost", [10, 11])
    def test_none_is_made_once_the_budget_is_used_up(self, cost):
        models = scripted(Script(), **MODEL).session()._session.models
        models.check()
        assert models.charge(ModelUse("model", "response", Decimal(cost))).limit == "budgets.model"
        with pytest.raises(LimitReached, match="used up"):
            models.check()

    def test_none_is_made_if_its_budget_cannot_be_told(self):
        budgets = {"model": MODEL["budgets"]["model"] | {"by": "context.team"}}
        models = scripted(Script(), budgets=budgets).session()._session.models
        with pytest.raises(LimitReached, match="could not be checked"):
            models.reserve("model", Decimal(1))

    def test_none_is_made_after_the_last_step(self):
        session = scripted(Script(DONE), limits={"steps": 1}).session()
        with pytest.raises(LimitReached):
            session.handle(reply(("work", {})))
        with pytest.raises(LimitReached, match="limit of 1 steps"):
            turn.check_limits(session._session.runtime, session._session.identity)


class TestTurns:
    CALLS = (ToolCall("a", "work", {}), ToolCall("b", "work", {}))

    def test_an_agent_cannot_call_a_tool_that_it_was_not_given(self):
        conversation = scripted(Script(DONE, DONE)).session()._session
        lacking = Turn("id", "calls", "tool_use", self.CALLS, lacks=frozenset({"work"}))
        results = conversation.take_turn(lacking, Caller()).results
        assert [result.rule for result in results] == ["allowlist"] * 2

    def test_an_error_among_parallel_reads_reaches_the_caller(self):
        conversation = scripted(Script()).session()._session
        observer = Observer(started=lambda call: 1 / 0, ended=print)
        with pytest.raises(ZeroDivisionError):
            conversation.take_turn(
                Turn("id", "calls", "tool_use", self.CALLS), Caller(), observer=observer
            )
