"""What must not outlast its time, its token or its node."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.mcp_client import Client
from tests.server.office import POLICY, answer, ask_to_pay, call, first_request, refusal
from tests.support import eventually, logged_calls

both = pytest.mark.both_stores


@pytest.fixture
def later(monkeypatch):
    """Puts a node's clock forward."""

    def later(node, minutes):
        store = node.service.store
        for keeper in (store, store.database):
            monkeypatch.setattr(keeper, "now", lambda: time.time() + 60 * minutes)

    return later


@both
@pytest.mark.parametrize("tidied", [True, False])
def test_an_answer_that_nobody_collects_ends_its_call(node, office, later, tidied):
    agent, approver = node.client_as(principal="clerk"), node.client_as("approver")
    approved, rejected = ask_to_pay(agent, 1), ask_to_pay(agent, 2)
    answer(approver, approved), answer(approver, rejected, False, reason="Not today.")
    later(node, 61)
    if tidied:
        node.runtime.recover()
        assert [one["status"] for one in logged_calls()] == ["expired", "rejected"]
    first, second = (agent.get(f"/v1/calls/{id}").json() for id in (approved, rejected))
    assert (first["status"], second["status"], office.done) == ("expired", "rejected", [])
    assert "was approved" in first["content"] and "Not today." in second["content"]


def test_an_approval_at_the_last_moment_can_still_be_used(start, office, later):
    node = start(patience=0.01)
    client = Client(node.client_as(principal="clerk"), "stateless")
    client.call("pay", amount=5)
    answer(node.client_as("approver"), first_request(node))
    later(node, 6)
    node.runtime.recover()
    client.call("pay", amount=5)
    assert office.done == [5]


@both
def test_a_turn_that_its_token_cannot_end_lasts_an_hour(start, later):
    one, two = (start(POLICY | {"limits": {"calls": 1}}) for _ in range(2))
    secret, host = one.token(principal="clerk"), one.client_as(may=["turns"])
    agent = one.client(secret)
    answer(one.client_as("approver"), id := ask_to_pay(agent), False)
    agent.get(f"/v1/calls/{id}")

    def statuses(client):
        return [call(client, "look").json()["status"] for _ in range(2)]

    later(one, 59)
    assert call(agent, "pay", {"amount": 5}).json()["status"] == "rejected"
    assert statuses(agent) == statuses(host) == ["ok", "denied"]
    later(one, 125), later(two, 125)
    ask_to_pay(agent)
    assert statuses(agent) == ["ok", "denied"]
    assert statuses(two.client(secret)) == statuses(host) == ["denied", "denied"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["api", "mcp"])
@pytest.mark.parametrize("event", ["revoked", "stopped"])
def test_a_write_that_is_queued_does_not_start(node, office, way, event):
    secret = node.token(principal="clerk")
    client = node.client(secret)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(call, client, "slow_note", {"text": "first"})
        eventually(lambda: office.started)
        if way == "api":
            queued = pool.submit(call, client, "note", {"text": "second"})
        else:
            queued = pool.submit(
                Client(client, "stateless").post,
                "tools/call",
                name="note",
                arguments={"text": "second"},
            )
        eventually(node.service.count_waiting)
        node.revoke(secret) if event == "revoked" else node.service.stop()
        office.gate.set()
    assert (running.result().json()["status"], office.done) == ("ok", ["first"])
    wanted = (401, "unauthenticated") if event == "revoked" else (503, "stopping")
    if way == "mcp":
        error = queued.result().json()["error"]
        assert (error["code"], error["data"]["error"]) == wanted
    else:
        assert refusal(queued.result()) == wanted
