"""Checkpoints are written as work goes on, however the work ends."""

import json
import subprocess
import sys
import time

import pytest

from gateway import Gateway, PolicyError
from tests.audit.logs import bodies, verdicts
from tests.audit.shop import audit, get_order, open_shop, trade
from tests.support import ROOT, policy

APPEND = """
import multiprocessing, sys
from gateway.store import Store, maintenance
maintenance.DELAY = {delay}
store = Store()
def work(count=1):
    for number in range(count):
        store.log.append("note", None, {{"number": number}})
"""


def start(ending, delay=600):
    program = APPEND.format(delay=delay) + ending
    return subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stderr=subprocess.PIPE)


def verdict():
    return json.loads(audit("verify", "--json").stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "work()",
        "work(); store.close(); import os; os._exit(0)",
        "work(); del store; import gc; gc.collect()",
        "child = multiprocessing.get_context('fork').Process(target=work); child.start()",
    ],
)
def test_the_tail_of_a_short_lived_process_is_covered(ending):
    assert start(ending).communicate(timeout=60)[1] == b""
    assert (verdict()["records"], verdict()["uncovered"]) == (1, 0)


def test_the_next_process_covers_what_a_killed_one_left(store_path):
    start("work(); import os; os.kill(os.getpid(), 9)").communicate(timeout=60)
    assert (verdict()["ok"], verdict()["uncovered"]) == (True, 1)
    open_shop().close()
    assert verdict()["uncovered"] == 0


def test_a_process_that_falls_idle_covers_its_tail(monkeypatch):
    monkeypatch.setattr("gateway.store.maintenance.DELAY", 0.01)
    with open_shop() as gateway:
        gateway.session().call("get_order", {"order_id": "A7"})
        deadline = time.monotonic() + 60
        while verdict()["uncovered"]:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.slow
def test_two_processes_append_while_a_third_verifies(store_path):
    open_shop().close()
    writers = [start("work(1500)", delay=0.005) for _ in range(2)]
    while any(writer.poll() is None for writer in writers):
        assert verdict()["fault"] is None
        time.sleep(0.05)
    assert [writer.communicate()[1] for writer in writers] == [b"", b""]
    assert verdicts(store_path) == (0, 0)
    assert (len(bodies(store_path)), verdict()["uncovered"]) == (3001, 0)


def test_a_checkpoint_that_a_crash_cut_short_does_no_harm(day, store_path):
    with store_path.with_name("gateway.db.checkpoints").open("a") as file:
        file.write('{"v":1,"kind":"chec')
    trade(store_path)
    assert verdicts(store_path) == (0, 0)
    assert verdict()["uncovered"] == 0


def test_calls_go_on_with_a_warning_if_checkpoints_cannot_be_written(day, store_path, capsys):
    file = store_path.with_name("gateway.db.checkpoints")
    file.unlink()
    file.mkdir()
    assert trade(store_path)["read"].ok
    assert "may have no checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("end", [".key", ".checkpoints"])
def test_the_key_and_the_checkpoints_are_private_and_no_tool_can_be_granted_them(store_path, end):
    open_shop().close()
    path = store_path.with_name(store_path.name + end)
    assert path.stat().st_mode & 0o777 == 0o600
    entry = {"effect": "read", "sandbox": {"read": [str(path)]}}
    with pytest.raises(PolicyError, match="the store"):
        Gateway(policy({"get_order": entry}), tools=[get_order])
