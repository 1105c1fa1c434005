import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.leaks import measure_leaks
from gateway import Gateway, Tool
from gateway.base.caller import Caller
from gateway.sandbox import Sandbox, processes
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from tests.sandbox.kit import child_in, family, is_alive, run, value_of, write
from tests.sandbox.tools import hang_with_child, own_pid
from tests.support import eventually


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fresh", "warm", "no broker", "nono", "unconfined"])
def test_a_deadline_ends_the_children_too(confined, configure, tmp_path, kind):
    configure(broker=kind != "no broker", backend="nono" if kind == "nono" else None)
    sandbox = {"write": [str(tmp_path)], "mode": "warm" if kind == "warm" else "fresh"}
    sandbox = {"confine": False} if kind == "unconfined" else sandbox
    session = confined(hang_with_child, timeout="1500ms", **sandbox)
    result = session.call("hang_with_child", {"marker": str(tmp_path / "pid")})
    assert result.status == "timeout"
    assert "was stopped" in result.content
    assert not is_alive(child_in(tmp_path / "pid"))


@pytest.mark.slow
@pytest.mark.parametrize("confine", [True, False])
def test_nothing_outlives_a_fresh_call(confined, confine):
    def leave_child() -> int:
        return subprocess.Popen(["sleep", "100"], start_new_session=True).pid

    assert not is_alive(value_of(confined(leave_child, confine=confine).call("leave_child", {})))


def test_cancelling_kills(runner_for, tmp_path):
    runner, caller, marker = (
        runner_for(hang_with_child, write=(tmp_path,)),
        Caller(),
        tmp_path / "p",
    )
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(run, runner, caller=caller, marker=str(marker))
        child = child_in(marker)
        caller.cancel()
    assert outcome.result().kind == "cancelled"
    assert not is_alive(child)


def test_an_interrupt_kills_and_passes_through(runner_for, tmp_path):
    runner, marker = runner_for(hang_with_child, write=(tmp_path,)), tmp_path / "pid"

    class Interrupted(Caller):
        @property
        def cancelled(self):
            if marker.exists():
                raise KeyboardInterrupt
            return False

        @cancelled.setter
        def cancelled(self, value):
            pass

    with pytest.raises(KeyboardInterrupt):
        run(runner, caller=Interrupted(), marker=str(marker))
    assert not is_alive(child_in(marker))


def test_everything_ends_when_the_gateway_is_killed(tmp_path, pytestconfig):
    main = """
        import os, subprocess, tempfile, time
        from gateway import Gateway
        def hang() -> None:
            subprocess.Popen(["sleep", "100"], start_new_session=True)
            os.symlink(tempfile.gettempdir(), "out/scratch")
            time.sleep(100)
        tools = {"hang": {"effect": "read", "sandbox": {"write": ["out"]}}}
        gateway = Gateway({"version": 1, "name": "t", "tools": tools}, tools=[hang])
        gateway.session().call("hang", {})
    """
    write(tmp_path, {"main.py": main, "out/keep": ""})
    with subprocess.Popen([sys.executable, "main.py"], cwd=tmp_path) as host:
        try:
            eventually((tmp_path / "out/scratch").exists)
            started = processes.descendants(host.pid)
        finally:
            host.kill()
    assert len(started) >= 4
    eventually(lambda: not any(map(is_alive, started)))
    assert not (tmp_path / "out/scratch").resolve().parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["supervisor", "fork server", "spares"])
def test_calls_go_on_after_idle_processes_are_killed(runner_for, victim):
    before = family()
    runner = runner_for(own_pid)
    eventually(lambda: len(family() - before) == 4)
    supervisor, fork_server, *spares = (
        p for p in processes.descendants(os.getpid()) if p not in before
    )
    victims = {"supervisor": [supervisor], "fork server": [fork_server], "spares": spares}[victim]
    for pid in filter(is_alive, victims):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, spares)))
    assert run(runner).kind == "returned"


@pytest.mark.slow
def test_a_fork_of_the_host_has_workers_of_its_own(runner_for):
    runner = runner_for(own_pid, mode="warm")
    worker = run(runner).value
    if (child := os.fork()) == 0:
        try:
            outcome = run(runner)
            runner.owner.close()
            os._exit(0 if outcome.kind == "returned" and outcome.value != worker else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert run(runner).value == worker


def test_calls_run_side_by_side_and_outlive_the_thread_that_started_the_sandbox(
    runner_for, tmp_path
):
    def meet(name):
        (tmp_path / name).touch()
        while len(os.listdir(tmp_path)) < 12:
            time.sleep(0.01)
        return os.getpid()

    with ThreadPoolExecutor(1) as pool:
        runner = pool.submit(runner_for, meet, write=(tmp_path,)).result()
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(lambda number: run(runner, name=str(number)), range(12)))
    assert len({outcome.value for outcome in outcomes} - {None}) == 12


def test_a_call_that_never_got_a_warm_worker_has_not_started(runner_for, tmp_path):
    runner, caller = runner_for(hang_with_child, write=(tmp_path,), mode="warm"), Caller()
    options = {"caller": caller, "marker": str(tmp_path / "first")}
    first = threading.Thread(target=run, args=[runner], kwargs=options)
    first.start()
    child = child_in(tmp_path / "first")
    assert run(runner, 0.1, marker=str(tmp_path / "second")).kind == "not_started"
    assert is_alive(child)
    caller.cancel()
    first.join()


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [b"V" + b"\xff" * 8, b"?" + bytes(8), b"N" + bytes(8), b"E" + (2).to_bytes(8) + b"[]"],
    ids=["huge", "unknown kind", "claims not to have started", "wrong shape"],
)
def test_a_garbled_reply_is_a_crash(runner_for, data):
    def garble():
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    os.write(int(name), data)
        time.sleep(100)

    outcome = run(runner_for(garble))
    assert (outcome.kind, outcome.still_running) == ("crashed", False)


def test_endings(runner_for):
    def evaluate(text):
        return eval(text, {"os": os, "sys": sys})

    runner = runner_for(evaluate, output=100)
    assert run(runner, text="os._exit(3)").detail == "its process exited with status 3"
    assert run(runner, text="os.abort()").detail == "its process was killed by SIGABRT"
    assert run(runner, text="sys.exit(1)").failure.name == "SystemExit"
    assert run(runner, text="object()").kind == "unreturnable"
    assert run(runner, text="'x' * 17_000_000").kind == "unreturnable"
    assert run(runner, text=repr("臺" * 1_000_000)).value == "臺" * 1_000_000
    output = run(runner, text="print('x' * 999_999)").output
    assert output == "x" * 100 + "\n[999,900 more bytes were not kept]"


@pytest.mark.slow
def test_idle_processes_are_reaped_and_come_back(confined, configure):
    configure(idle_fresh=0.2)
    before = family()
    session = confined(own_pid)
    eventually(lambda: family() <= before)
    assert session.call("own_pid", {}).status == "ok"


@pytest.mark.slow
def test_a_thousand_tools_with_their_own_grants_are_few_processes(tmp_path):
    tools, entries, before = [], {}, family()
    for number in range(1000):
        Path(tmp_path, str(number)).mkdir()
        tools.append(Tool({"name": f"t{number}", "input_schema": {"type": "object"}}, own_pid))
        entries[f"t{number}"] = {"effect": "read", "sandbox": {"read": [f"{tmp_path}/{number}"]}}
    with Gateway({"version": 1, "name": "many", "tools": entries}, tools=tools) as gateway:
        assert gateway.session().call("t999", {}).status == "ok"
        assert len(family() - before) < 50


@pytest.mark.slow
def test_a_forgotten_sandbox_is_closed():
    before = family()
    runner = Sandbox(hidden=[], read_only=[]).prepare(
        [ConfinedTool("t", own_pid, SandboxPermissions())]
    )["t"]
    gc.collect()
    assert run(runner).kind == "returned"
    del runner
    gc.collect()
    assert family() <= before


@pytest.mark.slow
def test_many_calls_leave_nothing():
    gc.collect()
    report = measure_leaks(250)
    assert report["statuses"] == {"ok": 235, "error": 10, "timeout": 5}
    assert report["closed"]["processes"] == report["closed"]["scratch_folders"] == 0
    assert report["closed"]["descriptors"] <= 0
    assert report["late"]["scratch_folders"] <= 5
    assert report["late"]["descriptors"] <= report["early"]["descriptors"] + 20
