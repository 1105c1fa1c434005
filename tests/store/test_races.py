"""Several gateways, each with several threads, on one store."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import ApprovalError, Gateway, SessionError, Tool, ToolError
from gateway.runtime import recovery
from tests.audit.logs import opened
from tests.audit.shop import audit
from tests.support import eventually, policy, records

pytestmark = pytest.mark.both_stores

RACERS = 12
SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}}


def together(work):
    line = threading.Barrier(RACERS)

    def racer(number):
        line.wait(60)
        return work(number)

    with ThreadPoolExecutor(RACERS) as pool:
        return list(pool.map(racer, range(RACERS)))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def nodes(ran):
    """Makes three gateways from a policy's tools, and gives one to each racer."""
    made = []

    def pay(amount: int):
        if amount < 0:
            raise ToolError("Declined.")
        ran.append(amount)

    def make(tools, **top):
        given = [Tool({"name": name, "input_schema": SCHEMA}, pay) for name in tools]
        made.extend(Gateway(policy(tools, **top), tools=given) for _ in range(3))
        return made * (RACERS // 3)

    yield make
    for gateway in made:
        gateway.close()
    assert audit("verify").exit_code == 0


def test_one_call_sent_to_every_node_runs_once(nodes, ran):
    gateways = nodes({"pay": {"effect": "write"}})
    for amount in range(5):
        results = together(
            lambda n, amount=amount: (
                gateways[n].session(id="shared").call("pay", {"amount": amount}, call_id="same")
            )
        )
        assert {(result.id, result.status) for result in results} == {(results[0].id, "ok")}
    assert ran == list(range(5))


def test_a_session_has_one_principal(nodes):
    gateways = nodes({"pay": {"effect": "read"}}, principals={"a": {}, "b": {}})

    def open_as(number):
        try:
            return gateways[number].session("ab"[number % 2], id="contested").principal
        except SessionError:
            return None

    assert len(set(together(open_as)) - {None}) == 1


def test_a_rule_that_counts_is_exact(nodes, ran):
    gateways = nodes({"pay": {"effect": "write", "rules": [{"deny": "history('pay') >= 3"}]}})
    together(lambda n: gateways[n].session(id="shared").call("pay", {"amount": n}))
    assert len(ran) == 3


def test_the_limit_of_calls_is_exact_for_parallel_reads(nodes, ran):
    gateways = nodes({"look": {"effect": "read"}}, limits={"calls": 5})
    together(lambda n: gateways[n].session(id="shared").call("look", {"amount": n}))
    assert len(ran) == 5


def test_identical_calls_share_a_request_with_one_answer_and_one_effect(nodes, ran):
    gateways = nodes({"pay": {"effect": "irreversible"}})
    sessions = [gateway.session() for gateway in gateways]
    (id,) = set(together(lambda n: sessions[n].call("pay", {"amount": 1}, wait=False).id))

    def answer(number):
        try:
            gateways[number].approvals.approve(id)
        except ApprovalError:
            return False
        return True

    assert sum(together(answer)) == len(records("answer")) == 1
    assert set(together(lambda n: sessions[n].resume(id).status)) == {"ok"}
    assert ran == [1]


def test_a_request_that_expires_ends_once(nodes):
    gateways = nodes({"pay": {"effect": "irreversible", "approval": {"timeout": 0.2}}})
    session = gateways[0].session(id="shared")
    ids = [session.call("pay", {"amount": n}, call_id="a", wait=False).id for n in range(8)]
    eventually(lambda: not gateways[0].approvals.list())

    def finish(number):
        if number % 2:
            return recovery.recover(gateways[number]._runtime.store)
        own = gateways[number].session(id="shared")
        return {own.call("pay", {"amount": n}, call_id="a").status for n in range(8)}

    assert all(statuses == {"expired"} for statuses in together(finish)[::2])
    assert sorted(one["call"] for one in records() if one.get("status") == "expired") == ids


def test_budgets_drawn_on_in_any_order_stay_exact(nodes, ran):
    amount = "args.amount < 0 ? 3 : args.amount"
    tools = {
        "ab": {"effect": "write", "spend": {"a": amount, "b": amount}, "breaker": "none"},
        "ba": {"effect": "write", "spend": {"b": amount, "a": amount}, "breaker": "none"},
    }
    gateways = nodes(tools, budgets={name: {"limit": 200, "per": "month"} for name in "ab"})

    def spend(number):
        chance, session = random.Random(number), gateways[number].session()
        calls = [(chance.choice(["ab", "ba"]), chance.choice([-1, 1, 2])) for _ in range(25)]
        return {session.call(name, {"amount": amount}).status for name, amount in calls}

    assert set().union(*together(spend)) == {"ok", "error", "over_budget"}
    with opened() as store:
        assert [balance.used for balance in store.counters.current()] == [sum(ran)] * 2
    assert sum(ran) <= 200


@pytest.mark.slow
def test_waiting_calls_cost_the_store_nothing(nodes, monkeypatch):
    gateway = nodes({"pay": {"effect": "irreversible"}})[0]
    monkeypatch.setattr("gateway.runtime.approval_wait._LONGEST_REST", 1000)
    requests = gateway._runtime.store.requests
    looks, is_open = [], requests.is_open
    monkeypatch.setattr(requests, "is_open", lambda id: looks.append(id) or is_open(id))
    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(gateway.session().call, "pay", {"amount": n}) for n in range(20)]
        eventually(lambda: len(gateway.approvals.list()) == 20)
        time.sleep(1)
        for request in gateway.approvals.list():
            gateway.approvals.approve(request.id)
        assert all(call.result().ok for call in calls)
    assert len(looks) <= 20 * 4  # at the start, and when it is seen opened and answered
