"""What only PostgreSQL has. The tests marked `both_stores` cover all that it shares."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import Gateway, PolicyError, StoreError
from gateway.policy.evaluate import FactChange
from gateway.runtime import budgets
from gateway.runtime.memory import SessionMemory
from gateway.store import Store, blocks, locate
from gateway.store.postgres.connection import Connection
from gateway.store.postgres.database import PostgresDatabase
from tests.audit.logs import keep_checkpoint, opened, verdicts
from tests.audit.shop import audit, sql
from tests.store.server import PASSWORD, connect
from tests.support import (
    ROOT,
    cli,
    cli_process,
    eventually,
    logged_calls,
    policy,
    records,
    session_for,
)

pytestmark = pytest.mark.one_store("postgresql")


def pay(amount: int):
    return amount


def paying(effect="write", **options):
    tools = {"pay": {"effect": effect, "spend": {"money": "args.amount"}}}
    budgets = {"money": {"limit": 100, "per": "day", "by": "session.id"}}
    return Gateway(policy(tools, budgets=budgets), tools=[pay], **options)


def write_on_two_chains(store):
    with ThreadPoolExecutor() as pool, store.transaction():
        store.log.append("session", None, {"session": "one"})
        pool.submit(store.log.append, "session", None, {"session": "two"}).result()


class TestStarting:
    @pytest.mark.slow
    def test_many_gateways_start_at_once_on_an_empty_database(self):
        code = "import sys, gateway.store.postgres; print(flush=True); sys.stdin.read(); "
        code += "from gateway.store import Store; store = Store(); store.log.append('x', None, {})"
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
        nodes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(6)]
        for node in nodes:
            node.stdout.readline()
        for node in nodes:
            node.stdin.close()
        assert [node.wait(120) for node in nodes] == [0] * 6
        assert (len(records("x")), cli("audit", "verify").returncode) == (6, 0)

    def test_the_key_must_be_given_and_be_the_same(self, store_path, tmp_path, monkeypatch):
        monkeypatch.delenv("GATEWAY_KEY")
        with pytest.raises(StoreError, match="openssl rand -hex 32"):
            paying()
        (tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + b"AB" * 32 + b"\r\n")
        monkeypatch.setenv("GATEWAY_KEY_FILE", str(tmp_path / "key"))
        assert paying().session().call("pay", {"amount": 1}).ok
        monkeypatch.delenv("GATEWAY_KEY_FILE")
        assert "pay" in cli("audit", "list").stdout
        for key, why in (("cd" * 32, "another store's key"), ("secret", "64 hex digits")):
            monkeypatch.setenv("GATEWAY_KEY", key)
            with pytest.raises(StoreError, match=why):
                paying()

    def test_it_leaves_other_programs_tables_and_newer_formats_alone(self, postgres, store_path):
        with pytest.raises(StoreError, match="There is no store"):
            Store(create=False)
        Store().close()
        sql(store_path, "UPDATE meta SET value = '99' WHERE name = 'tool-gateway format'")
        with pytest.raises(StoreError, match="Upgrade tool-gateway"):
            Store()
        with connect(store_path) as connection:
            connection.execute("CREATE SCHEMA shop CREATE TABLE meta (what text)")
        with pytest.raises(StoreError, match="not a gateway store"):
            Store(f"{postgres.url}?schema=shop")

    def test_it_needs_no_more_than_a_schema_of_its_own(self, postgres, store_path):
        with connect(store_path) as connection:
            connection.execute("CREATE ROLE modest LOGIN PASSWORD 'modest'")
            connection.execute("ALTER ROLE modest SET synchronous_commit = off")
            connection.execute("CREATE SCHEMA AUTHORIZATION modest")
        url = postgres.url.replace(f"gateway:{PASSWORD}", "modest:modest")
        with pytest.raises(StoreError, match=r"permission denied.*Grant the role"):
            Store(f"{url}?schema=another")
        with paying(store=f"{url}?schema=modest") as gateway:
            assert gateway.session().call("pay", {"amount": 1}).ok
            assert gateway._runtime.store.database.rows("SHOW synchronous_commit") == [("on",)]

    def test_an_auditor_needs_only_to_read(self, postgres, store_path, monkeypatch):
        with paying() as gateway:
            gateway.session().call("pay", {"amount": 1})
        schema = store_path.rpartition("=")[2]
        sql(store_path, "CREATE ROLE auditor LOGIN PASSWORD 'auditor'")
        sql(store_path, f"GRANT USAGE ON SCHEMA {schema} TO auditor")
        sql(store_path, f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO auditor")
        monkeypatch.setattr("gateway.store.maintenance.Maintenance.schedule", lambda self: None)
        with opened() as store:
            store.log.append("x", None, {})
        monkeypatch.delenv("GATEWAY_KEY")
        url = store_path.replace(f"gateway:{PASSWORD}", "auditor:auditor")
        verified = cli("audit", "verify", "--store", url)
        assert (verified.returncode, "newest records are left out" in verified.stderr) == (0, True)
        assert "pay" in cli("audit", "list", "--store", url).stdout


class TestSecrets:
    @pytest.mark.parametrize(
        ("before", "after", "why"),
        [
            (PASSWORD, f"x?{PASSWORD}", "password authentication failed"),
            (PASSWORD, f"{PASSWORD}@x", "write @ as %40"),
            (PASSWORD, f"x/{PASSWORD}", "/ as %2F"),
            (PASSWORD, f"{PASSWORD}%zz", "write % as %25"),
            ("postgresql:", "postgresql+psycopg:", "starts with postgresql://"),
            ("/postgres?", "/absent?", "does not exist"),
            ("schema=", "schema=A;", "lower-case letters"),
            ("?", "?connections=0&", "from 1 to 999"),
            ("?", "?sslmod=require&", "sslmod"),
            ("?", f"?Password={PASSWORD}&", "Password"),
            ("?", f"?pwd={PASSWORD}&", "pwd"),
        ],
    )
    def test_a_bad_url_is_explained_without_its_password(self, store_path, before, after, why):
        with pytest.raises(StoreError, match=why) as raised:
            Store(store_path.replace(before, after))
        assert PASSWORD not in str(raised.value)

    @given(st.text(st.characters(codec="ascii"), max_size=12), st.booleans())
    def test_no_password_is_shown(self, noise, in_query):
        password = f"{noise}hunter2{noise}"
        url = f"postgresql://u:{password}@h/d"
        try:
            shown = repr(
                locate(f"postgresql://h/d?password=hunter2&x={noise}" if in_query else url)
            )
        except StoreError as error:
            shown = str(error)
        assert "hunter2" not in shown

    def test_hints_and_settings_hold_no_password(self, store_path, tmp_path, capfd):
        tools = {"pay": {"effect": "irreversible", "approval": {"timeout": 0.3}}}
        Gateway(policy(tools), tools=[pay], store=store_path).session().call("pay", {"amount": 1})
        said = capfd.readouterr().err
        assert "gateway approvals --store" in said and PASSWORD not in said
        settings = tmp_path / "settings.json"
        done = cli_process(
            "hook", "install", ROOT / "policies/claude-code.yaml", "--settings", settings
        )
        assert ".pgpass" in done.stderr and not settings.exists()

    def test_no_tool_gets_the_key(self, tmp_path, monkeypatch):
        def environment():
            import os

            return " ".join(os.environ.values())

        for sandbox in ({}, "none"):
            shown = session_for(environment, {"sandbox": sandbox}).call("environment").value
            assert "5e5e5e" not in shown and PASSWORD not in shown
        with pytest.raises(PolicyError, match="opens the gateway's own store"):
            session_for(environment, {"sandbox": {"env": ["GATEWAY_KEY"]}})
        (tmp_path / "key").write_text("5e" * 32)
        monkeypatch.setenv("GATEWAY_KEY_FILE", str(tmp_path / "key"))
        with pytest.raises(PolicyError, match="covers the store"):
            session_for(environment, {"sandbox": {"read": [str(tmp_path)]}})

    def test_no_tool_gets_the_password_wherever_it_is(self, store_path, tmp_path, monkeypatch):
        def settings():
            return f"user gateway, with {PASSWORD}"

        assert PASSWORD not in session_for(settings).call("settings").content
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        url = store_path.replace(f":{PASSWORD}", "")
        monkeypatch.setenv("GATEWAY_STORE", url)
        assert PASSWORD not in session_for(settings).call("settings").content
        for option in ("passfile", "sslkey"):
            monkeypatch.setenv("GATEWAY_STORE", f"{url}&{option}={tmp_path}/private")
            with pytest.raises(PolicyError, match="covers the store"):
                session_for(settings, {"sandbox": {"read": [str(tmp_path)]}})


class TestWriters:
    def test_a_stuck_writer_holds_up_nobody_else(self):
        gateway = paying()
        stuck, free = gateway.session(id="stuck"), gateway.session()
        with opened() as store, ThreadPoolExecutor() as pool:
            with store.transaction(("session", "stuck")):
                store.log.append("session", None, {"session": "stuck"})
                store.database.rows("SELECT 1")
                held_up = pool.submit(stuck.call, "pay", {"amount": 1})
                assert free.call("pay", {"amount": 2}).ok
                assert pool.submit(store.maintenance.checkpoint).result().records >= 3
                assert not held_up.done()
            assert held_up.result().ok
        assert cli("audit", "verify").returncode == 0

    def test_chains_are_used_again(self, store_path):
        for _ in range(4):
            with opened() as store:
                write_on_two_chains(store)
            held = "SELECT 1 FROM pg_locks WHERE objsubid = 2 AND classid = CAST(? AS oid)"
            number = store.database.target.lock_key("chains", 4) % 2**32
            eventually(lambda: not sql(store_path, held, (number,)))  # noqa: B023
        assert sorted(record["seq"] for record in records()) == [1, 1, 2, 2, 3, 3, 4, 4]
        assert verdicts(store_path) == (0, 0)

    def test_a_transaction_that_is_undone_leaves_no_gap(self, store_path):
        with opened() as store:
            with pytest.raises(KeyError), store.transaction():
                store.log.append("undone", None, {})
                store.database.rows("SELECT 1")
                raise KeyError
            store.log.append("kept", None, {})
        assert ([record["kind"] for record in records()], verdicts(store_path)) == (
            ["kept"],
            (0, 0),
        )

    def test_a_pooler_that_mixes_sessions_is_noticed_before_any_harm(self, store_path):
        gateway = paying(store=f"{store_path}&connections=1")
        session = gateway.session()
        gateway._runtime.store.maintenance.run()
        gateway._runtime.store.database.rows("SET gateway.writer = 'another client'")
        assert "in session mode" in session.call("pay", {"amount": 1}).content
        assert logged_calls() == []

    def test_such_a_pooler_is_refused_at_the_start_and_no_other_is(self, monkeypatch):
        monkeypatch.setattr(Connection, "announced_pid", 0)
        Store().close()
        monkeypatch.setattr(Connection, "rows", lambda *_, **__: [(4711,)])  # one process for all
        with pytest.raises(StoreError, match="mixes sessions"):
            Store()

    def test_text_with_nul_names_nothing_else(self):
        gateway = paying("irreversible")
        id = gateway.session().call("pay", {"amount": 1}, wait=False).id
        assert gateway.approvals.is_open(id) and not gateway.approvals.is_open(f"{id}\0")

    def test_text_that_only_looks_like_nul_is_indexed_as_it_is(self):
        with opened() as store:
            store.log.append("session", None, {"session": r"a\u0000", "text": "\\\0"})
            with store.snapshot() as snapshot:
                assert json.loads(blocks.describe(snapshot, 0).sessions) == [r"a\u0000"]

    def test_those_who_ask_after_a_dead_gateway_do_not_take_each_other_for_it(self, store_path):
        with opened() as store, connect(store_path) as rival, ThreadPoolExecutor() as pool:
            # As another's question is for a moment.
            target = store.database.target
            for name in (("asking", "dead"), ("owner", "dead")):
                rival.execute("SELECT pg_advisory_lock(%s)", (target.lock_key(name),))
            alive = pool.submit(store.liveness.is_alive, "dead")
            waits = "SELECT 1 FROM pg_locks WHERE NOT granted"
            eventually(lambda: alive.done() or rival.execute(waits).fetchall())
            rival.execute("SELECT pg_advisory_unlock(%s)", (target.lock_key(name),))
            rival.execute("SELECT pg_advisory_unlock_all()")
            assert not alive.result()

    def test_an_identical_call_does_not_deadlock_with_its_edited_request(
        self, store_path, monkeypatch
    ):
        tools = {"pay": {"effect": "irreversible", "spend": {"money": "args.amount"}}}
        rules = policy(tools, budgets={"money": {"limit": 100, "per": "month"}})
        gateway = Gateway(rules, tools=[pay])
        first, second = gateway.session(), gateway.session()
        id = first.call("pay", {"amount": 9}, wait=False).id
        gateway.approvals.approve(id, args={"amount": 1})
        look_up, rivals = budgets.look_up, []

        def with_a_rival(*arguments):
            if not rivals:  # it holds its request, and is about to want the budget
                rivals.append(None)
                rivals.append(pool.submit(second.call, "pay", {"amount": 9}, wait=False))
                eventually(lambda: sql(store_path, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            return look_up(*arguments)

        monkeypatch.setattr(budgets, "look_up", with_a_rival)
        with ThreadPoolExecutor() as pool:
            assert (first.resume(id).value, rivals[1].result().status) == (1, "pending")


class TestTampering:
    def test_a_missing_chain_is_noticed(self, store_path):
        with opened() as store:
            write_on_two_chains(store)
        chain = records()[-1]["chain"]
        for table in ("records", "chains"):
            sql(store_path, f"DELETE FROM {table} WHERE chain = ?", (chain,))
        assert verdicts(store_path) == (1, 1)
        assert f"chain {chain} is missing" in " ".join(audit("verify").stdout.split())

    @pytest.mark.parametrize("witness", ["a kept checkpoint", "a running gateway"])
    def test_cutting_the_checkpoints_back_too_is_noticed(self, store_path, tmp_path, witness):
        with opened() as store:
            store.log.append("first", None, {})
            store.maintenance.run()
            write_on_two_chains(store)
            store.maintenance.run()
            kept = keep_checkpoint(store_path, tmp_path / "kept.json")
            sql(store_path, "DELETE FROM records WHERE position > 1")
            sql(store_path, "DELETE FROM checkpoints WHERE records > 1")
            assert verdicts(store_path) == (0, 0)
            if witness == "a running gateway":
                store.log.append("later", None, {})
        options = ("--checkpoint", kept) if witness == "a kept checkpoint" else ()
        assert verdicts(store_path, *options) == (1, 1)

    @pytest.mark.parametrize(
        "change",
        [
            "UPDATE records SET body = replace(body, '\"amount\":1', '\"amount\":2')",
            "UPDATE records SET call = 'another'",
            "DELETE FROM checkpoints",
            "ALTER TABLE records ENABLE ROW LEVEL SECURITY",
            "ALTER TABLE arrivals SET UNLOGGED",
            "ALTER TABLE records ALTER call TYPE name",
            "CREATE RULE quiet AS ON INSERT TO arrivals DO INSTEAD NOTHING",
            "CREATE FUNCTION strpos(text, name) RETURNS int RETURN 0",
            "ALTER TABLE blocks RENAME TO real; CREATE VIEW blocks AS TABLE real",
        ],
    )
    def test_a_change_fails_verification(self, store_path, change):
        with paying() as gateway:
            gateway.session().call("pay", {"amount": 1})
        assert audit("verify").exit_code == 0
        with connect(store_path) as connection:
            connection.execute(change)
        assert "FAILED" in audit("verify").stdout

    def test_columns_of_the_index_that_have_swapped_names_fail_verification(self, store_path):
        with opened() as store, store.transaction():
            for _ in range(2 * blocks.SIZE):
                store.log.append("session", None, {"session": "one"})
        assert audit("verify").exit_code == 0
        for old, new in (("sessions", "was"), ("calls", "sessions"), ("was", "calls")):
            sql(store_path, f"ALTER TABLE blocks RENAME {old} TO {new}")
        assert "The index of records" in audit("verify").stdout


def test_a_gateway_with_a_wrong_clock_goes_by_the_databases(monkeypatch):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 40 * 86400)
    tools = {"pay": {"effect": "irreversible", "spend": {"money": 1}}}
    tomorrow = datetime.fromtimestamp(true_time() + 86400, UTC).isoformat()
    tools["pay"]["rules"] = [{"require": f"now < timestamp('{tomorrow}')"}]
    rules = policy(tools, budgets={"money": {"limit": 5, "per": "day"}})
    gateway = Gateway(
        rules, tools=[pay], approver=lambda request: request.expires < true_time() + 400
    )
    assert gateway.session().call("pay", {"amount": 1}).ok
    assert logged_calls()[0]["time"] < tomorrow
    with opened() as store:
        assert store.counters.current()[0].counter[2] <= tomorrow


def test_a_stale_read_does_not_win_because_the_changers_clock_lags(monkeypatch):
    monkeypatch.setattr("gateway.store.postgres.database._CLOCK_EVERY", 600)
    with opened() as reader, opened() as changer:
        reading, *rest = changer.database._clock
        changer.database._clock = (reading - 30, *rest)  # the server's answer was slow to arrive
        before = SessionMemory(reader, "test", "root")
        with changer.transaction():
            SessionMemory(changer, "test", "root").change(FactChange("f", (), (2,), False, None))
        with reader.transaction():
            before.observe(FactChange("f", (), (1,), False, None))
        assert before.fact("f", ()) == (2,)


def test_an_answer_wakes_a_waiting_call_without_polling(monkeypatch):
    monkeypatch.setattr(PostgresDatabase, "news_every", 1000)
    monkeypatch.setattr("gateway.runtime.approval_wait._LONGEST_REST", 1000)
    asking, answering = paying("irreversible"), paying("irreversible")
    with ThreadPoolExecutor() as pool:
        for amount in (1, 2):
            waiting = pool.submit(asking.session().call, "pay", {"amount": amount})
            (request,) = eventually(answering.approvals.list)
            time.sleep(0.3)
            answering.approvals.approve(request.id)
            assert waiting.result(60).value == amount
