"""When a server's work, processes and threads end."""

import asyncio
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Gateway
from gateway.base import threads
from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Caller, run_blocking
from gateway.mcp.upstream import Upstreams
from gateway.mcp.upstream.process import ServerLog
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import Protected
from gateway.store import Store
from tests.mcp.harness import PROTOCOLS, WRITE, is_running, policy_for, text_of
from tests.support import eventually, logged_calls


@pytest.fixture
def started(stack, tmp_path):
    """Starts one server without a gateway. Returns its `Upstreams`, and a function to call it."""

    def start(source):
        store = Store(tmp_path / "servers.db")
        stack.callback(store.close)
        upstreams = Upstreams(store, None, lambda: None)
        stack.callback(upstreams.close)
        data = policy_for(source)
        document, file = Document(data, "", tmp_path, None), PolicyFile.model_validate(data)
        tools = {tool.name: tool for tool in upstreams.tools(document, file, Protected({}, {}))}
        upstreams.settle()

        async def call(tool, caller=None, **arguments):
            deadline = time.monotonic() + 30
            return await tools[tool].runner.run(arguments, None, deadline, caller or Caller())

        return upstreams, call

    return start


class NoIdleThreads(list):
    def append(self, inbox):
        pass


def refuse_threads(patch, allowed=0):
    start, left = threading.Thread.start, iter(range(allowed))

    def start_or_refuse(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    patch.setattr(threading.Thread, "start", start_or_refuse)
    patch.setattr(threads, "_idle", NoIdleThreads())


@pytest.mark.slow
@pytest.mark.parametrize("theirs", PROTOCOLS)
def test_a_cancelled_write_is_ended_before_the_next_write(toy, proxied, theirs):
    client = proxied(policy_for(toy.source(theirs)))
    pid = text_of(client.call("probe"))
    id = client.start("append", word="cancelled", until="go")
    eventually(lambda: toy.heard("tools/call")[1:])
    client.notify("notifications/cancelled", requestId=id)
    assert "restarted" in text_of(client.call("append", word="later"))
    assert not is_running(pid) and toy.effects == ["later"]
    assert [call["status"] for call in logged_calls()] == ["ok", "unknown", "ok"]


@pytest.mark.slow
def test_after_a_cancellation_other_calls_finish_and_the_next_write_waits(toy, proxied):
    client = proxied(policy_for(toy.source()))
    pid = text_of(client.call("probe"))
    other = client.start("hang", until="finish")
    id = client.start("append", word="cancelled", until="go")
    eventually(lambda: toy.heard("tools/call")[2:])
    client.notify("notifications/cancelled", requestId=id)
    later = client.start("append", word="later")
    eventually(lambda: not text_of(client.call("probe")).startswith(pid))
    assert is_running(pid) and not toy.effects
    (toy.folder / "finish").touch()
    assert text_of(client.reply(other)) == "late"
    client.reply(later)
    assert not is_running(pid) and toy.effects == ["later"]


def test_a_deadline_ends_a_busy_server_and_only_its_reads_are_repeated(toy, opened):
    gateway = opened(policy_for(toy.source()))
    session = gateway.session()
    pid = session.call("probe").content
    with ThreadPoolExecutor() as pool:
        read = pool.submit(session.call, "hang", {"until": "go"})
        write = pool.submit(gateway.session().call, "append", {"word": "a", "until": "go"})
        eventually(lambda: len(toy.heard("tools/call")) == 3)
        gateway.reload(policy_for(toy.source(), tools={"append": WRITE | {"timeout": 0.1}}))
        assert session.call("append", {"word": "b", "until": "go"}).status == "unknown"
        assert not is_running(pid)
        (toy.folder / "go").touch()
        assert read.result().content.startswith("late")
        assert write.result().status == "unknown" and not toy.effects


@pytest.mark.slow
def test_a_cancelled_read_does_not_wait_for_other_calls_but_is_ended(toy, started):
    _, call = started(toy.source())
    pid, caller = run_blocking(call("probe")).reply.text, Caller()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(run_blocking, call("hang", until="go"))
        cancelled = pool.submit(run_blocking, call("hang", caller, until="never"))
        eventually(lambda: len(toy.heard("tools/call")) == 3)
        caller.cancel()
        assert cancelled.result().still_running
        (toy.folder / "go").touch()
        assert other.result().reply.text == "late"
    eventually(lambda: not is_running(pid))


@pytest.mark.parametrize("theirs", PROTOCOLS)
def test_async_calls_hold_no_thread(toy, started, theirs):
    _, call = started(toy.source(theirs))

    async def hang():
        with AsyncCaller() as caller:
            return await call("hang", caller, until="go")

    async def many():
        before = threading.active_count()
        calls = asyncio.gather(*(hang() for _ in range(50)))
        while len(toy.heard("tools/call")) < 50:
            await asyncio.sleep(0.01)
        assert threading.active_count() <= before
        (toy.folder / "go").touch()
        return await calls

    assert {outcome.reply.text for outcome in asyncio.run(many())} == {"late"}


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_a_restart_without_threads_fails_and_a_later_one_works(toy, started, allowed):
    _, call = started(toy.source("stateless"))
    assert run_blocking(call("append", word="a", crash=True)).kind == "crashed"
    with pytest.MonkeyPatch.context() as patch:
        refuse_threads(patch, allowed)
        assert run_blocking(call("append", word="b")).kind == "not_started"
    assert run_blocking(call("append", word="c")).kind == "returned"
    assert toy.effects == ["a", "c"]


def test_without_threads_questions_changes_and_closing_still_work(toy, started):
    upstreams, call = started(toy.source())
    pid = run_blocking(call("probe")).reply.text
    with pytest.MonkeyPatch.context() as patch:
        refuse_threads(patch)
        asked = run_blocking(call("ask", method="elicitation/create"))
        assert "did not answer" in asked.reply.text
        (toy.folder / "echo.txt").write_text("New")
        changed = [["notifications/tools/list_changed", {}]]
        run_blocking(call("reply", body={"result": {}}, before=changed))
        assert "changed its definition" in run_blocking(call("echo")).detail
        upstreams.close()
    assert not is_running(pid)


@pytest.mark.parametrize("theirs", PROTOCOLS)
def test_a_dropped_gateway_frees_its_server_and_descriptors_without_a_collection(toy, theirs):
    def use_and_drop():
        return Gateway(policy_for(toy.source(theirs))).session().call("probe").content

    gc.collect()
    gc.disable()
    try:
        before = set(os.listdir("/proc/self/fd"))
        pids = [use_and_drop() for _ in range(3)]
        eventually(lambda: not any(map(is_running, pids)))
        eventually(lambda: len(os.listdir("/proc/self/fd")) <= len(before))
    finally:
        gc.enable()


def test_closing_works_twice_and_from_the_thread_that_reads_the_server(toy, started, monkeypatch):
    earlier = set(threading.enumerate())
    upstreams, call = started(toy.source())
    pid = run_blocking(call("probe")).reply.text
    own = [one for one in set(threading.enumerate()) - earlier if one.name != "gateway"]
    monkeypatch.setattr(ServerLog, "line", lambda _, line: line and upstreams.close())
    run_blocking(call("reply", body={"result": {}}, noise="a banner"))
    assert not is_running(pid)
    upstreams.close()
    eventually(lambda: own and not any(thread.is_alive() for thread in own))
    assert run_blocking(call("echo")).detail == "the gateway was closed"
