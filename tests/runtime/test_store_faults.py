"""While the store can't be written nothing runs, and work goes on once it can."""

import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
import textwrap
import threading

import pytest

from gateway import Gateway, StoreError
from gateway.store.sqlite import database
from tests.support import ROOT, cli, logged_calls, policy, session_for

BUDGET = {"budgets": {"money": {"limit": 100, "per": "day"}}}


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT", 0.1)


@pytest.mark.parametrize("effect", ["read", "write"])
def test_locked(store_path, call, effect):
    ran = []

    def act():
        ran.append(1)

    session = session_for(act, {"effect": effect})
    with locked(store_path):
        result = call(session, "act")
    assert (result.status, result.rule, ran) == ("denied", "store", [])
    assert "kept it locked" in result.content
    assert call(session, "act").ok


def test_an_outcome_that_could_not_be_written_is_written_later(store_path):
    with contextlib.ExitStack() as lock:

        def act(block: bool):
            if block:
                lock.enter_context(locked(store_path))
            return "done"

        session = session_for(act, {"effect": "write", "spend": {"money": 1}}, **BUDGET)
        assert session.call("act", {"block": True}).value == "done"
        assert session.call("act", {"block": False}).rule == "store"
    assert session.call("act", {"block": False}).ok
    assert [call["status"] for call in logged_calls()] == ["ok", "ok"]
    assert cli("audit", "verify").returncode == 0


def run_script(body):
    """In a process of its own, because these faults are set for a whole process."""
    preamble = """
        import os, resource, signal
        from pathlib import Path
        from tests.support import session_for
        store, ran = Path(os.environ["GATEWAY_STORE"]), []
        def act(text: str = ""):
            ran.append(1)
    """
    script = textwrap.dedent(preamble) + textwrap.dedent(body)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert cli("audit", "verify").returncode == 0


@pytest.mark.slow
def test_no_room_to_write():
    run_script("""
        session = session_for(act, {"effect": "write"})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{store}-wal"), -1))
        result = session.call("act", {"text": "x" * 1_000_000})
        assert (result.rule, ran) == ("store", []) and "space" in result.content, result
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert session.call("act").ok and ran == [1]
    """)


@pytest.mark.slow
def test_read_only():
    run_script("""
        import ctypes, struct
        # Root writes whatever the mode says, until it gives up that capability.
        libc, header, sets = ctypes.CDLL(None), struct.pack("Ii", 0x20080522, 0), bytes(24)
        assert libc.capset(header, sets) == 0
        session = session_for(act, {"effect": "write"})
        if os.fork() == 0:  # which makes the store connect anew, as a restart would
            os._exit(0)
        os.wait()
        store.chmod(0o400)
        result = session.call("act")
        assert (result.rule, ran) == ("store", []) and "writable" in result.content, result
        for file in store.parent.glob("gateway.db*"):
            file.chmod(0o700)
        assert session.call("act").ok and ran == [1]
    """)


def test_a_record_is_synced_before_any_effect_but_a_read(monkeypatch):
    events = []
    sync = os.fdatasync
    monkeypatch.setattr(os, "fdatasync", lambda fd: events.append("sync") or sync(fd))

    def act():
        events.append(logged_calls()[-1]["status"])

    for effect, expected in (("read", ["running"]), ("write", ["sync", "running"])):
        session = session_for(act, {"effect": effect})
        events.clear()
        session.call("act")
        assert events[: len(expected)] == expected


def test_a_failed_sync_runs_nothing_and_charges_nothing(monkeypatch):
    def act():
        raise AssertionError

    def failing(_):
        raise OSError(5, "Input/output error")

    session = session_for(act, {"effect": "write", "spend": {"money": 100}}, **BUDGET)
    monkeypatch.setattr(os, "fdatasync", failing)
    assert session.call("act")[2::3] == ("denied", "store")
    assert session.check("act").verdict == "allow"


def test_the_stores_files_are_private(store_path):
    with Gateway(policy({})) as gateway:
        gateway.session()
        modes = {stat.S_IMODE(file.stat().st_mode) for file in store_path.parent.iterdir()}
    assert modes <= {0o600, 0o700}


def test_files_that_are_not_this_store_are_named_and_left_alone(tmp_path, store_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to have a header")
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as other:
        other.execute("CREATE TABLE users (name)")
    for name, why in (("notes.txt", "not a database"), ("app.db", "not a gateway store")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=why):
            Gateway(policy({}), store=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(StoreError, match="it is a folder"):
        Gateway(policy({}), store=tmp_path)


def test_a_lost_key_or_a_newer_format_is_named(store_path):
    Gateway(policy({})).close()
    key = store_path.with_name("gateway.db.key")
    kept = key.read_text()
    key.write_text("ab" * 32)
    with pytest.raises(StoreError, match="another store's key"):
        Gateway(policy({}))
    key.unlink()
    with pytest.raises(StoreError, match="Put it back"):
        Gateway(policy({}))
    key.write_text(kept)
    with contextlib.closing(sqlite3.connect(store_path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="Upgrade"):
        Gateway(policy({}))


@pytest.mark.parametrize("effect", ["read", "write"])
def test_nothing_runs_once_the_store_is_deleted(store_path, effect):
    def act():
        raise AssertionError

    session = session_for(act, {"effect": effect})
    for file in store_path.parent.glob("gateway.db*"):
        if file.is_file():
            file.unlink()
    assert "removed or replaced" in session.call("act").content


def test_an_answer_given_while_the_store_is_locked_is_not_lost(store_path):
    def approver(request):
        lock.enter_context(locked(store_path))
        threading.Timer(0.5, lock.close).start()
        return True

    def send():
        return "sent"

    with contextlib.ExitStack() as lock:
        assert session_for(send, {"effect": "irreversible"}, approver=approver).call("send").ok


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_every_call_settled():
    run_script("""
        import random
        from tests.support import logged_calls
        session = session_for(act, {"effect": "write", "breaker": "none"}, approver=lambda _: True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance, interrupted = random.Random(1), 0
        for number in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                session.call("act", {"text": str(number)})
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
        assert interrupted > 20 and session.call("act").ok
        statuses = [call["status"] for call in logged_calls()]
        assert set(statuses) <= {"ok", "unknown", "denied"}, statuses
        assert statuses.count("ok") <= len(ran) <= len(statuses) - statuses.count("denied")
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
    """)


def test_budget_labels_and_webhooks_keep_their_secrets(store_path):
    def pay(card_number: str):
        pass

    budgets = {"cards": {"limit": 9, "per": "day", "by": "args.card_number"}}
    budgets["keys"] = {"limit": 9, "per": "day", "by": "context.api_key"}
    top = {"approval": {"notify": {"webhook": "http://127.0.0.1:1/hooks/T0-planted-path"}}}
    entry, context = {"spend": {"cards": 1, "keys": 1}}, {"api_key": "planted-key"}
    session = session_for(pay, entry, context=context, budgets=budgets, **top)
    assert session.call("pay", {"card_number": "planted-card"}).ok
    files = [file for file in store_path.parent.iterdir() if file.is_file()]
    assert not any(b"planted" in file.read_bytes() for file in files)
