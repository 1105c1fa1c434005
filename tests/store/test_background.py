"""The store's threads and connections: how they start, pass on changes, and end."""

import contextlib
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import StoreError
from gateway.audit.verify import verify
from gateway.store import Store, maintenance, watch
from gateway.store.log import new_id
from tests.audit.logs import opened
from tests.store.server import connect
from tests.support import eventually

pytestmark = pytest.mark.both_stores
on_postgresql = pytest.mark.one_store("postgresql")


@contextlib.contextmanager
def no_new_threads():
    usual = threading.stack_size(1 << 46)  # more than the system can map
    try:
        yield
    finally:
        threading.stack_size(usual)


def open_request(store, id=None):
    id = id or new_id()
    with store.transaction():
        sql = "INSERT INTO requests (id, policy, session, digest, state, expires, sealed) "
        store.database.change(f"{sql} VALUES (?, '', '', '', 'open', 0, ?)", (id, b"sealed"))
        store.database.notify()
    return id


def close_request(store, id):
    with store.transaction():
        sql = "UPDATE requests SET state = 'closed', sealed = NULL WHERE id = ?"
        store.database.change(sql, (id,))
        store.database.notify()


@contextlib.contextmanager
def changes_in(store):
    changes = queue.SimpleQueue()
    with store.watch.subscribe(changes.put):
        yield lambda: changes.get(timeout=30)


def backends(store_path, name):
    with connect(store_path) as server:
        sql = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
        return [pid for (pid,) in server.execute(sql, (name,))]


class TestRefusedThreads:
    def test_signing_resumes_with_the_next_record(self, monkeypatch, capsys):
        monkeypatch.setattr(maintenance, "DELAY", 0.01)
        with opened() as store:
            with no_new_threads():
                store.log.append("first", None, {})
            assert "refused a new thread" in capsys.readouterr().err
            store.log.append("second", None, {})
            eventually(lambda: verify(store).uncovered == 0)

    def test_closing_signs_without_a_thread(self):
        with no_new_threads(), opened() as store:
            store.log.append("only", None, {})
        with opened() as store:
            assert (verify(store).records, verify(store).uncovered) == (1, 0)

    def test_a_subscriber_is_served_once_a_thread_can_start(self):
        with opened() as store, contextlib.ExitStack() as stack:
            with no_new_threads():
                next_change = stack.enter_context(changes_in(store))
                id = open_request(store)
            store.log.append("any", None, {})
            assert next_change() == {id}

    @on_postgresql
    def test_a_gateway_still_takes_its_lock_and_takes_it_again(self, store_path):
        with opened(f"{store_path}&application_name=refused") as store, opened() as other:
            with no_new_threads():
                name = store.liveness.own_name()
            assert other.liveness.is_alive(name)
            store.log.append("any", None, {})
            store.maintenance.run()
            with connect(store_path) as server:
                for pid in backends(store_path, "refused"):
                    server.execute("SELECT pg_terminate_backend(%s, 30000)", (pid,))
            eventually(lambda: other.liveness.is_alive(name))


class TestWatch:
    def test_own_changes_arrive_without_polling_and_on_one_thread(self, monkeypatch):
        monkeypatch.setattr(watch, "_CLOSED_PAUSE", 1000)
        monkeypatch.setattr("gateway.store.postgres.pool._NOTIFICATION_PAUSE", 1000)
        threads = set()
        with opened() as store:
            store.database.news_every = 1000
            for _ in range(5):
                with (
                    store.watch.subscribe(lambda _: threads.add(threading.current_thread())),
                    changes_in(store) as next_change,
                ):
                    id = open_request(store)
                    assert next_change() == {id}
                    close_request(store, id)
                    assert next_change() == {id}
        assert len(threads) == 1

    def test_a_request_that_was_never_seen_open_is_reported(self):
        with opened() as store, opened() as other, changes_in(store) as next_change:
            first = open_request(other)
            assert next_change() == {first}
            with other.transaction():
                close_request(other, id := open_request(other))
            assert next_change() == {id}

    def test_a_failing_subscriber_stops_no_other(self, capsys):
        with (
            opened() as store,
            store.watch.subscribe(lambda _: 1 / 0),
            changes_in(store) as next_change,
        ):
            for _ in range(2):
                assert {open_request(store)} == next_change()
        assert "ZeroDivisionError" in capsys.readouterr().err

    def test_a_flood_of_changes_is_read_at_a_bounded_rate(self, monkeypatch):
        monkeypatch.setattr(watch, "_LIVE_RATE", 0.001)
        reports = []
        with opened() as store, store.watch.subscribe(reports.append):
            first = open_request(store)
            eventually(lambda: reports)
            for _ in range(50):
                open_request(store)
        assert reports == [{first}]


class TestClosing:
    def test_it_ends_every_thread_and_signs_the_log(self, monkeypatch):
        monkeypatch.setattr(maintenance, "DELAY", 1000)
        monkeypatch.setattr(watch, "_IDLE_SECONDS", 1000)
        before, store = set(threading.enumerate()), Store()
        store.liveness.own_name()
        store.log.append("any", None, {})
        with changes_in(store) as next_change:
            assert {open_request(store)} == next_change()
        started = set(threading.enumerate()) - before
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Store.close, [store] * 4))
        eventually(lambda: not any(thread.is_alive() for thread in started))
        with pytest.raises(StoreError, match="closed"):
            store.database.rows("SELECT 1")
        with opened() as store:
            assert verify(store).uncovered == 0

    def test_a_finalizer_may_close_it_in_the_middle_of_maintenance(self, monkeypatch):
        store = Store()
        store.log.append("any", None, {})
        add = store.checkpoints.add
        monkeypatch.setattr(store.checkpoints, "add", lambda one: (store.close(), add(one)))
        store.maintenance.run()

        def is_closed():
            try:
                store.database.rows("SELECT 1")
            except StoreError:
                return True

        eventually(is_closed)
        with opened() as other:
            assert verify(other).uncovered == 0

    @on_postgresql
    def test_opening_takes_one_connection_and_closing_frees_all(self, store_path):
        with opened(f"{store_path}&application_name=counted") as store:
            assert len(backends(store_path, "counted")) == 1
            store.liveness.own_name()
            with changes_in(store):
                eventually(lambda: len(backends(store_path, "counted")) >= 3)
        eventually(lambda: not backends(store_path, "counted"))

    @on_postgresql
    def test_a_forked_child_neither_uses_nor_ends_its_parents_sessions(self):
        with opened() as store, opened() as other:
            name, backend = store.liveness.own_name(), "SELECT pg_backend_pid()"
            own = store.database.rows(backend)
            if not (child := os.fork()):
                try:
                    shared = store.database.rows(backend) == own
                    store.close()
                    os._exit(shared)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
            assert (store.database.rows(backend), other.liveness.is_alive(name)) == (own, True)


@pytest.mark.one_store("sqlite")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_that_waits_for_a_maintenance_run_lets_that_run_use_the_database():
    forking, has_begun, got_mutex = threading.get_ident(), threading.Event(), []
    waiting = maintenance.before_fork.__code__

    def run(store):
        with store.maintenance._running():
            has_begun.set()
            eventually(lambda: sys._current_frames()[forking].f_code is waiting)
            if store.database.mutex.acquire(timeout=5):
                store.database.mutex.release()
                got_mutex.append(True)

    with opened() as store:
        threading.Thread(target=run, args=(store,)).start()
        has_begun.wait()
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    assert got_mutex
