import re
import shlex
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from rich.cells import cell_len

from gateway.cli.demo import folder, script, tour
from tests.approval.prompting import QUESTION, Terminal
from tests.examples.copies import edit
from tests.support import ROOT, cli_process, logged_calls

pytestmark = pytest.mark.slow

BEFORE_REFUND = ["ok", "denied", "invalid", "ok"]
AFTER_REFUND = ["timeout", "error", "ok", "ok", "over_budget"]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where the demo makes its folder. The name needs quoting in a shell."""
    place = tmp_path / "it's 臨時"
    place.mkdir()
    monkeypatch.setenv("TMPDIR", str(place))
    monkeypatch.setattr("tempfile.tempdir", str(place))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("GATEWAY_LOG", "")
    monkeypatch.delenv("GATEWAY_LOG")
    return place


def demo_calls(temporary):
    (store,) = temporary.glob("gateway-demo-*/demo.db")
    return logged_calls(store)


def prose(text):
    return " ".join(re.sub(r"\x1b\[[\d;?]*\w", "", text).split())


def test_with_no_terminal(temporary, store_path, tmp_path):
    done = cli_process("demo", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    told, calls = prose(done.stdout), demo_calls(temporary)
    assert "The model and the customer are scripted" in told
    assert "answers are scripted" in told and calls[4]["approver"] == "the demo's script"
    assert [call["status"] for call in calls] == [*BEFORE_REFUND, "ok", *AFTER_REFUND]
    assert "delivered to 臺北市" in told and "I have refunded $180.00" in told
    assert "Verified: the hash chain" in told

    (own,) = temporary.iterdir()
    canary = (own / folder.DATA / folder.CANARY).read_text().split()[-1]
    assert "Permission denied" in told and canary not in told + str(calls)
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert not store_path.exists() and list(tmp_path.iterdir()) == [temporary]
    story = [line for line in done.stdout.splitlines() if own.name not in line]
    assert max(map(cell_len, story)) < 80

    pasted = done.stdout.splitlines()[-1]
    bare = {"PATH": "/nowhere", "LC_ALL": "C.UTF-8"}
    review = subprocess.check_output(pasted, shell=True, text=True, env=bare, cwd="/")
    assert len(review.splitlines()) == len(calls) + 1 and review in done.stdout


def test_the_story_is_the_same_each_time():
    first, second = (cli_process("demo").stdout for _ in range(2))
    varying = r"\b[0-9a-f]{8,}\b|\d\d-\d\d [\d:]{8}|gateway-demo-\w+"
    assert "over_budget" in first and re.sub(varying, "", first) == re.sub(varying, "", second)


def edited_to(amount):
    return [(QUESTION, "e amount"), ("New value", amount), (QUESTION, "y")]


@pytest.mark.parametrize(
    ("answers", "status", "said"),
    [
        ([(QUESTION, "y")], "ok", "I have refunded $180.00 for order A7."),
        ([(QUESTION, "n 請先寄照片")], "rejected", "my supervisor said no. Nothing was refunded."),
        (edited_to("90.5"), "ok", "I have refunded $90.50 for order A7."),
        (edited_to("400"), "error", "did not accept it. Nothing was refunded."),
    ],
    ids=["approve", "reject", "edit", "edit to more than was paid"],
)
def test_on_a_terminal(temporary, answers, status, said):
    with Terminal(f"{shlex.quote(sys.executable)} -m gateway demo --fast") as terminal:
        for question, keys in answers:
            terminal.answer(question, keys)
        told = prose(terminal.finish())
    assert terminal.exitstatus == 0
    assert said in told and told.count("I have refunded") == (status == "ok")
    assert "answers are scripted" not in told and ("請先寄照片" in told) == (status == "rejected")
    statuses = [call["status"] for call in demo_calls(temporary)]
    assert statuses == [*BEFORE_REFUND, status, *AFTER_REFUND]


def test_a_named_store_must_be_new(tmp_path):
    store = tmp_path / "mine.db"
    assert cli_process("demo", "--store", store).stdout.endswith(f"--store {store}\n")
    again = cli_process("demo", "--store", store)
    assert again.returncode == 2 and "Name a new file" in again.stderr
    assert len(logged_calls(store)) == 10


def test_a_machine_that_cannot_confine_is_told_why(temporary, monkeypatch, capsys):
    monkeypatch.setattr("landlockpy.abi_version", lambda: 0)
    with pytest.raises(SystemExit) as ended:
        tour.give_tour(None, fast=True)
    shown = capsys.readouterr()
    assert ended.value.code == 2 and "the kernel has no Landlock" in prose(shown.err)
    assert shown.out == "" and not list(temporary.iterdir())


def test_a_scene_that_goes_wrong_is_reported(examples, monkeypatch, capsys):
    edit(examples / folder.POLICY, "read: [../tools/data/shop/help]", "read: [../tools/data/shop]")
    monkeypatch.setattr(folder, "_PACKAGED", examples)
    monkeypatch.setattr(tour, "SCENES", [s for s in script.SCENES if "sandbox" in s.title])
    assert tour.give_tour(None, fast=True) == 1
    told = prose(capsys.readouterr().out)
    assert "That went wrong" in told and "It says: The demo made this file" in told


def test_the_wheel_carries_all_that_the_demo_copies(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    folder.copy_shop(tmp_path)
    copied = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert Path(folder.POLICY) in copied
    for path in copied:
        (source,) = (source for source in included if path.is_relative_to(source))
        assert ROOT / included[source] == folder._PACKAGED / source
