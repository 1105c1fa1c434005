"""No change to a tool's variables is lost, or goes unseen, in silence."""

import os
import sqlite3
import threading
import time

import pytest

from gateway import Gateway, SandboxError
from tests.sandbox.kit import is_alive, policy_for, run_script, value_of, write
from tests.support import eventually

TODOS = []
RATES = {"EUR": 2}
LOCK = threading.Lock()
KEY = "canary-7c1e55d0"
database = None


def add_todo(text: str) -> int:
    if text == "hang":
        time.sleep(100)
    TODOS.append(text)
    return os.getpid()


def list_todos() -> list:
    return TODOS


def rate() -> int:
    return RATES["EUR"]


def connect():
    global database
    database = sqlite3.connect(":memory:")


def test_a_fresh_call_says_what_it_discarded(confined):
    count = 0

    def bump() -> int:
        nonlocal count
        count += 1
        return count

    class Basket:
        def put(self) -> None:
            self.last = "pear"

    session = confined(add_todo, list_todos, bump, Basket().put)
    assert (
        "TODOS` in memory, and that change was discarded"
        in session.call("add_todo", {"text": "a"}).content
    )
    assert "changed `count`" in session.call("bump", {}).content
    assert "changed the Basket object" in session.call("put", {}).content
    assert session.call("list_todos", {}).content == "[]"


@pytest.mark.slow
def test_warm_tools_share_memory_and_say_when_it_is_lost(confined):
    session = confined(add_todo, list_todos, mode="warm", timeout="1s")
    session.call("add_todo", {"text": "a"})
    assert session.call("list_todos", {}).content == '["a"]'
    assert "memory is gone" in session.call("add_todo", {"text": "hang"}).content
    assert "because a call ran past its deadline" in session.call("list_todos", {}).content
    assert session.call("list_todos", {}).content == "[]"


@pytest.mark.slow
def test_only_a_warm_worker_with_nothing_to_lose_is_reaped(confined, configure):
    def look() -> int:
        return os.getpid() + len(TODOS)

    configure(idle_fresh=0.2, idle_warm=0.2)
    keeping, looking = confined(add_todo, list_todos, mode="warm"), confined(look, mode="warm")
    keeping.call("add_todo", {"text": "a"})
    worker = looking.call("look", {}).value
    eventually(lambda: not is_alive(worker))
    time.sleep(0.5)
    assert keeping.call("list_todos", {}).content == '["a"]'
    assert "because it had been idle" in looking.call("look", {}).content


def test_a_reader_with_other_grants_is_told_that_it_is_stale():
    policy = policy_for([list_todos], {})
    policy["tools"] |= policy_for([add_todo], {"mode": "warm"})["tools"]
    with Gateway(policy, tools=[add_todo, list_todos]) as gateway:
        session = gateway.session()
        assert session.call("list_todos", {}).content == "[]"
        session.call("add_todo", {"text": "a"})
        assert "`add_todo` has changed" in session.call("list_todos", {}).content


def test_a_pool_says_that_its_workers_do_not_share_memory(confined):
    session = confined(add_todo, mode="warm", workers=2)
    assert "one worker of several" in session.call("add_todo", {"text": "a"}).content


def test_setup_builds_what_cannot_be_shipped(confined):
    def query() -> int:
        return database.execute("SELECT 7").fetchone()[0]

    session = confined(query, mode="warm", workers=2, setup=f"{__name__}:connect")
    assert session.call("query", {}).content == "7"
    with pytest.raises(SandboxError, match="has no function `conect`"):
        confined(query, mode="warm", setup=f"{__name__}:conect")


@pytest.mark.parametrize("rebind", [True, False])
def test_a_change_in_the_host_is_pointed_out(confined, monkeypatch, rebind):
    session = confined(rate)
    assert session.call("rate", {}).content == "2"
    monkeypatch.setitem(*((globals(), "RATES", {"EUR": 3}) if rebind else (RATES, "EUR", 3)))
    assert "RATES` since the gateway started" in session.call("rate", {}).content


@pytest.mark.slow
def test_a_module_that_the_host_configured_is_pointed_out(tmp_path):
    main = """
        import shop
        from gateway import Gateway
        shop.CURRENCY = "TWD"
        policy = {"version": 1, "name": "t", "tools": {"currency": {"effect": "read"}}}
        print(Gateway(policy, tools=[shop.currency]).session().call("currency", {}).content)
    """
    write(
        tmp_path, {"main.py": main, "shop.py": "CURRENCY = 'EUR'\ndef currency(): return CURRENCY"}
    )
    assert "`shop.CURRENCY` does not have the value" in run_script(tmp_path)


@pytest.mark.slow
def test_a_reload_keeps_memory_unless_the_grants_change(guard, tmp_path):
    tools = [add_todo, list_todos]
    gateway = guard(*tools, mode="warm")
    session = gateway.session()
    session.call("add_todo", {"text": "a"})
    gateway.reload(policy_for(tools, {"mode": "warm"}, timeout="50s"))
    with pytest.raises(SandboxError):
        gateway.reload(policy_for(tools, {"mode": "warm", "setup": "absent_module:start"}))
    assert session.call("list_todos", {}).content == '["a"]'
    gateway.reload(policy_for(tools, {"mode": "warm", "read": [str(tmp_path)]}))
    assert "its grants were changed" in session.call("list_todos", {}).content


def test_what_cannot_be_shipped_is_named_at_the_start(confined):
    def locked() -> None:
        with LOCK:
            pass

    with pytest.raises(SandboxError, match=r"`locked`.*LOCK` \(a lock\).*setup.*sandbox: none"):
        confined(rate, locked)


def test_a_credential_is_shipped_only_if_granted(confined, monkeypatch):
    def pay() -> int:
        return len(KEY)

    monkeypatch.setenv("PAYMENTS_KEY", KEY)
    with pytest.raises(SandboxError, match=r"KEY` holds the value of PAYMENTS_KEY") as raised:
        confined(pay)
    assert KEY not in str(raised.value)
    assert value_of(confined(pay, env=["PAYMENTS_KEY"]).call("pay", {})) == len(KEY)


def load_basket():
    global database
    database = []


def test_a_change_to_data_that_setup_built_is_pointed_out(confined):
    def put() -> None:
        database.append("pear")

    def count() -> int:
        return len(database)

    session = confined(put, count, setup=f"{__name__}:load_basket")
    assert "discarded" in session.call("put", {}).content
    assert session.call("count", {}).content == "0"
