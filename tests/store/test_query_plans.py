"""No statement on a call's path reads rows in proportion to the number of users."""

import contextlib
import re
import sqlite3

from gateway import Gateway
from gateway.store.maintenance import Maintenance
from gateway.store.sqlite.database import SqliteDatabase
from tests.adapters.loopback import body_of, calls, says
from tests.support import policy

# A plan that has no condition, or one that all of a policy's users meet.
READS_ALL = re.compile(
    r"SCAN (?!CONSTANT)|SEARCH (?!.*\b(?:id|call|key|name|session|digest|split|user_id)=)"
)
# These read the log's last row, a few settings, and an index of only the calls that are running.
BOUNDED = re.compile(
    r"SEARCH records: .*max\(position\)|SCAN meta:|SCAN calls USING INDEX calls_running:"
)

TOOLS = {
    "look": {"effect": "read", "remember": [{"fact": "order", "key": "args.id"}]},
    "pay": {
        "effect": "irreversible",
        "spend": {"paid": 1, "in_session": 1},
        "rules": [
            {"require": 'known("order", args.id)'},
            {"deny": 'history("pay", "id", args.id) > 5'},
            {"ask": "session.tainted && !trusted(args.id)"},
        ],
    },
}
BUDGETS = {
    "paid": {"limit": 100, "per": "day", "by": "session.user"},
    "in_session": {"limit": 100, "per": "session"},
    "model_usd": {"limit": 100, "per": "day", "by": "session.user"},
}


def look(id: str):
    return {"id": id}


def pay(id: str):
    if id == "lost":
        raise ConnectionError


def make_every_kind_of_call(gw):
    session, other = (gw.session(id=id, user="ann", tenant="acme") for id in ("one", "other"))
    session.trust("Pay it.")
    reply = body_of(calls(*[("look", {"id": id}) for id in ("A7", "B2", "lost")]), "anthropic")
    for each in (session, other, session.child()):
        each.handle(reply)
    assert session.check("pay", {"id": "A7"}).verdict == "ask"

    id = session.call("pay", {"id": "B2"}, wait=False).id
    gw.approvals.reject(id)
    assert session.resume(id).status == "rejected"
    session.handle(body_of(says("Done."), "anthropic"))

    id = session.call("pay", {"id": "A7"}, call_id="1", wait=False).id
    assert other.call("look", {"id": "A7"}).ok
    assert other.call("pay", {"id": "A7"}, wait=False).id == id
    assert len(gw.approvals.list(user="ann", tenant="acme")) == 1
    gw.approvals.approve(id, grant=3600, free=["id"])
    assert other.resume(id).ok and session.call("pay", {"id": "A7"}, call_id="1").ok
    assert session.call("pay", {"id": "lost"}, wait=False).status == "unknown"
    gw.approvals.approve(id := session.call("pay", {"id": "lost"}, wait=False).id)
    assert session.resume(id).status == "unknown"


def test_each_statement_of_a_call_finds_its_rows_by_an_index(store_path, monkeypatch):
    statements = {}

    def noting(method):
        def noted(database, sql, parameters=()):
            if not Maintenance.is_running_on_this_thread():
                statements[sql] = parameters
            return method(database, sql, parameters)

        return noted

    rules = policy(TOOLS, budgets=BUDGETS, limits={"calls": 100})
    with Gateway(rules, tools=[look, pay]) as gw, monkeypatch.context() as patch:
        for name in ("rows", "change"):
            patch.setattr(SqliteDatabase, name, noting(getattr(SqliteDatabase, name)))
        make_every_kind_of_call(gw)
    with contextlib.closing(sqlite3.connect(store_path)) as database:
        steps = [
            f"{row[3]}: {sql}"
            for sql, parameters in statements.items()
            for row in database.execute(f"EXPLAIN QUERY PLAN {sql}", parameters)
        ]
    for table in ("sessions", "counters", "calls", "replay_keys", "requests", "grants", "marks"):
        assert any(step.startswith(f"SEARCH {table} ") for step in steps), table
    assert not [step for step in steps if READS_ALL.match(step) and not BOUNDED.match(step)]


def test_refusals_of_a_cached_response_do_not_slow_the_next_user(monkeypatch):
    reply, steps, connect = body_of(calls(("pay", {"id": "A7"})), "anthropic"), [], sqlite3.connect

    def count_step():
        if not Maintenance.is_running_on_this_thread():
            steps[-1] += 1

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(count_step, 1)
        return connection

    steps.append(0)
    monkeypatch.setattr(sqlite3, "connect", counting)
    entry = {"effect": "write", "rules": [{"deny": 'args.id == "A7"'}]}
    with Gateway(policy({"pay": entry}), tools=[pay]) as gw:
        for number in range(100):
            steps.append(0)
            assert gw.session(user=f"u{number}").handle(reply)[-1]["content"][0]["is_error"]
    assert min(steps[-10:]) <= 1.2 * min(steps[2:12])
