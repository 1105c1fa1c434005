"""Each lock on PostgreSQL, with no luck in it: one commit is held back while a rival starts."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from gateway import Gateway, StoreError, Tool, ToolError
from gateway.audit import prune
from gateway.base.caller import Caller, run_blocking
from gateway.core.states import CallState
from gateway.core.types import StoredCall
from gateway.runtime import recovery, snapshot
from gateway.runtime.messages import ModelUse, ReplayKey
from gateway.server.sessions import TimedTurns
from gateway.store import Store, retention
from gateway.store.database import InDoubt
from gateway.store.pins import Pins
from gateway.store.postgres.database import PostgresDatabase, Transaction
from gateway.store.tokens import Tokens
from tests.runtime.scripted import request_approval, submit
from tests.store.server import connect
from tests.support import eventually, policy, records, reply

pytestmark = pytest.mark.one_store("postgresql")

DECISION, OUTCOME = '"kind":"decision"', '"kind":"outcome"'
WAITING_FOR = "SELECT locktype FROM pg_locks WHERE NOT granted AND %s = ANY(pg_blocking_pids(pid))"


@pytest.fixture
def text_of(monkeypatch):
    """All the statements of a transaction, sent or not."""
    sent, send = defaultdict(list), Transaction.send

    def noting(current, statement):
        sent[current] += [*current.unsent, statement]
        return send(current, statement)

    monkeypatch.setattr(Transaction, "send", noting)
    return lambda current: repr(sent[current] + current.unsent)


@pytest.fixture
def overlap(store_path, monkeypatch, text_of):
    """Stops `first` just before it commits the text `at`, and checks that `second` waits for it."""

    def run(first, at, second, lock="advisory"):
        holders, go_on, commit = [], threading.Event(), PostgresDatabase._commit

        def commit_later(database, current):
            if not holders and at in text_of(current):
                holders.append(database.rows("SELECT pg_backend_pid()")[0][0])
                go_on.wait(60)
            commit(database, current)

        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(PostgresDatabase, "_commit", commit_later)
            try:
                with connect(store_path) as server:
                    earlier = pool.submit(first)
                    eventually(lambda: holders or earlier.done())
                    assert holders, f"it committed no {at}, and gave {earlier.result()}"
                    later = pool.submit(second)
                    waits = eventually(
                        lambda: later.done() or server.execute(WAITING_FOR, holders).fetchall()
                    )
            finally:
                go_on.set()
        assert waits == [(lock,)]
        return earlier.result(), later.result()

    return run


class Till:
    def __init__(self):
        self.ran = []

        def work(amount: int = 1, how: str = "works"):
            if how == "declines":
                raise ToolError("Declined.")
            self.ran.append(amount)
            if how == "drops":
                raise ConnectionError

        tools = {
            "look": {"effect": "read"},
            "note": {"effect": "write"},
            "pay": {"effect": "write", "spend": {"money": "args.amount"}},
            "once": {"effect": "write", "rules": [{"deny": "history('once') >= 1"}]},
            "send": {"effect": "irreversible", "rules": [{"ask": "!trusted(args.how)"}]},
        }
        budgets = {"money": {"limit": 10, "per": "month"}}
        budgets["model"] = {"limit": 10, "per": "month", "meters": "model"}
        given = [Tool.from_function(work, name=name) for name in tools]
        self.gateway = Gateway(policy(tools, budgets=budgets), tools=given)
        self.one, self.other = self.gateway.session(id="one"), self.gateway.session(id="other")
        self.runtime, self.store = self.gateway._runtime, self.gateway._runtime.store

    def spent(self):
        return sum(balance.used for balance in self.store.counters.current())


@pytest.fixture
def till():
    made = Till()
    with made.gateway:
        yield made


@pytest.fixture
def store():
    opened = Store(None)
    _ = opened.keys
    yield opened
    opened.close()


def stored_result(store, find, *names):
    with store.transaction():
        return find(store, *names)


def test_two_calls_cannot_both_take_the_last_of_a_budget(till, overlap):
    results = overlap(
        lambda: till.one.call("pay", {"amount": 6}),
        DECISION,
        lambda: till.other.call("pay", {"amount": 7}),
    )
    assert ([result.status for result in results], till.spent()) == (["ok", "over_budget"], 6)


def test_what_is_given_back_is_not_lost_to_a_reserve(till, overlap):
    overlap(
        lambda: till.one.call("pay", {"amount": 3, "how": "declines"}),
        OUTCOME,
        lambda: till.other.call("pay", {"amount": 2}),
    )
    assert till.spent() == 2


def test_a_response_seen_twice_at_once_is_charged_once(till, overlap):
    def charge():
        till.one._session.models.charge(ModelUse("model", "response", Decimal(3)))

    overlap(charge, '"kind":"model"', charge)
    assert till.spent() == 3


def test_a_sub_agent_cannot_slip_past_a_rule_that_counts(till, overlap):
    child = till.one.child()
    overlap(lambda: till.one.call("once"), DECISION, lambda: child.call("once", {"amount": 2}))
    assert till.ran == [1]


@pytest.mark.parametrize("tool", ["look", "note"])
def test_one_key_names_one_call_whatever_comes_with_it(till, overlap, tool):
    origin = ReplayKey(None, "call", digest="key")
    first, second = overlap(
        lambda: submit(till.one, tool, {"amount": 1}, origin).result,
        DECISION,
        lambda: submit(till.other, tool, {"amount": 2}, origin).result,
    )
    assert (second.id, till.ran) == (first.id, [1])


def test_identical_calls_open_one_request(till, overlap):
    overlap(
        lambda: till.one.call("send", wait=False),
        DECISION,
        lambda: request_approval(till.other, "send", {"amount": 1}, ReplayKey("scope", "call")),
    )
    assert len(till.gateway.approvals.list()) == 1


def test_an_identical_call_learns_that_the_first_is_ending_unknown(till, overlap):
    results = overlap(
        lambda: till.one.call("note", {"how": "drops"}),
        OUTCOME,
        lambda: till.other.call("note", {"how": "drops"}, wait=False),
    )
    assert ([result.status for result in results], till.ran) == (["unknown", "pending"], [1])


@pytest.mark.parametrize(
    "change",
    [
        lambda till: till.one.new_turn(),
        lambda till: till.one.trust("words"),
        lambda till: till.one._session.taint("a page"),
        lambda till: till.one.handle(reply(stop="pause_turn")),
        lambda till: till.one.call("look", call_id="earlier"),
        lambda till: till.gateway.session(id="one", context={"user": "ann"}),
    ],
    ids=["new turn", "trust", "taint", "step", "stored result", "context"],
)
def test_a_session_does_not_change_under_a_decision(till, overlap, change):
    till.one.call("look", call_id="earlier")
    result, _ = overlap(lambda: till.one.call("note"), DECISION, lambda: change(till))
    assert result.ok


def test_a_session_does_not_change_under_an_outcome(till, overlap):
    result, _ = overlap(lambda: till.one.call("note"), OUTCOME, till.one.new_turn)
    assert result.ok


def test_an_outcome_that_is_written_late_takes_the_same_locks(till, overlap, text_of, monkeypatch):
    commit, doubts = PostgresDatabase._commit, [InDoubt("It went away.", lambda: True)]

    def commit_in_doubt(database, current):
        admits = DECISION in text_of(current)
        commit(database, current)
        if admits and doubts:
            raise doubts.pop()

    monkeypatch.setattr(PostgresDatabase, "_commit", commit_in_doubt)
    overlap(
        lambda: (till.one.call("pay"), till.store.retry_queue.flush()),
        OUTCOME,
        lambda: till.gateway.session(id="one"),
    )
    assert (till.ran, till.spent()) == ([], 0)


def test_a_call_that_is_ending_is_seen_with_its_result(till, overlap):
    result, stored = overlap(
        lambda: submit(till.one, "look", {"amount": 1}, ReplayKey(None, "", digest="key")).result,
        OUTCOME,
        lambda: stored_result(
            till.store, snapshot.find_by_key, ["key"], till.one._session.identity
        ),
    )
    assert stored[0].result == result


def test_a_request_that_is_ending_is_seen_with_its_result(till, overlap):
    request = till.store.requests.find(till.one.call("send", wait=False).id)
    _, stored = overlap(
        lambda: recovery.end_overdue_requests(till.store, request.expires),
        OUTCOME,
        lambda: stored_result(till.store, snapshot.find_by_id, request.id),
    )
    assert stored.result.status == "expired"


def test_a_request_that_is_being_answered_is_seen_with_its_answer(till, overlap):
    id = till.one.call("send", wait=False).id
    request = till.store.requests.find(id)
    _, ended = overlap(
        lambda: till.gateway.approvals.approve(id),
        '"kind":"answer"',
        lambda: recovery.end_overdue_requests(till.store, request.expires),
        lock="transactionid",
    )
    assert not ended and till.one.resume(id).ok


def test_answers_take_turns_since_a_grant_answers_other_requests(till, overlap):
    first, second = (till.one.call("send", {"amount": n}, wait=False).id for n in (1, 2))
    desk = till.gateway.approvals
    overlap(lambda: desk.approve(first), '"kind":"answer"', lambda: desk.approve(second))
    assert not desk.list()
    third = till.one.call("send", {"amount": 3}, wait=False).id
    overlap(lambda: desk.approve(third), '"kind":"answer"', lambda: desk.withdraw("ann", by="bob"))


@pytest.mark.parametrize("name", ["digest", ("session", "root")])
def test_an_abandoned_call_is_settled_under_the_locks_of_a_live_one(
    store, overlap, name, monkeypatch
):
    monkeypatch.setattr("gateway.store.postgres.liveness.GRACE", 0)
    names = ("test", "child", "root", "", "pay", "write", "digest", "", "gone", 0, "call")
    with store.transaction():
        store.calls.move(CallState.NEW, StoredCall("call", CallState.RUNNING, *names))

    def marks():
        with store.transaction(), store.transaction(name):
            return store.calls.marks("root", "", lambda: "digest")

    assert overlap(lambda: recovery.recover(store), OUTCOME, marks)[1] == {"unknown": "call"}


@pytest.mark.parametrize("table", ["grants", "writers"])
def test_sweeps_take_turns_since_they_could_meet_rows_in_any_order(store, overlap, table):
    with store.transaction():
        store.database.change("INSERT INTO grants VALUES ('lapsed', '', '', '', 1, '')")

    def sweep():
        recovery.recover(store)

    overlap(sweep, f"DELETE FROM {table}", sweep)


def test_one_prune_at_a_time(till, overlap):
    till.one.call("look")
    before = till.store.true_time() + 1

    def remove():
        prune.prune(till.store, before, "ann")

    with pytest.raises(StoreError, match="Another process is pruning"):
        overlap(remove, "DELETE FROM records", remove)


@pytest.mark.parametrize("id", ["one", "child"])
def test_a_session_is_not_forgotten_while_it_or_its_root_is_opened(till, overlap, id):
    till.one.child(id="child")
    overlap(
        lambda: till.gateway.session(id=id, context={"user": "ann"}),
        "INSERT INTO sessions",
        lambda: prune._forget_sessions(till.store, {"child"}, set()),
    )
    assert till.store.sessions.find("test", "child").context == (None if id == "child" else {})


def test_a_stored_result_is_dropped_once(till, overlap):
    till.one.call("look", call_id="a")

    def drop():
        return sum(retention.expire_results(till.store.database, till.store.now() + 9))

    assert overlap(drop, "DELETE FROM results", drop) == (1, 0)


def test_a_name_keeps_the_first_value_claimed_for_it(store, overlap):
    claims = overlap(
        lambda: store.claims.claim("name", "first"),
        "INSERT INTO claims",
        lambda: store.claims.claim("name", "second"),
    )
    assert claims == ("first", "first")


def test_a_definition_is_pinned_once_and_accepted_as_it_was_seen(store, overlap):
    pins = Pins(store)

    def offer(text):
        return lambda: pins.compare("test", "server", {"tool": text})

    _, (change,) = overlap(offer("first"), "INSERT INTO pins", offer("second"))
    accepted = overlap(lambda: pins.accept(change, "ann"), '"kind":"pin"', offer("second"))
    assert accepted == (True, [])


def test_a_sign_in_goes_with_a_token_that_is_revoked_meanwhile(store, overlap):
    tokens = Tokens(store, "test")
    _, token = tokens.create("approver", "ann", by="ann")
    overlap(
        lambda: tokens.sign_in(token, 60),
        "INSERT INTO tokens",
        lambda: tokens.revoke(token, by="ann"),
    )
    assert store.database.rows("SELECT id FROM tokens") == []
    assert [record["event"] for record in records("token")] == ["created", "revoked"]


def test_two_nodes_cannot_both_begin_a_tokens_turn(till, overlap):
    _, token = Tokens(till.store, "test").create("agent", "bot", by="ann")
    who = till.one._session.identity
    overlap(
        lambda: run_blocking(TimedTurns(till.runtime).end_if_due(token, who, Caller())),
        "INSERT INTO claims",
        lambda: run_blocking(TimedTurns(till.runtime).end_if_due(token, who, Caller())),
    )
    assert records("session") == []
