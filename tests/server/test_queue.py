"""Calls that wait their turn, and what becomes of the key of a call that did not run."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.base import threads
from gateway.base.caller import Caller
from gateway.base.errors import StoreError
from gateway.runtime.submission import Submission
from gateway.server.service import Slot
from tests.server.harness import raw, reply_on, serving
from tests.server.office import answer, ask_to_pay, call, changed, refusal
from tests.support import eventually, policy

both = pytest.mark.both_stores


def sending(node, secret, tool, text, key=None):
    head = "POST /v1/calls" + (f"\nidempotency-key: {key}" if key else "")
    return raw(node.url, head, secret, json.dumps({"tool": tool, "args": {"text": text}}).encode())


@contextlib.contextmanager
def busy(node, office, **terms):
    """Gives a token whose session has a write running until the block ends."""
    secret, before = node.token(principal="clerk", **terms), len(office.started)
    with sending(node, secret, "slow_note", "first") as running:
        eventually(lambda: len(office.started) > before)
        yield secret
        office.gate.set()
        assert reply_on(running)[1]["status"] == "ok"


def test_queued_calls_are_not_at_work_and_leave_people_their_room(start, office):
    node = start(running=4, waiting=8)
    with contextlib.ExitStack() as stack, busy(node, office) as one, busy(node, office) as two:
        queued = [stack.enter_context(sending(node, t, "note", "next")) for t in (one, two) * 4]
        eventually(lambda: node.service.count_waiting() == 8)
        assert node.service.count_running() == 2
        assert call(node.client_as(), "look").status_code == 200
        approver = node.client()
        home = approver.post("/inbox/sign-in", data={"token": node.token("approver")})
        page = approver.get(home.headers["location"])
        seen = page.text.partition('data-version="')[2].partition('"')[0]
        with ThreadPoolExecutor() as pool:
            poll = pool.submit(approver.get, page.url, headers={"x-seen": seen})
            eventually(lambda: poll.done() or node.service.count_waiting() == 9)
            ask_to_pay(node.client_as(principal="clerk"))
        assert poll.result().status_code == 204
        office.gate.set()
        assert [reply_on(connection)[1]["status"] for connection in queued] == ["ok"] * 8


@both
def test_a_queued_call_whose_client_has_left_does_not_run_and_frees_its_key(node, office):
    with busy(node, office) as secret:
        with sending(node, secret, "note", "left", "k"):
            eventually(node.service.count_waiting)
        eventually(lambda: not node.service.count_waiting())
    assert call(node.client(secret), "note", {"text": "other"}, key="k").json()["status"] == "ok"
    assert office.done == ["first", "other"]


def test_a_key_stays_tied_to_a_repeat_that_is_still_queued(node, office):
    with contextlib.ExitStack() as stack:
        with busy(node, office) as secret:
            with sending(node, secret, "note", "same", "k"):
                eventually(node.service.count_waiting)
                repeat = stack.enter_context(sending(node, secret, "note", "same", "k"))
                eventually(lambda: node.service.count_waiting() == 2)
            eventually(lambda: node.service.count_waiting() == 1)
            other = call(node.client(secret), "look", key="k")
            assert refusal(other) == (422, "key_reused")
        assert reply_on(repeat)[1]["status"] == "ok"
    assert office.done == ["first", "same"]


def test_an_approved_call_whose_client_left_the_queue_can_be_collected_later(node, office):
    agent = node.client(secret := node.token(principal="clerk"))
    answer(node.client_as("approver"), id := ask_to_pay(agent))
    with sending(node, secret, "slow_note", "first") as running:
        eventually(lambda: office.started)
        with raw(node.url, f"GET /v1/calls/{id}", secret):
            eventually(node.service.count_waiting)
        eventually(lambda: not node.service.count_waiting())
        office.gate.set()
        reply_on(running)
    assert office.done == ["first"]
    assert agent.get(f"/v1/calls/{id}").json()["value"] == "paid 5"


@pytest.mark.parametrize("retried", ["refused", "other"])
def test_a_full_queue_leaves_the_key_free(start, office, retried):
    node = start(waiting=2)
    with contextlib.ExitStack() as stack:
        with busy(node, office) as secret:
            queued = stack.enter_context(sending(node, secret, "note", "second"))
            eventually(node.service.count_waiting)
            agent = node.client(secret)
            assert refusal(call(agent, "note", {"text": "refused"}, key="k")) == (429, "queue_full")
        reply_on(queued)
    assert call(agent, "note", {"text": retried}, key="k").json()["status"] == "ok"
    assert office.done == ["first", "second", retried]


@both
@pytest.mark.parametrize("step", ["decision", "sync"])
def test_a_store_failure_is_a_503_and_leaves_the_key_free(node, office, monkeypatch, step):
    def fail(*_):
        raise StoreError("The disk is full.")

    agent = node.client_as(principal="clerk")
    with monkeypatch.context() as patch:
        patch.setattr(
            *((Submission, "write") if step == "decision" else (node.service.store, "sync")), fail
        )
        assert refusal(call(agent, "note", {"text": "a"}, key="k")) == (503, "store_unavailable")
    assert call(agent, "note", {"text": "b"}, key="k").json()["status"] == "ok"
    assert office.done == ["b"]


def test_an_open_breaker_leaves_the_key_free():
    faults = [OSError("The disk has gone.")]

    def look() -> str:
        if faults:
            raise faults.pop()
        return "seen"

    entry = {"effect": "read", "attempts": 1, "breaker": {"failures": 1, "cooldown": "1h"}}
    with serving(policy({"look": entry}), [look]) as node:
        call(agent := node.client_as(), "look")
        assert call(agent, "look", key="k").json()["rule"] == "breaker"
        node.runtime.breakers.reset()
        assert call(agent, "look", key="k").json()["value"] == "seen"


def test_a_slot_is_counted_once_however_often_it_is_told_to_wait(node):
    service = node.service
    with Slot(service, service.tokens.find(node.token()), Caller()) as slot:
        slot.start_waiting(), slot.start_waiting()
        assert (service.count_running(), service.quotas["agent"].waiting.taken) == (0, 1)
    assert (service.count_running(), service.quotas["agent"].waiting.taken) == (0, 0)


def test_a_keyed_read_finishes_after_its_client_has_left(start, office):
    node = start(changed("slow_note", effect="read"))
    with sending(node, secret := node.token(), "slow_note", "a", "k"):
        eventually(lambda: office.started)
    eventually(lambda: not node.node.server_state.connections)
    node.client().get("/healthz")  # by now the hang-up has been acted on
    office.gate.set()
    assert call(node.client(secret), "slow_note", {"text": "a"}, key="k").json()["status"] == "ok"
    assert office.done == ["a"]


def test_calls_that_one_grant_releases_keep_to_the_limit_on_running(start, office):
    node = start(changed("slow_note", rules=[{"ask": "true"}]), running=4)
    agent = node.client(secret := node.token(may=["sessions"]))
    with contextlib.ExitStack() as stack:
        polls, ids = [], []
        for text in "abcde":
            session = agent.post("/v1/sessions").json()["id"]
            ids.append(call(agent, "slow_note", {"text": text}, session=session).json()["id"])
            polls.append(
                stack.enter_context(raw(node.url, f"GET /v1/calls/{ids[-1]}?wait=60", secret))
            )
            eventually(lambda: node.service.count_waiting() == len(polls))
        answer(node.client_as("approver"), ids[0], grant=600, free=["text"])
        eventually(lambda: len(office.started) == 2)
        assert node.service.count_waiting() == 3
        office.gate.set()
        assert [reply_on(poll)[1]["status"] for poll in polls] == ["ok"] * 5


@pytest.mark.one_store("sqlite")
def test_a_read_by_an_async_tool_needs_no_thread(monkeypatch):
    async def look() -> str:
        return "seen"

    with serving(policy({"look": {"effect": "read"}}), [look]) as node:
        agent, started, start = node.client_as(), [], threads.start
        call(agent, "look")
        monkeypatch.setattr(threads, "start", lambda *job: started.append(job) or start(*job))
        values = [call(agent, "look", key=str(key)).json()["value"] for key in range(20)]
        # A transaction moves to a thread if it meets the store's own background work.
        assert values == ["seen"] * 20 and len(started) < 10
