"""Many calls at once, through the blocking and the async driver."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway import SandboxError
from gateway.sandbox import Sandbox, processes
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from tests.sandbox.kit import arun, child_in, family, is_alive, run, run_script, write
from tests.sandbox.tools import hang_with_child, own_pid
from tests.support import eventually


def wait_for_file(started: str, release: str) -> int:
    Path(started).touch()
    while not os.path.exists(release):
        time.sleep(0.2)
    return os.getpid()


async def until(condition):
    async with asyncio.timeout(50):
        while not condition():
            await asyncio.sleep(0.01)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def supervisor_of(worker):
    return processes.inspect(processes.inspect(worker).parent).parent


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def launch_cat(sandbox, folder):
    return sandbox.launch(["/bin/cat"], SandboxPermissions(), str(folder), [], lambda _: None)


def echoes(program):
    program.stream.settimeout(30)
    program.stream.sendall(b"x")
    return program.stream.recv(1) == b"x"


@pytest.mark.slow
def test_200_async_calls_hold_no_threads_and_leave_the_loop_free(runner_for, tmp_path):
    runner, release = runner_for(wait_for_file, write=(tmp_path,)), tmp_path / "release"

    async def main():
        threads = threading.active_count()
        calls = asyncio.gather(
            *(arun(runner, started=f"{tmp_path}/{n}", release=str(release)) for n in range(200))
        )
        # Only this loop can release the tools, and it does so once all 200 are running.
        await until(lambda: len(os.listdir(tmp_path)) == 200)
        assert threading.active_count() <= threads
        release.touch()
        return await calls

    assert len({outcome.value for outcome in asyncio.run(main())} - {None}) == 200


def test_the_loop_runs_while_a_worker_starts_and_while_it_ends(runner_for, tmp_path):
    runner = runner_for(own_pid, mode="warm", workers=2)
    worker = run(runner).value
    supervisor = supervisor_of(worker)

    async def main():
        with stopped(supervisor):
            os.kill(worker, signal.SIGKILL)
            await until(lambda: not is_alive(worker))
            # One call waits for the dead worker's end, one for a new worker, one for a slot.
            calls = [asyncio.create_task(arun(runner)) for _ in range(3)]
            await asyncio.sleep(0.1)
            assert not any(call.done() for call in calls)
        return await asyncio.gather(*calls)

    assert [outcome.kind for outcome in asyncio.run(main())] == ["returned"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fresh", "warm"])
def test_threads_and_loops_share_a_pool(runner_for, mode):
    def echo(number):
        return number

    runner = runner_for(echo, mode=mode, workers=3)

    async def many():
        return await asyncio.gather(*(arun(runner, number=number) for number in range(40)))

    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(lambda: asyncio.run(many())) for _ in range(3)]
        jobs += [pool.submit(lambda: [run(runner, number=n) for n in range(40)]) for _ in range(3)]
    for job in jobs:
        assert [outcome.value for outcome in job.result()] == list(range(40))


def test_calls_get_a_warm_worker_in_order_and_a_cancelled_one_loses_no_slot(runner_for):
    served = []

    def note(number):
        served.append(number)
        return served

    runner = runner_for(note, mode="warm")

    async def main():
        calls = [asyncio.create_task(arun(runner, number=number)) for number in range(6)]
        await asyncio.sleep(0)
        calls[3].cancel()
        return await calls[-1]

    assert asyncio.run(main()).value == [0, 1, 2, 4, 5]


def test_a_cancelled_burst_leaves_few_spare_workers(runner_for):
    before = family()
    runner = runner_for(os.getppid)
    supervisor = processes.inspect(run(runner).value).parent

    async def main():
        with stopped(supervisor):
            calls = [asyncio.create_task(arun(runner)) for _ in range(400)]
            await asyncio.sleep(0)
            for call in calls[2:]:
                call.cancel()
            await asyncio.wait(calls[2:])
        await asyncio.wait(calls)

    asyncio.run(main())
    # The supervisor handles requests in order, so these calls see the end of the burst.
    assert {run(runner).kind for _ in range(40)} == {"returned"}
    eventually(lambda: len(family() - before) <= 4)


def test_only_one_caller_starts_the_sandbox_again(runner_for):
    before = family()
    runner = runner_for(os.getppid)
    assert runner.pool.reap(keep_memory=False)
    assert family() <= before

    async def main():
        threads = threading.active_count()
        outcomes = await asyncio.gather(*(arun(runner) for _ in range(30)))
        assert threading.active_count() <= threads + 1
        return outcomes

    (fork_server,) = {outcome.value for outcome in asyncio.run(main())}
    assert is_alive(fork_server)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fresh", "warm"])
@pytest.mark.parametrize("ending", ["cancellation", "deadline", "dead supervisor"])
def test_an_async_call_ends_its_children_before_it_returns(runner_for, tmp_path, mode, ending):
    runner, marker = runner_for(hang_with_child, write=(tmp_path,), mode=mode), tmp_path / "pid"

    async def main():
        call = asyncio.create_task(
            arun(runner, 1 if ending == "deadline" else 60, marker=str(marker))
        )
        await until(marker.exists)
        if ending == "cancellation":
            call.cancel()
        elif ending == "dead supervisor":
            os.kill(supervisor_of(os.getsid(child_in(marker))), signal.SIGKILL)
        await asyncio.wait([call])
        assert not is_alive(child_in(marker))
        return "cancelled" if call.cancelled() else call.result().kind

    kinds = {"cancellation": "cancelled", "deadline": "timeout", "dead supervisor": "crashed"}
    assert asyncio.run(main()) == kinds[ending]


@pytest.mark.slow
def test_large_arguments_and_results_pass_through_an_async_call(runner_for):
    def double(text):
        return text * 2

    assert asyncio.run(arun(runner_for(double), text="ab" * 10**6)).value == "ab" * 2 * 10**6


@pytest.mark.slow
def test_calls_queue_when_descriptors_are_scarce(tmp_path, pytestconfig):
    main = """
        import asyncio, os, resource, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        from gateway.sandbox import Sandbox
        from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
        from tests.sandbox.kit import arun

        def slow():
            while not os.path.exists("release"):
                time.sleep(0.05)

        tools = [
            ConfinedTool("slow", slow, SandboxPermissions()),
            ConfinedTool("quick", os.getpid, SandboxPermissions(processes=5)),
        ]
        runners = Sandbox(hidden=[], read_only=[]).prepare(tools)

        async def main():
            slow = asyncio.gather(*(arun(runners["slow"]) for _ in range(150)))
            quick = await asyncio.gather(*(arun(runners["quick"]) for _ in range(150)))
            open("release", "w").close()
            print({(outcome.kind, outcome.detail) for outcome in quick + await slow})

        asyncio.run(main())
    """
    write(tmp_path, {"main.py": main})
    assert run_script(tmp_path, PYTHONPATH=str(pytestconfig.rootpath)) == "{('returned', '')}\n"


def test_a_host_with_no_free_descriptor_is_told_so_and_recovers(runner_for):
    runner = runner_for(os.getppid)
    fork_server = run(runner).value
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        outcome = run(runner)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert outcome.kind == "not_started" and "Too many open files" in outcome.detail
    assert run(runner).value == fork_server


class TestFailedThreadStart:
    @staticmethod
    @contextlib.contextmanager
    def no_threads_in_host():
        usual = threading.stack_size(2**47)  # more than the address space
        try:
            yield
        finally:
            threading.stack_size(usual)

    @staticmethod
    @contextlib.contextmanager
    def no_threads_in(pid):
        """Leaves the process too little address space for a thread's stack."""
        size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.prlimit(pid, resource.RLIMIT_AS)
        resource.prlimit(pid, resource.RLIMIT_AS, (size + 1536 * 1024, limits[1]))
        try:
            yield
        finally:
            resource.prlimit(pid, resource.RLIMIT_AS, limits)

    def test_the_reaper_is_started_by_a_later_call(self, configure, capsys):
        configure(idle_fresh=0.2)
        before = family()
        with contextlib.closing(Sandbox(hidden=[], read_only=[])) as sandbox:
            with self.no_threads_in_host():
                runner = sandbox.prepare([ConfinedTool("t", own_pid, SandboxPermissions())])["t"]
                assert asyncio.run(arun(runner)).kind == "returned"
            assert "did not start" in capsys.readouterr().err
            assert run(runner).kind == "returned"
            eventually(lambda: family() <= before)

    def test_a_program_fails_and_leaves_nothing(self, sandbox, tmp_path):
        before = family()
        with self.no_threads_in_host(), pytest.raises(SandboxError, match="refused a thread"):
            launch_cat(sandbox, tmp_path)
        assert family() <= before
        program = launch_cat(sandbox, tmp_path)
        with program.stream:
            assert echoes(program)

    def test_the_supervisor_refuses_the_connection_and_still_cleans_up(self, runner_for):
        def connect(port):
            print(tempfile.mkstemp()[1], end="")
            socket.create_connection(("127.0.0.1", port)).close()
            return os.getppid()

        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
            runner = runner_for(connect, network=(f"127.0.0.1:{port}",))
            supervisor = runner.pool._supervisor._process.pid
            with self.no_threads_in(supervisor):
                outcome = run(runner, port=port)
            assert outcome.kind == "raised" and "refused a thread" in outcome.blocked[0].tried
            assert not os.path.exists(outcome.output)
            assert processes.inspect(run(runner, port=port).value).parent == supervisor


class TestClose:
    @pytest.mark.slow
    def test_from_many_threads_it_ends_calls_queued_calls_and_programs(self, tmp_path):
        before, open_before = family(), descriptors()
        sandbox = Sandbox(hidden=[], read_only=[])
        warm = SandboxPermissions(write=(str(tmp_path),), mode="warm")
        runner = sandbox.prepare(
            [
                ConfinedTool("hang", hang_with_child, warm),
                ConfinedTool("idle", own_pid, SandboxPermissions(mode="warm")),
                ConfinedTool("fresh", own_pid, SandboxPermissions()),
            ]
        )["hang"]
        program = launch_cat(sandbox, tmp_path)

        def close():
            sandbox.close()
            return family() - before

        with ThreadPoolExecutor(6) as pool, program.stream:
            calls = [pool.submit(run, runner, marker=f"{tmp_path}/pid") for _ in range(3)]
            child_in(tmp_path / "pid")
            closes = [pool.submit(close) for _ in range(3)]
        assert [job.result() for job in closes] == [set()] * 3
        assert sorted(call.result().kind for call in calls) == ["crashed", *["not_started"] * 2]
        assert descriptors() <= open_before
        assert run(runner).detail == "the gateway was closed"
        with pytest.raises(SandboxError, match="has been closed"):
            launch_cat(sandbox, tmp_path)

    def test_it_ends_a_sandbox_that_is_still_starting(self, sandbox, tmp_path):
        def load_slowly():
            (tmp_path / "loading").touch()
            time.sleep(100)

        class Slow:
            def __call__(self):
                return None

            def __reduce__(self):
                return load_slowly, ()

        before = family()
        tool = ConfinedTool("t", Slow(), SandboxPermissions(write=(str(tmp_path),)))
        with ThreadPoolExecutor(1) as pool:
            preparing = pool.submit(sandbox.prepare, [tool])
            eventually((tmp_path / "loading").exists)
            sandbox.close()
            assert family() <= before
        assert isinstance(preparing.exception(), SandboxError)

    def test_a_finalizer_may_run_on_the_reaper(self, sandbox, runner_for, monkeypatch):
        before = family()
        pool = runner_for(own_pid).pool
        closed_on = []

        def close_while_reaping(**_):
            with pool._lock:
                sandbox.close()
            closed_on.append(threading.current_thread())
            return False

        monkeypatch.setattr(pool, "reap", close_while_reaping)
        pool.last_used -= 3600
        sandbox._registry.wake_reaper()
        eventually(lambda: closed_on and not closed_on[0].is_alive())
        assert family() <= before

    @pytest.mark.slow
    def test_in_a_forked_child_it_spares_the_parent(self, sandbox, runner_for, tmp_path):
        runner, program = runner_for(own_pid, mode="warm"), launch_cat(sandbox, tmp_path)
        worker = run(runner).value
        if (child := os.fork()) == 0:
            try:
                sandbox.close()
                program.end()
                os._exit(0)
            finally:
                os._exit(1)
        with program.stream:
            assert os.waitpid(child, 0)[1] == 0
            assert run(runner).value == worker
            assert echoes(program)
