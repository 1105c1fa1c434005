"""Stores that the release with format version 1 has made (v1/make.py) work after the migration."""

import contextlib
import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gateway import ApprovalError, Gateway, SessionError, StoreError
from gateway.api.balances import balances
from gateway.base import clock
from gateway.store import Store, migration
from tests.audit.logs import verdicts
from tests.audit.shop import audit, listed, sql
from tests.store.server import connect
from tests.store.v1.make import ANA, HERE, NOW, POLICY, RESPONSE, SCHEMA, tools
from tests.support import ROOT, cli, records, stored_bytes

pytestmark = pytest.mark.both_stores


@pytest.fixture(autouse=True)
def ids(store_path, monkeypatch):
    """Put the fixture in the test's store, and give the ids of its calls."""
    if isinstance(store_path, Path):
        for file in HERE.glob("gateway.db*"):
            shutil.copy(file, store_path.parent)
    else:
        monkeypatch.setattr("gateway.store.postgres.liveness.GRACE", 0)
        dump = (HERE / "postgresql.sql").read_text()
        with connect(store_path) as connection:
            connection.execute(dump.replace(SCHEMA, store_path.partition("?schema=")[2]))
    name = "sqlite" if isinstance(store_path, Path) else "postgresql"
    before = clock.override.set(lambda: NOW)
    yield json.loads((HERE / f"{name}.json").read_text())
    clock.override.reset(before)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def gateway(ids, ran):
    with Gateway(POLICY, tools=tools(ran)) as opened:
        yield opened


@pytest.fixture
def chat(gateway):
    return gateway.session(id="chat")


def version():
    with contextlib.closing(Store(create=False)) as store:
        return store.database.format_version()


def spent():
    with contextlib.closing(Store()) as store:
        return {
            (row["budget"], row["by"] or row["session"]): row["spent"] for row in balances(store)
        }


def test_each_request_runs_once_and_only_for_its_owner(gateway, chat, ids, ran):
    assert [request.id for request in gateway.approvals.list()] == [ids["waiting"]]
    assert chat.call("send", {"to": "waiting"}, wait=False).id == ids["waiting"]
    gateway.approvals.approve(ids["waiting"])
    for name in ("waiting", "approved", "finished"):
        with pytest.raises(SessionError):
            gateway.session(context={"customer": "eve"}).resume(ids[name])
        results = (
            gateway.session(context=ANA).resume(ids[name]),
            chat.resume(ids[name]),
            chat.call("send", {"to": name}, call_id=name),
        )
        assert {(one.id, one.content) for one in results} == {(ids[name], f"sent to {name}")}
    assert ran == [("send", "waiting"), ("send", "approved")]


def test_a_rejection_stands(gateway, chat, ids, ran):
    assert "Not now." in chat.resume(ids["rejected"]).content
    assert chat.call("send", {"to": "rejected"}, wait=False).status == "rejected"
    with pytest.raises(ApprovalError, match="rejected by Bo"):
        gateway.approvals.approve(ids["rejected"])
    assert ran == []


def test_grants_cover_their_session_or_their_owner(gateway, chat, ran):
    def send(session, to):
        return session.call("send", {"to": to}, wait=False).status

    assert len(gateway.approvals.grants()) == 2
    assert send(gateway.session(context=ANA), "session grant") == "pending"
    assert send(gateway.session(context={"customer": "eve"}), "timed grant") == "pending"
    assert send(chat, "session grant") == send(gateway.session(context=ANA), "timed grant") == "ok"
    assert ran == [("send", "session grant"), ("send", "timed grant")]


def test_memory_is_kept(chat):
    def verdict(tool, **args):
        return chat.check(tool, args).verdict

    assert [verdict("cancel", id=id) for id in ("A1", "A2", "A3")] == ["deny", "allow", "deny"]
    assert verdict("post", to="ana@example.com") == "allow"
    assert verdict("post", to="eve@example.com") == "deny"


def test_stored_results_are_handed_out_and_nothing_is_charged_again(gateway, chat, ids, ran):
    before = spent()
    assert before["daily", "ana"] == before["each", "chat"] == "41"
    assert before["model", None] == "0.02"
    for session in (chat, gateway.session(context=ANA)):
        assert "receipt for 1" in str(session.handle(RESPONSE))
    again = chat.call("pay", {"amount": 20}, call_id="paid", wait=False)
    assert (again.id, again.value) == (ids["paid"], "receipt for 20")
    assert chat.call("pay", {"amount": 1}, wait=False).rule == "already succeeded"
    assert chat.call("pay", {"amount": 21}).status == "over_budget"
    assert (spent(), ran) == (before, [])


@pytest.mark.parametrize(("call_id", "amount"), [("unknown", 13), ("running", 7)])
def test_a_call_that_may_have_run_does_not_run_again(gateway, chat, ran, call_id, amount):
    assert chat.call("pay", {"amount": amount}, call_id=call_id).status == "unknown"
    identical = gateway.session(context=ANA).call("pay", {"amount": amount}, wait=False)
    assert (identical.status, identical.rule, ran) == ("pending", "after unknown", [])


def test_a_token_and_its_idempotency_key_work(ids, ran):
    from tests.server.harness import serving

    with serving(POLICY, tools(ran)) as node:
        client, key = node.client(ids["secret"]), {"idempotency-key": "key-1"}
        same, other = (
            client.post("/v1/calls", json={"tool": "pay", "args": {"amount": amount}}, headers=key)
            for amount in (3, 4)
        )
    assert (same.json()["id"], same.json()["content"]) == (ids["keyed"], "receipt for 3")
    assert (other.status_code, ran) == (422, [])


def test_no_call_repeats_though_the_log_was_pruned(store_path, ids, ran):
    assert listed()  # in PostgreSQL, this gives the newest records their positions
    sql(store_path, "DELETE FROM records")
    with Gateway(POLICY, tools=tools(ran)) as gateway:
        chat = gateway.session(id="chat")
        assert chat.resume(ids["finished"]).content == "sent to finished"
        assert chat.call("pay", {"amount": 20}, call_id="paid", wait=False).status != "ok"
        other = gateway.session(context=ANA)
        assert other.call("send", {"to": "timed grant"}, wait=False).status != "ok"
    assert ran == []


def test_reading_the_log_migrates_nothing_and_the_log_verifies(store_path, ids, tmp_path):
    statuses = {call["id"]: call["status"] for call in listed()}
    assert [statuses[ids[name]] for name in ("paid", "rejected")] == ["ok", "rejected"]
    for command in (["show", "chat"], ["stats"], ["report", "-o", tmp_path / "r"], ["checkpoint"]):
        assert audit(*command).exit_code == 0
    assert "Pass --yes" in audit("prune", "--before", "now").stderr
    assert (verdicts(store_path), version()) == ((0, 0), 1)
    Gateway(POLICY, tools=tools([])).close()
    assert (verdicts(store_path), version()) == ((0, 0), 2)


def contents(store_path):
    if not isinstance(store_path, Path):
        return sorted(stored_bytes(store_path))
    names = sql(store_path, "SELECT name, sql FROM sqlite_master WHERE type = 'table'")
    return names, [sql(store_path, f"SELECT * FROM {name}") for name, _ in names]


@contextlib.contextmanager
def older_gateway(store_path, *, has_chain=False, schema=None):
    """Hold a lock as a live gateway of format version 1 does."""
    name = next(record["owner"] for record in records() if "owner" in record)
    if isinstance(store_path, Path):
        (folder := store_path.with_name("gateway.db.owners")).mkdir()
        with (folder / name).open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        return  # the file stays, as after `kill -9`

    def key(lock, size):
        text = ascii((schema or store_path.partition("?schema=")[2], lock)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=size).digest(), signed=True)

    with connect(store_path) as server:
        if has_chain:
            server.execute("SELECT pg_advisory_lock(%s, 1)", (key("chains", 4),))
        else:
            server.execute("SELECT pg_advisory_lock_shared(%s)", (key(("owner", name), 8),))
        yield
        server.execute("SELECT pg_advisory_unlock_all()")


def test_nothing_is_migrated_while_an_older_gateway_lives(store_path, ids, ran):
    with older_gateway(store_path):
        before = contents(store_path)
        with pytest.raises(StoreError, match="Stop every older gateway"):
            Gateway(POLICY, tools=tools(ran))
        refused = cli("budgets")
        assert refused.returncode and "older release" in refused.stderr
        assert (version(), contents(store_path)) == (1, before)
    with Gateway(POLICY, tools=tools(ran)) as gateway:
        assert gateway.session(id="chat").resume(ids["approved"]).ok


@pytest.mark.one_store("postgresql")
def test_an_older_gateway_that_has_made_no_call_is_noticed(store_path):
    with older_gateway(store_path, has_chain=True), pytest.raises(StoreError, match="older"):
        Store()


@pytest.mark.one_store("postgresql")
def test_the_gateways_of_another_schema_are_not_in_the_way(store_path):
    with (
        older_gateway(store_path, schema="other"),
        older_gateway(store_path, has_chain=True, schema="other"),
    ):
        Store().close()
    assert version() == 2


def test_a_failed_migration_leaves_version_1_whole(store_path, ids, ran, monkeypatch):
    before = contents(store_path)
    with monkeypatch.context() as patch:
        patch.setattr(migration, "_OLD_TABLES", f"{migration._OLD_TABLES};\nDROP TABLE absent")
        with pytest.raises(StoreError, match="absent"):
            Store()
    assert (version(), contents(store_path)) == (1, before)
    with Gateway(POLICY, tools=tools(ran)) as gateway:
        assert gateway.session(id="chat").resume(ids["approved"]).ok


@pytest.mark.slow
def test_several_processes_may_migrate_at_once(store_path, ids, ran):
    program = "from gateway.store import Store; print(flush=True); input(); Store().close()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", program]
        children = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.write(b"\n")
            child.stdin.flush()
    assert [child.returncode for child in children] == [0] * 4
    with Gateway(POLICY, tools=tools(ran)) as gateway:
        assert gateway.session(id="chat").resume(ids["approved"]).ok
    assert (ran, verdicts(store_path)) == ([("send", "approved")], (0, 0))
