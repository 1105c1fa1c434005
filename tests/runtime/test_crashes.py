"""What a process that dies leaves behind is settled by whoever comes next."""

import json
import os
import signal
import subprocess
import sys

import pytest

from gateway import Gateway
from tests.support import ROOT, cli, logged_calls, policy, reply

pytestmark = pytest.mark.both_stores


@pytest.mark.slow
@pytest.mark.parametrize("driver", [[], ["--async"]], ids=["sync", "async"])
def test_a_short_fault_run(store_path, driver):
    store = ["--postgresql"] if isinstance(store_path, str) else []
    command = [sys.executable, "-m", "tests.runtime.fault_run", "60", *store, *driver]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["effects"] > 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("next_step", ["the same turn", "the same call", "a restart"])
def test_a_call_whose_process_died_is_unknown_and_stays_charged(next_step):
    host = os.getpid()

    def pay():
        assert os.getpid() != host
        os.kill(os.getpid(), signal.SIGKILL)

    def start():
        entries = {"pay": {"effect": "write", "spend": {"money": 4}}}
        return Gateway(policy(entries, budgets={"money": {"limit": 10, "per": "day"}}), tools=[pay])

    session, turn = start().session(), reply(("pay", {}))
    session.handle(reply(id="warm-up"))
    if (child := os.fork()) == 0:
        try:
            session.handle(turn)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert logged_calls()[0]["status"] == "unknown"
    if next_step == "the same turn":
        assert "Outcome unknown" in session.handle(turn)[1]["content"][0]["content"]
    elif next_step == "the same call":
        assert session.call("pay", wait=False).rule == "after unknown"
    else:
        assert start().session().check("pay").verdict == "ask"
    balance = json.loads(cli("budgets", "--json").stdout)
    assert (balance["spent"], balance["held"]) == ("4", "0")
