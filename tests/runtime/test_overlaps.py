"""Calls inside calls, calls side by side, and calls that another session finishes."""

import asyncio
import contextlib
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from pydantic import BaseModel, Field

from gateway import Gateway, LimitReached, current_call
from gateway.adapters.hook import client_policy
from gateway.adapters.hook.bridge import Bridge
from gateway.base.caller import Caller
from gateway.runtime.runtime import Runtime
from tests.support import ROOT, eventually, logged_calls, policy, reply, session_for

PAY = {"effect": "irreversible", "rules": [{"allow": "true"}]}


def side_by_side(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        return [one.result() for one in [pool.submit(copy_context().run, work) for work in works]]


def test_sub_agents_do_not_wait_for_each_other():
    both_began, sessions = threading.Barrier(2), {}

    def delegate(to: str):
        both_began.wait(30)
        return sessions[to].child().call("note").status

    def note():
        pass

    tools = {
        "delegate": {"effect": "write", "timeout": "20s"},
        "note": {"effect": "write", "rules": [{"deny": 'history("delegate") > 5'}]},
    }
    root = Gateway(policy(tools), tools=[delegate, note]).session()
    sessions |= {"a": root.child(), "b": root.child()}
    results = side_by_side(
        lambda: sessions["a"].call("delegate", {"to": "a"}),
        lambda: sessions["b"].call("delegate", {"to": "b"}),
    )
    assert [result.value for result in results] == ["ok", "ok"]


def test_calls_from_inside_a_tool_cannot_slip_past_a_count():
    def refund(n: int):
        time.sleep(0.05)

    def agent():
        calls = [lambda n=n: session.call("refund", {"n": n}).status for n in range(4)]
        return sorted(side_by_side(*calls))

    tools = {
        "agent": {"effect": "write"},
        "refund": {"effect": "write", "rules": [{"deny": 'history("refund") >= 1'}]},
    }
    session = Gateway(policy(tools), tools=[agent, refund]).session()
    assert session.call("agent").value == ["denied", "denied", "denied", "ok"]


def test_children_that_make_the_identical_irreversible_call_run_it_once():
    def pay():
        time.sleep(0.1)

    root = session_for(pay, PAY)
    calls = [lambda: root.child().call("pay", wait=False).status] * 3
    assert sorted(side_by_side(*calls)) == ["ok", "pending", "pending"]


def test_a_tool_that_is_past_its_deadline_makes_no_more_calls():
    late, ran, seen = threading.Event(), [], []

    def agent():
        late.wait(30)
        seen.append((current_call().abandoned, session.call("note").rule))
        with pytest.raises(LimitReached):
            session.child().handle(reply(("note", {})))
        seen.append("stopped")

    def note():
        ran.append(1)

    tools = {"agent": {"effect": "write", "timeout": "0.05s"}, "note": {"effect": "write"}}
    session = Gateway(policy(tools), tools=[agent, note]).session()
    assert session.call("agent").status == "unknown"
    late.set()
    eventually(lambda: len(seen) == 2 or ran)
    assert (seen, ran) == ([(True, "cancelled"), "stopped"], [])


def test_cancelling_a_tool_withdraws_the_request_of_a_call_inside_it():
    def agent():
        session.call("pay")

    def pay():
        pass

    async def main():
        task = asyncio.ensure_future(session.acall("agent"))
        await asyncio.to_thread(eventually, gateway.approvals.list)
        task.cancel()
        await asyncio.wait([task])

    tools = {"agent": {"effect": "write"}, "pay": {"effect": "irreversible"}}
    gateway = Gateway(policy(tools), tools=[agent, pay], approver=lambda r: r.closed.wait(30))
    session = gateway.session()
    asyncio.run(main())
    eventually(lambda: not gateway.approvals.list(), 10)
    assert [call["status"] for call in logged_calls()] == ["unknown", "expired"]


def test_a_returned_iterator_is_read_under_the_deadline():
    done = threading.Event()

    def rows(slow: bool):
        return (done.wait(10) if slow else current_call().attempt for _ in range(1))

    assert session_for(rows).call("rows", {"slow": False}).value == [1]
    result = session_for(rows, {"timeout": "0.05s"}).call("rows", {"slow": True})
    done.set()
    assert result.status == "timeout"


class Payment(BaseModel):
    amount: int
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


def test_a_default_that_is_new_each_time_does_not_make_a_call_new():
    ran = []

    def pay(payment: Payment):
        ran.append(payment.reference)
        if len(ran) == 1:
            raise ConnectionError

    gateway = Gateway(policy({"pay": PAY}), tools=[pay])
    session, args = gateway.session(), {"payment": {"amount": 5}}
    assert session.call("pay", args).status == "unknown"
    again = session.call("pay", args, wait=False)
    assert again.rule == "after unknown"
    assert session.call("pay", args, wait=False).id == again.id
    shown = gateway.approvals.get(again.id).args["payment"]["reference"]
    gateway.approvals.approve(again.id)
    assert session.resume(again.id).ok and ran[1:] == [shown]
    assert session.check("pay", args).rule == "already succeeded"
    assert session.call("pay", {"payment": {"amount": 5, "reference": "mine"}}, wait=False).ok


def reading(*rules):
    def read():
        return "the salaries"

    def send():
        pass

    tools = {
        "read": {"effect": "read", "rules": [{"ask": "true"}, *rules]},
        "send": {"effect": "write", "rules": [{"deny": "session.tainted"}]},
    }
    return Gateway(policy(tools, principals={"staff": {"scopes": ["hr"]}}), tools=[read, send])


def test_a_session_that_resumes_the_call_of_another_is_tainted_by_it():
    gateway = reading()
    id = gateway.session().call("read", wait=False).id
    gateway.approvals.approve(id)
    for other in (gateway.session(), gateway.session()):
        assert other.resume(id).value == "the salaries"
        assert other.check("send").verdict == "deny"


def test_a_session_with_fewer_scopes_does_not_share_a_request():
    gateway = reading({"withhold": '!("hr" in session.scopes)'})
    wide = gateway.session("staff")
    narrow = wide.child(scopes=[])
    ids = [session.call("read", call_id="1", wait=False).id for session in (wide, narrow)]
    for request in gateway.approvals.list():
        gateway.approvals.approve(request.id)
    assert narrow.call("read", call_id="1").value is None
    assert wide.resume(ids[0]).value == "the salaries"


def test_a_call_does_not_wait_for_the_clients_tool_that_may_be_making_it():
    def note():
        pass

    gateway = Gateway(policy({"note": {"effect": "write"}}), tools=[note])
    session, bridge = gateway.session(), Bridge()
    conversation = session._session
    conversation.runtime.loader.serve_client(
        lambda text, file: client_policy.fit(text, file, file.tools.keys() - {"note"}, [])
    )
    gateway.reload(policy({"note": {"effect": "write"}, "Agent": {"effect": "write"}}))
    task = {"description": "Help", "prompt": "Take a note."}
    event = {"session_id": "s", "tool_name": "Agent", "tool_input": task, "cwd": str(ROOT)}
    assert bridge.begin(conversation, event, {}, Caller()).answer.result(30) == {}
    try:
        assert asyncio.run(asyncio.wait_for(session.acall("note"), 10)).ok
    finally:
        bridge.abandon()


def test_other_users_calls_do_not_restart_the_wait_for_a_frozen_call():
    with contextlib.closing(Runtime(policy({}))) as runtime:
        runtime.seconds_seen_running("frozen")
        seen_by = time.monotonic()
        for number in range(25_000):
            runtime.seconds_seen_running(f"call {number}")
            at_least = time.monotonic() - seen_by
            assert runtime.seconds_seen_running("frozen") >= at_least
