"""What changes between a call's steps: the policy, a fact, the store, or who else is running."""

import json
from decimal import Decimal
from unittest.mock import Mock

import pytest

from gateway import Gateway, LimitReached, StoreError, Tool, ToolError
from gateway.base.caller import Caller, run_blocking
from gateway.base.running import Outcome
from gateway.core.states import CallState
from gateway.core.types import StoredCall
from gateway.runtime import submission, turns, writer
from gateway.runtime.messages import ModelUse, ReplayKey, ToolCall, Turn
from tests.runtime.scripted import BUDGET, Script, request_approval, scripted, spent, submit
from tests.support import policy, records, reply, session_for

DONE = Outcome("returned", "done")
ASK = {"rules": [{"ask": "true"}]}
MODEL = {"budgets": {"model": {"limit": 10, "per": "month", "meters": "model"}}}


KEY = ReplayKey("response", "call")


class Impatient(Caller):
    """Gives up as soon as it would have to wait for anything but its tool."""

    async def wait(self, event, timeout=None, **options):
        self.cancel()
        return await super().wait(event, 0)


def fail_to_record(store, monkeypatch):
    def append(*record):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(store.log, "append", append)


def give_up_on_all(store):
    with store.transaction():
        for call in store.calls.running():
            writer.abandon(store, call.id)


def waits_for_another(session, name, key=None):
    return submit(session, name, {}, key, Impatient()).result.status == "denied"


class TestThePolicy:
    @pytest.mark.parametrize("way", ["submit", "request_approval"])
    def test_a_changed_file_applies_to_the_next_call(self, tmp_path, way):
        def look():
            pass

        file = tmp_path / "policy.yaml"
        file.write_text(json.dumps(policy({"look": {"effect": "read"}})))
        gateway = Gateway(file, tools=[look])
        session = gateway.session()
        file.write_text(json.dumps(policy({"look": {"effect": "read", **ASK}})))
        if way == "submit":
            submit(session, "look", {}, KEY, patience=0)
        else:
            request_approval(session, "look", {}, KEY)
        assert len(gateway.approvals.list()) == 1

    def test_a_call_that_waited_must_fit_the_new_schema_each_time_it_is_judged(self):
        def send(amount: int):
            pass

        def rules(**more):
            return policy({"send": {"effect": "irreversible", **more}})

        gateway = Gateway(rules(), tools=[send])
        call = (gateway.session(), "send", {"amount": 7}, KEY)
        gateway.approvals.approve(id := request_approval(*call))
        gateway.reload(rules(schema={"properties": {"amount": {"maximum": 5}}}))
        assert request_approval(*call) == id
        assert submit(*call, patience=0).result.status == "invalid"

    def test_a_key_does_not_give_a_result_to_a_session_without_the_scope(self):
        principals = {"clerk": {"scopes": ["see"]}}
        session = scripted(Script(DONE, DONE), {"scopes": ["see"]}, principals=principals).session(
            "clerk"
        )
        for key in (ReplayKey(None, "call", digest="key"), KEY):
            assert submit(session, "work", {}, key).result.ok
            assert submit(session.child([]), "work", {}, key).result.rule == "scopes"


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

    def test_a_call_that_an_error_cuts_short_is_abandoned_and_holds_nothing_up(self, monkeypatch):
        session = scripted(Script(DONE, DONE), {"effect": "write"}).session()
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr("gateway.runtime.results.conclude", Mock(side_effect=MemoryError))
            session.call("work", call_id="call")
        assert session.call("work", call_id="call").status == "unknown"
        assert session.call("work", {"n": 2}).ok


class TestOthersRunning:
    def test_a_read_sent_again_waits_for_its_first_run(self):
        again = []

        def look():
            again.append(waits_for_another(session, "look", session._session.key_for("call")))

        session = session_for(look)
        assert session.call("look", call_id="call").ok
        assert again == [True]

    @pytest.mark.parametrize(("grace", "rule"), [(300, "cancelled"), (-61, "blocked")])
    def test_a_read_that_sets_a_fact_waits_for_a_siblings_write_but_not_for_good(
        self, grace, rule, monkeypatch
    ):
        monkeypatch.setattr(submission, "_GRACE_SECONDS", grace)
        tools = {
            "look": {"effect": "read", "remember": [{"fact": "seen"}]},
            "note": {"effect": "write"},
        }
        tools["look"]["rules"] = [{"withhold": "fact('seen') == 2"}]
        given = [Tool.from_function(lambda: 1, name=name) for name in tools]
        gateway = Gateway(policy(tools), tools=given)
        store = gateway._runtime.store
        names = ("test", "child", "root", "", "note", "write", "digest", "")
        running = StoredCall("call", CallState.RUNNING, *names, store.liveness.own_name(), 60)
        with store.transaction():
            store.calls.move(CallState.NEW, running)
        assert submit(gateway.session(id="root"), "look", caller=Impatient()).result.rule == rule
        assert store.calls.running() == [running]

    def test_a_write_does_not_start_before_one_that_was_made_earlier(self):
        session = scripted(Script(DONE), {"effect": "write"}).session()
        queue = session._session.runtime.queue
        earlier = queue.join(session.id)
        assert waits_for_another(session, "work")
        queue.leave(session.id, earlier)
        assert session.call("work").ok

    def test_a_call_given_up_for_dead_stays_unknown_and_charged_and_its_facts_go(self):
        def pay(dies: bool):
            if dies:
                (work,) = store.calls.running()
                give_up_on_all(store)
                with store.transaction():
                    writer.abandon(store, work.id)  # as another process might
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
        assert session.call("pay", {"dies": True}, call_id="call").status == "unknown"
        assert session.call("pay", {"dies": True}, call_id="call").status == "unknown"
        assert (spent(gateway), session.check("look").verdict) == (10, "deny")
        assert [one["status"] for one in records("outcome")] == ["ok", "unknown"]
        assert [one["message"] for one in records("late")] == ["Declined."]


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
            turns.check_limits(session._session)


class TestTurns:
    CALLS = (ToolCall("a", "work", {}), ToolCall("b", "work", {}))

    def test_an_agent_cannot_call_a_tool_that_it_was_not_given(self):
        session = scripted(Script(DONE, DONE)).session()._session
        lacking = Turn("id", "calls", "tool_use", self.CALLS, lacks=frozenset({"work"}))
        results = run_blocking(turns.take_turn(session, lacking, Caller())).results
        assert [result.rule for result in results] == ["allowlist"] * 2

    def test_an_error_among_parallel_reads_reaches_the_caller(self):
        session = scripted(Script()).session()._session
        with pytest.raises(ZeroDivisionError):
            turn = Turn("id", "calls", "tool_use", self.CALLS)
            run_blocking(turns.take_turn(session, turn, Caller(), submit=lambda *call: 1 / 0))
