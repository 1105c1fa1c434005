"""Workers are killed, yet what a call leaves unfinished is saved or pointed out."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

from tests.sandbox.kit import run_script, write

pytestmark = pytest.mark.slow

MAIN = """
    import notes
    from gateway import Gateway
    entry = {"effect": "write", "sandbox": {"write": ["data"], "mode": MODE}}
    with Gateway({"version": 1, "name": "t", "tools": {"note": entry}}, tools=[notes.note]) as gw:
        for text in "ab":
            assert gw.session().call("note", {"text": text}).status == "ok"
"""
AT_IMPORT = """
    LOG = open("data/log", "a")
    LOG.write("-")
    def note(text: str): LOG.write(text)
"""
ON_USE = """
    import pathlib
    log = None
    def note(text: str):
        global log
        log = log or pathlib.Path("data/log").open("a")
        log.write(text)
"""


@pytest.mark.parametrize("mode", ["fresh", "warm"])
@pytest.mark.parametrize(("notes", "expected"), [(AT_IMPORT, "-ab-"), (ON_USE, "ab")], ids="AB")
def test_a_file_that_stays_open_is_written_once(tmp_path, mode, notes, expected):
    main = MAIN.replace("MODE", repr(mode))
    write(tmp_path, {"main.py": main, "notes.py": notes, "data/log": ""})
    run_script(tmp_path)
    # One dash is the sandbox's import, and the other the host's, which is written as it exits.
    assert (tmp_path / "data/log").read_text() == expected


def test_work_that_a_fresh_call_leaves_running_is_pointed_out(confined):
    def thread() -> None:
        threading.Thread(target=lambda: time.sleep(60), daemon=True).start()

    def timer() -> None:
        later = threading.Timer(60, lambda: None)
        later.daemon = True
        later.start()

    async def task() -> None:
        async def later():
            await asyncio.sleep(60)

        asyncio.get_running_loop().create_task(later())

    async def idle_pools() -> int:
        pool = concurrent.futures.ThreadPoolExecutor()
        return pool.submit(lambda: 1).result() + await asyncio.to_thread(lambda: 2)

    session = confined(thread, timer, task, idle_pools)
    for name in ("thread", "timer", "task"):
        assert "that work was not finished" in session.call(name, {}).content
    assert session.call("idle_pools", {}).content == "3"
    assert "not finished" not in confined(thread, mode="warm").call("thread", {}).content


def test_a_call_lasts_until_its_threads_end_as_a_script_does(confined, tmp_path):
    def later(seconds: float) -> None:
        threading.Timer(seconds, lambda: (tmp_path / "sent").touch()).start()

    result = confined(later, write=[str(tmp_path)]).call("later", {"seconds": 0.2})
    assert result.ok and "not finished" not in result.content and (tmp_path / "sent").exists()
    assert confined(later, timeout="0.2s").call("later", {"seconds": 60}).status == "timeout"
