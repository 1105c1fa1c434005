"""A policy's `retention`, and the erasure of a user."""

import contextlib
import time

import pytest

from gateway import Gateway, LimitReached, PolicyError, SessionError
from gateway.base import clock
from gateway.policy.model import Retention
from gateway.runtime import retention
from gateway.store.tokens import Tokens
from tests.audit.logs import bodies, export, opened, verdicts
from tests.audit.shop import audit, listed, sql
from tests.audit.test_kit import check_schemas
from tests.support import ROOT, eventually, policy, records, reply, stored_bytes

pytestmark = pytest.mark.both_stores

DAY = 86400
TOOLS = {
    "look": {"effect": "read", "remember": [{"fact": "seen"}]},
    "post": {"effect": "write", "rules": [{"deny": "session.tainted && !trusted(args.to)"}]},
    "pay": {
        "effect": "irreversible",
        "rules": [{"allow": "args.amount < 100"}],
        "spend": {"each": 1, "monthly": 1},
    },
}
BUDGETS = {
    "each": {"limit": 9, "per": "session"},
    "monthly": {"limit": 9, "per": "month", "by": "context.email"},
}
ANA = {"user": "ana", "tenant": "acme", "context": {"email": "ana@example.com"}}
OF_SESSIONS = ("facts", "texts", "words", "grants", "marks")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def start(paid, monkeypatch):
    monkeypatch.setattr("gateway.store.retention._BATCH", 2)
    monkeypatch.setattr("gateway.store.sessions._TRUSTED_FOR", -1)

    def look():
        return "a page"

    def post(to: str):
        return "posted"

    def pay(amount: int):
        paid.append(amount)
        if amount == 13:
            raise ConnectionError
        return f"receipt for {amount}"

    def start(name="test", **limits):
        rules = policy(TOOLS, name=name, budgets=BUDGETS, limits={"calls": 99}, retention=limits)
        return stack.enter_context(Gateway(rules, tools=[look, post, pay]))

    with contextlib.ExitStack() as stack:
        yield start


def use(gateway, id="chat", **owner):
    """Leave some of everything that a session can hold."""
    session = gateway.session(id=id, **ANA | owner)
    session.trust("write to bo")
    assert session.child(id=f"{id} child").call("look").ok
    assert session.call("pay", {"amount": 1}, call_id="first").ok
    waiting = session.call("pay", {"amount": 100}, wait=False).id
    gateway.approvals.approve(waiting, grant="session")
    assert session.resume(waiting).ok
    return session


def expire(days, name="test", **limits):
    with opened() as store:
        now = store.true_time() + days * DAY
        retention.apply(store, name, Retention(**limits), now, lambda: None)


def counts(store, *tables):
    return [sql(store, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def test_an_idle_session_ends_and_a_late_comer_is_refused(start, store_path, paid):
    gateway = start()
    session = use(gateway)
    before = counts(store_path, "counters", *OF_SESSIONS)
    assert all(before)
    expire(89, sessions="90d")
    assert counts(store_path, "counters", *OF_SESSIONS) == before
    expire(91, sessions="90d")
    assert counts(store_path, "counters", *OF_SESSIONS) == [1, 0, 0, 0, 0, 0]
    for tool, args in (("post", {"to": "eve"}), ("pay", {"amount": 1}), ("look", {})):
        assert session.call(tool, args).rule == session.check(tool, args).rule == "session ended"
    with pytest.raises(LimitReached, match="has ended"):
        session.handle(reply(("look", {})))
    for id in ("chat", "chat child"):
        with pytest.raises(SessionError, match="has ended"):
            gateway.session(id=id, **ANA)
    with pytest.raises(SessionError, match="has ended"):
        session.child()
    assert paid == [1, 100]


def test_a_session_in_use_does_not_end(start, store_path):
    gateway = start()
    with opened() as store:
        token = Tokens(store, "test").create("agent", "a", by="test")[1]
    ids = ("idle", "calls", "child calls", "waits", token.id)
    sessions = {id: gateway.session(id=id, **ANA) for id in ids}
    child = sessions["child calls"].child()
    assert sessions["waits"].call("pay", {"amount": 100}, wait=False).status == "pending"
    sql(store_path, "UPDATE sessions SET used = 0")
    assert sessions["calls"].call("look").ok and child.call("look").ok
    expire(0, sessions="1d")
    assert [id for id in ids if not sessions[id].call("look").ok] == ["idle"]


def test_replay_keys_last_until_their_own_limit(start, store_path, paid):
    gateway, turn = start(), reply(("pay", {"amount": 5}))
    session = use(gateway)
    session.handle(turn)
    assert session.call("pay", {"amount": 13}, call_id="lost").status == "unknown"
    expire(9, results="7d", sessions="7d", replay_keys="20d")
    assert "no longer kept" in str(gateway.session(**ANA).handle(turn))
    tables = ("calls", "replay_keys", "requests", "claims")
    assert all(counts(store_path, *tables))
    waiting = gateway.session(**ANA).call("pay", {"amount": 200}, wait=False).id
    expire(22, replay_keys="20d")
    assert counts(store_path, *tables) == [1, 0, 1, 1]
    assert gateway.session(**ANA).call("pay", {"amount": 13}, wait=False).rule == "after unknown"
    gateway.approvals.approve(waiting)
    assert gateway.session(**ANA).resume(waiting).ok
    assert paid == [1, 100, 5, 13, 200]
    expire(22, replay_keys="20d")  # claims outlast the oldest call, and a new call is waiting
    assert counts(store_path, *tables) == [1, 0, 1, 1]
    gateway.erase("ana", tenant="acme")
    expire(22, replay_keys="20d")
    assert counts(store_path, *tables) == [0, 0, 0, 0]


def test_one_policys_limits_leave_anothers_data_alone(start, store_path):
    use(start())
    other = use(start("other"))  # its session has the same id
    other.handle(reply(("look", {})))
    expire(9, results="1d", sessions="1d", replay_keys="1d")
    assert other.call("pay", {"amount": 1}, call_id="first").value == "receipt for 1"
    assert other.call("pay", {"amount": 1}, wait=False).rule == "already succeeded"
    assert [other.check("post", {"to": to}).verdict for to in ("bo", "eve")] == ["allow", "deny"]
    assert counts(store_path, "claims", "grants") == [1, 1]


def test_the_log_is_pruned_only_as_far_as_every_policy_allows(start, store_path, capsys):
    gateway = start(log="10d")
    gateway.session().call("look")
    start("other").session().call("look")
    gateway.session().call("look")

    def left_after(days):
        expire(days, log="10d")
        return [call["policy"] for call in listed()]

    assert left_after(9) == ["test", "other", "test"]
    assert left_after(12) == left_after(999) == ["other", "test"]
    assert "`other`, which sets no limit" in capsys.readouterr().err
    start("other", log="2y")
    assert left_after(700) == ["other", "test"]
    assert left_after(740) == []
    assert verdicts(store_path) == (0, 0)
    assert records("prune")[-1]["by"] == "the retention of test"


def test_a_log_that_does_not_verify_is_not_pruned(start, store_path, capsys):
    use(start(log="1d"))
    sql(store_path, "UPDATE records SET hash = 'x' WHERE position = 3")
    before = bodies(store_path)
    expire(9, log="1d")
    assert bodies(store_path) == before
    assert "fails verification" in capsys.readouterr().err


@pytest.mark.parametrize(("days", "ended"), [(0, ["old"]), (999, ["old"]), (-999, [])])
def test_a_gateway_applies_its_limits_by_the_earlier_clock(start, store_path, days, ended):
    for id in ("old", "new"):
        start().session(id=id)
    sql(store_path, "UPDATE sessions SET used = used - ? WHERE id = 'old'", (9 * DAY,))
    before = clock.override.set(lambda: time.time() + days * DAY)
    try:
        start(sessions="7d")
    finally:
        clock.override.reset(before)
    eventually(lambda: sql(store_path, "SELECT 1 FROM meta WHERE name = 'retention applied test'"))
    assert [
        id for (id,) in sql(store_path, "SELECT id FROM sessions WHERE state != 'open'")
    ] == ended


@pytest.mark.one_store("sqlite")
@pytest.mark.parametrize(
    ("limits", "fix"), [({"log": 90}, "1h or more"), ({"results": "1y"}, "30d")]
)
def test_a_limit_out_of_range_does_not_load(start, limits, fix):
    with pytest.raises(PolicyError, match=fix):
        start(**limits)


def test_erasure_removes_one_users_values_and_loosens_nothing(start, store_path, paid, tmp_path):
    gateway, turn = start(), reply(("pay", {"amount": 5}))
    session = use(gateway)
    session.handle(turn)
    waiting = session.call("pay", {"amount": 200}, wait=False).id
    gateway.approvals.approve(waiting, grant=3600)
    namesake = use(gateway, "other", tenant="globex", context={"email": "other@example.com"})
    with opened() as store:
        secret, _ = Tokens(store, "test").create("agent", "a", by="test", **ANA)
    spent = sorted(sql(store_path, "SELECT budget, period, split, used FROM counters"))

    done = gateway.erase("ana", tenant="acme", by="Bo")
    expected = {"sessions": 2, "requests": 1, "results": 4, "grants": 2, "tokens": 1, "running": 0}
    assert vars(done) == expected
    assert records("erase")[0].items() >= (expected | {"user": "ana", "by": "Bo"}).items()
    check_schemas(export(store_path, tmp_path / "log"), ROOT / "audit/v1")
    assert not any(b"ana@example.com" in data for data in stored_bytes(store_path))
    with opened() as store:
        assert Tokens(store).find(secret) is None
        assert [store.sessions.find("test", id).context for id in ("chat", "chat child")] == [
            None
        ] * 2
    for table in ("texts", "words", "facts WHERE name = 'seen'"):
        assert sql(store_path, f"SELECT DISTINCT session FROM {table}") == [("other",)]
    assert sorted(sql(store_path, "SELECT budget, period, split, used FROM counters")) == spent

    assert session.call("post", {"to": "bo"}).status == "denied"
    assert session.call("pay", {"amount": 2}).rule == "session ended"
    again = gateway.session(**ANA)
    assert "no longer kept" in str(again.handle(turn))
    assert again.resume(waiting).status == "denied"
    assert namesake.call("pay", {"amount": 1}, call_id="first").value == "receipt for 1"
    assert paid == [1, 100, 5, 1, 100]


def test_erasure_leaves_the_label_of_a_namesake_in_another_tenant(store_path):
    def pay():
        return "paid"

    budgets = {"each": {"limit": 9, "per": "day", "by": "session.tenant + '/' + session.user"}}
    rules = policy({"pay": {"effect": "write", "spend": {"each": 1}}}, budgets=budgets)
    with Gateway(rules, tools=[pay]) as gateway:
        for tenant in ("acme", "globex"):
            assert gateway.session(user="ana", tenant=tenant).call("pay").ok
        gateway.erase("ana", tenant="acme")
    labels = sorted(sql(store_path, "SELECT label FROM counters WHERE budget = 'each'"))
    assert labels == [("[erased]",), ("globex/ana",)]


def test_the_command_asks_first_and_covers_every_policy(start):
    sessions = [use(start(name)) for name in ("test", "other")]
    assert "Pass --yes" in audit("erase", "ana", "--tenant", "acme").stderr
    assert "Check --tenant" in audit("erase", "ana", "--yes").stderr
    assert all(session.call("look").ok for session in sessions)
    assert "Erased 4 sessions" in audit("erase", "ana", "--tenant", "acme", "--yes").stdout
    assert not any(session.call("look").ok for session in sessions)


def test_erasure_reports_a_running_call_and_can_be_repeated(store_path):
    found = []

    def slow():
        found.append(gateway.erase("ana"))

    with Gateway(policy({"slow": {"effect": "write"}}), tools=[slow]) as gateway:
        assert gateway.session(user="ana").call("slow", call_id="1").ok
        assert (found[0].running, gateway.erase("ana").results) == (1, 1)
