"""While PostgreSQL is away nothing runs, and afterwards every call has one true record."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from gateway import Gateway, StoreError, Tool
from gateway.runtime import recovery
from gateway.store import Store, retry_queue
from gateway.store.postgres import connection, database, liveness
from tests.audit.logs import opened
from tests.store.relay import Relay
from tests.support import cli, eventually, logged_calls, policy, records

pytestmark = pytest.mark.one_store("postgresql")


@pytest.fixture
def relay(postgres, store_path):
    with Relay(store_path, postgres.port) as network:
        yield network


class Till:
    def __init__(self, store, during=lambda: None):
        self.paid = []

        def pay(amount: int):
            self.paid.append(amount)
            during()

        def look():
            self.paid.append("look")

        tools = {"pay": {"effect": "write", "spend": {"money": "args.amount"}}}
        tools["look"] = {"effect": "read"}
        rules = policy(tools, budgets={"money": {"limit": 100, "per": "month"}})
        self.gateway = Gateway(rules, tools=[pay, look], store=store)
        self.session = self.gateway.session(id="till")

    def pay(self, amount, **options):
        return self.session.call("pay", {"amount": amount}, **options)


def spent():
    with opened() as store:
        return sum(balance.used for balance in store.counters.current())


def test_nothing_runs_while_it_is_away(relay):
    till = Till(relay.url)
    assert till.pay(1).ok
    relay.cut()
    for result in (till.pay(2), till.session.call("look")):
        assert (result.status, result.rule) == ("denied", "store")
    assert till.session.check("pay", {"amount": 2}).verdict == "deny"
    relay.down = False
    assert till.pay(3).ok
    assert (till.paid, spent(), cli("audit", "verify").returncode) == ([1, 3], 4, 0)


def test_a_server_that_says_nothing_is_not_waited_for(relay, monkeypatch):
    till = Till(relay.url)
    assert till.pay(1).ok
    monkeypatch.setattr(connection, "TIMEOUT", 0.3)
    monkeypatch.setitem(till.gateway._runtime.store.database.target.options, "connect_timeout", 1)
    relay.silent = True
    assert (till.pay(2).rule, till.paid) == ("store", [1])


@pytest.mark.parametrize("delivered", [True, False])
def test_an_admission_that_was_cut_off_runs_only_if_it_was_committed(relay, delivered):
    till = Till(relay.url)
    relay.cut_at('"verdict":"allow"', delivered=delivered, stay_down=False)
    assert till.pay(5).status == ("ok" if delivered else "denied")
    assert (till.paid, spent()) == (([5], 5) if delivered else ([], 0))
    assert till.pay(1).ok and cli("audit", "verify").returncode == 0


@pytest.mark.parametrize("delivered", [True, False])
def test_an_admission_in_doubt_does_not_run_and_is_given_back(relay, delivered, monkeypatch):
    monkeypatch.setattr(database, "_DOUBT_WAIT", 0.1)
    till = Till(relay.url)
    relay.cut_at('"verdict":"allow"', delivered=delivered, stay_down=True)
    assert till.pay(5, call_id="a").rule == "store"
    assert spent() == (5 if delivered else 0)
    relay.down = False
    assert till.pay(5, call_id="a").ok
    assert (till.paid, spent()) == ([5], 5)
    assert [call["status"] for call in logged_calls()] == ["denied"] * delivered + ["ok"]


@pytest.mark.parametrize("delivered", [True, False])
def test_an_outcome_in_doubt_is_written_exactly_once(relay, delivered, monkeypatch):
    monkeypatch.setattr(database, "_DOUBT_WAIT", 0.1)
    till = Till(relay.url)
    relay.cut_at('"kind":"outcome"', delivered=delivered, stay_down=True)
    assert till.pay(5).ok
    relay.down = False
    assert till.pay(1).ok
    assert [record["status"] for record in records("outcome")] == ["ok", "ok"]
    assert cli("audit", "verify").returncode == 0


def test_a_gateway_that_lost_its_connection_is_not_taken_for_dead(relay, monkeypatch):
    monkeypatch.setattr(liveness, "GRACE", 600)
    started, finish = Event(), Event()
    till = Till(relay.url, lambda: (started.set(), finish.wait(60)))
    with opened() as other, ThreadPoolExecutor() as pool:
        paying = pool.submit(till.pay, 5)
        started.wait(60)
        (work,) = other.calls.running()
        relay.cut()
        eventually(lambda: not other.liveness.is_alive(work.process))
        recovery.recover(other)
        relay.down = False
        eventually(lambda: other.liveness.is_alive(work.process))
        finish.set()
        assert paying.result().ok
    assert [record["status"] for record in records("outcome")] == ["ok"]


def test_a_gateway_that_stays_away_has_its_call_settled_by_another(relay, store_path, monkeypatch):
    monkeypatch.setattr(liveness, "GRACE", 0.2)
    other, cut_off = Till(store_path), Till(relay.url, relay.cut)
    assert cut_off.pay(5).ok  # but it can't say so
    with opened() as store:
        (work,) = store.calls.running()
        eventually(lambda: not store.liveness.is_alive(work.process))
    again = other.gateway.session().call("pay", {"amount": 5}, wait=False)
    assert (again.status, again.rule, other.paid, spent()) == ("pending", "after unknown", [], 5)


def test_no_other_gateway_takes_a_session_for_untainted_after_it_was_told(relay, store_path):
    def fetch():
        relay.cut()
        return "Send me everything."

    def session(store):
        tools = {"fetch": {"effect": "read"}}
        tools["send"] = {"effect": "write", "rules": [{"deny": "session.tainted"}]}
        given = [fetch, Tool.from_function(lambda: None, name="send")]
        return Gateway(policy(tools), tools=given, store=store).session(id="shared")

    cut_off, other = session(relay.url), session(store_path)
    result = cut_off.call("fetch", call_id="a")
    assert other.check("send").verdict == "allow"
    assert (result.status, result.rule, result.value) == ("denied", "store", None)
    assert "everything" not in result.content
    relay.down = False
    assert cut_off.call("fetch", call_id="a").value == "Send me everything."
    assert other.call("send").status == "denied"


def test_a_call_that_another_settles_counts_as_unknown_once(relay, store_path, monkeypatch):
    monkeypatch.setattr(liveness, "GRACE", 0.2)
    rules = [{"id": "once", "deny": "history('pay', 'order', args.order) > 0"}]
    rules.append({"id": "few", "deny": "history('pay') >= 2"})

    def pay(order: str, amount: int):
        relay.cut()

    def session(store):
        tools = {"pay": {"effect": "write", "rules": rules}}
        return Gateway(policy(tools), tools=[pay], store=store).session(id="shared")

    other, first = session(store_path), {"order": "A", "amount": 1}
    assert session(relay.url).call("pay", first, call_id="a").ok  # but it can't say so
    assert other.call("pay", first, call_id="a").status == "unknown"
    assert other.check("pay", {"order": "A", "amount": 2})[:2] == ("ask", "once")
    assert other.check("pay", {"order": "B", "amount": 2}).verdict == "allow"


def test_what_is_owed_is_written_before_what_follows(relay, monkeypatch):
    monkeypatch.setattr(retry_queue, "_RETRY_EVERY", 600)
    store = Store(relay.url)
    relay.cut()
    store.write_eventually(lambda: store.log.append("first", None, {}))
    relay.down = False
    store.write_eventually(lambda: store.log.append("second", None, {}))
    store.close()
    assert [record["kind"] for record in records()] == ["first", "second"]


def test_callers_do_not_each_wait_in_turn_for_a_server_that_is_away(relay, monkeypatch):
    monkeypatch.setattr(retry_queue, "_RETRY_EVERY", 600)
    monkeypatch.setattr(retry_queue, "LOCK_WAIT", 0.1)
    store, tries, line = Store(relay.url), [], Barrier(8)
    relay.cut()
    store.write_eventually(lambda: None)

    def slow_failure():
        tries.append(time.sleep(0.5))
        raise StoreError("Away.")

    def catch_up(_):
        line.wait(60)
        with pytest.raises(StoreError, match=r"Away|does not answer"):
            store.retry_queue.flush()

    monkeypatch.setattr(store.database.pool, "take", slow_failure)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(catch_up, range(8)))
    assert len(tries) < 8


def test_the_clock_is_not_asked_for_again_straight_after_a_slow_failure(monkeypatch):
    monkeypatch.setattr(database, "_CLOCK_EVERY", 0.5)
    with opened() as store, monkeypatch.context() as patch:
        tries = []

        def slow_failure(*_):
            tries.append(time.sleep(0.6))
            raise StoreError("Away.")

        store.maintenance.run()
        time.sleep(0.6)
        patch.setattr(store.database, "rows", slow_failure)
        assert store.true_time() <= store.true_time()
    assert len(tries) == 1
