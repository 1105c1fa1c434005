"""Threads: async calls hold none, `timeout: none` uses the caller's, and none may be had at all."""

import asyncio
import contextlib
import contextvars
import gc
import os
import signal
import sqlite3
import threading
import time

import pytest

from gateway import Gateway, PolicyError, current_call
from gateway.base import threads
from gateway.store import Store
from gateway.store.location import locate
from tests.support import eventually, logged_calls, policy, records, reply, session_for

MANY = 200
FEW_THREADS = 16


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.slow
@pytest.mark.both_stores
@pytest.mark.parametrize("waits_for", ["its tool", "its queue", "an approver", "the store's news"])
def test_a_waiting_async_call_holds_no_thread(waits_for, monkeypatch):
    monkeypatch.setattr("gateway.approval.prompt.default_approver", lambda: None)
    arrived = []

    async def main():
        go_on = asyncio.Event()

        async def work(n: int):
            arrived.append(n)
            await go_on.wait()
            return n

        async def approver(request):
            await go_on.wait()
            return True

        effect = {"its tool": "read", "its queue": "write"}.get(waits_for, "irreversible")
        entries = {"work": {"effect": effect, "timeout": "120s"}}
        asks = approver if waits_for == "an approver" else None
        with Gateway(policy(entries), tools=[work], approver=asks) as gateway:
            shared, before = gateway.session(), threading.active_count()
            sessions = [
                gateway.session() if effect == "irreversible" else shared for _ in range(MANY)
            ]
            calls = asyncio.gather(*(one.acall("work", {"n": n}) for n, one in enumerate(sessions)))
            if effect == "irreversible":
                await until(lambda: len(gateway.approvals.list()) == MANY)
            else:
                await until(lambda: len(arrived) == (MANY if effect == "read" else 1))
            assert threading.active_count() < before + FEW_THREADS
            go_on.set()
            for request in gateway.approvals.list() if waits_for == "the store's news" else ():
                gateway.approvals.approve(request.id)
            assert [result.value for result in await calls] == list(range(MANY))

    asyncio.run(main())
    assert waits_for != "its queue" or arrived == list(range(MANY))


def test_the_loop_goes_on_while_another_process_holds_the_store(store_path):
    async def look():
        return "seen"

    async def main():
        session = session_for(look)
        with contextlib.closing(sqlite3.connect(store_path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            calls = asyncio.gather(*(session.acall("look") for _ in range(20)))
            await asyncio.sleep(0.2)  # it would never end if a call were blocking the loop
            assert not calls.done()
            other.execute("ROLLBACK")
        assert {result.value for result in await calls} == {"seen"}

    asyncio.run(main())


def test_opening_a_session_leaves_the_loop_free_while_the_store_is_locked(store_path):
    async def main():
        gateway = Gateway(policy({}))
        parent = gateway.session(user="ann")
        with contextlib.closing(sqlite3.connect(store_path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            opening = asyncio.gather(gateway.asession(user="bob"), parent.achild())
            await asyncio.sleep(0.05)
            assert not opening.done()
            other.execute("ROLLBACK")
        assert [session.user for session in await opening] == ["bob", "ann"]

    asyncio.run(main())


class TestNoTimeout:
    NONE = {"timeout": "none"}  # noqa: RUF012

    def test_objects_that_are_bound_to_the_callers_thread_work(self, call):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:

            def add(n: int):
                return [database.execute("SELECT ? + 1", (n,)).fetchone()[0], current_call().id]

            session = session_for(add, self.NONE)
            result = call(session, "add", {"n": 1})
            assert result.value == [2, result.id]
            _, answers = session.handle(reply(("add", {"n": 1}), ("add", {"n": 2})))
            assert [block["content"][:2] for block in answers["content"]] == ["[2", "[3"]
            assert "thread" in call(session_for(add), "add", {"n": 1}).content

    def test_each_blocking_thread_keeps_one_loop_until_it_ends(self):
        loops, values = [], []

        async def look():
            await asyncio.sleep(0)
            loops.append(asyncio.get_running_loop())
            return [threading.get_ident(), current_call().attempt]

        session = session_for(look, self.NONE)
        thread = threading.Thread(
            target=lambda: values.extend(session.call("look").value for _ in range(2))
        )
        thread.start()
        thread.join()
        assert values == [[thread.ident, 1]] * 2 and loops[0] is loops[1]
        eventually(loops[0].is_closed)

        async def inside_a_loop():
            return session.call("look").value[0]

        assert asyncio.run(inside_a_loop()) != threading.get_ident()

    def test_ctrl_c_unwinds_an_async_tool_under_the_blocking_call(self):
        unwound = []

        async def hang():
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
            try:
                await asyncio.Event().wait()
            finally:
                unwound.append(True)

        session = session_for(hang, self.NONE)
        with pytest.raises(KeyboardInterrupt):
            session.call("hang")
        assert unwound and len(records("outcome")) == 1

    def test_the_operator_is_told_the_fix_for_a_wrong_thread(self, caplog):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:

            def look():
                database.execute("SELECT 1")

            assert session_for(look).call("look").status == "error"
        assert "`timeout: none`" in caplog.text

    def test_an_async_tool_runs_in_the_callers_task_and_context(self):
        seen = contextvars.ContextVar("seen")

        async def look():
            await asyncio.sleep(0)
            seen.set(asyncio.current_task())
            return current_call().attempt

        async def main():
            assert (await session.acall("look")).value == 1
            assert seen.get() is asyncio.current_task()

        session = session_for(look, self.NONE)
        asyncio.run(main())
        assert session.call("look").value == 1

    def test_cancelling_the_task_stops_the_tool_and_is_recorded(self):
        async def main():
            started = asyncio.Event()

            async def pay():
                started.set()
                await asyncio.sleep(600)

            task = asyncio.create_task(
                session_for(pay, {"effect": "write", **self.NONE}).acall("pay")
            )
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        asyncio.run(main())
        assert [call["status"] for call in logged_calls()] == ["unknown"]

    def test_ctrl_c_reaches_the_tool_and_is_recorded(self):
        ended = []

        def pay():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)
            ended.append(True)

        with pytest.raises(KeyboardInterrupt):
            session_for(pay, {"effect": "write", **self.NONE}).call("pay")
        assert (ended, [call["status"] for call in logged_calls()]) == ([], ["unknown"])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def test_a_sandboxed_tool_must_have_a_deadline(self):
        with pytest.raises(PolicyError, match="only for a Python tool with `sandbox: none`"):
            session_for(os.getcwd, {"sandbox": {}, **self.NONE})


@pytest.mark.both_stores
@pytest.mark.parametrize("entry", [{}, {"rules": [{"ask": "true"}], "approval": {"timeout": 0.2}}])
def test_a_refused_thread_leaves_nothing_stuck(call, entry, monkeypatch):
    def save(n: int):
        return n

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    session = session_for(save, {"effect": "write", **entry}, approver=lambda request: True)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "_idle", [])
        patch.setattr(threading.Thread, "start", refuse)
        refused = call(session, "save", {"n": 1}, call_id="first")
    assert refused.status == ("expired" if entry else "denied")
    assert call(session, "save", {"n": 1}, call_id="second" if entry else "first").value == 1


@pytest.mark.both_stores
class TestDropping:
    @pytest.fixture
    def closed(self, monkeypatch, store_path):
        """The stores of this test that were closed. An earlier test's may close at any time."""
        closed, close, place = [], Store.close, locate(str(store_path))

        def close_and_note(store):
            close(store)
            if store.place == place:
                closed.append(store.place)

        monkeypatch.setattr(Store, "close", close_and_note)
        gc.disable()  # a cycle of references would put the closing off until a collection
        yield closed
        gc.enable()

    @pytest.mark.parametrize("how", ["works", "fails", "is asked about", "is refused"])
    def test_a_gateway_closes_when_its_last_session_goes(self, closed, call, how):
        def work(how: str):
            if how == "fails":
                raise KeyError(how)

        rules = [{"ask": "args.how == 'is asked about'"}, {"deny": "args.how == 'is refused'"}]
        session = session_for(work, {"rules": rules}, approver=lambda request: True)
        call(session, "work", {"how": how}, call_id="call")
        session.handle(reply(("work", {"how": how})))
        assert not closed
        del session
        eventually(lambda: closed, seconds=5)

    def test_its_approvals_keep_it_open(self, closed):
        approvals = Gateway(policy({})).approvals
        assert (approvals.list(), closed) == ([], [])


@pytest.mark.both_stores
@pytest.mark.parametrize("step", [600, 10**6, -600])
def test_a_step_of_the_wall_clock_ends_no_running_call(step, monkeypatch):
    def pay():
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + step)
        monkeypatch.setattr(type(store.database), "true_time", staticmethod(time.time))
        Gateway(policy({})).close()
        return "paid"

    session = session_for(pay, {"effect": "write"})
    store = session._session.runtime.store
    assert session.call("pay", call_id="call") == session.call("pay", call_id="call")
    assert session.check("pay").verdict == "allow"
    assert [record["status"] for record in records("outcome")] == ["ok"]
