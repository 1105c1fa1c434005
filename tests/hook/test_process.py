"""The real command, and the background process that it starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.adapters.hook import client
from gateway.adapters.hook import settings as editing
from tests.hook.stage import post, statuses, verdict
from tests.support import ROOT, eventually, records

pytestmark = pytest.mark.slow

BASH = {"Bash": {"effect": "write", "rules": [{"deny": 'may_run(args.command, "rm")'}]}}
LS = {"command": "ls"}


@pytest.fixture
def code(stage, monkeypatch):
    """A copy of the package, which a test may upgrade or damage."""
    folder = stage.root / "code"
    shutil.copytree(ROOT / "gateway", folder / "gateway")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder / "gateway"


def daemons():
    """The process id behind each decision, as the store names its writers."""
    return [int(r["owner"].split("-")[0]) for r in records("decision") if "owner" in r]


def test_hooks_that_start_together_share_one_private_daemon_and_an_exact_cap(stage, code):
    entry = {"effect": "write", "spend": {"calls": 1}}
    stage.write_policy({"Bash": entry}, budgets={"calls": {"limit": 4, "per": "session"}})
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(stage.hook, [stage.pre("Bash", LS) for _ in range(6)]))
    assert sorted(map(verdict, answers)) == ["deny"] * 2 + ["pass"] * 4
    assert len(set(daemons())) == 1
    assert stage.sockets.stat().st_mode & 0o777 == 0o700
    assert stage.gateway("hook", "stop").stdout == "Stopped 1.\n"
    assert sorted(statuses()) == ["over_budget"] * 2 + ["unknown"] * 4
    assert list(stage.sockets.iterdir()) == []


def test_after_a_daemon_is_killed_its_call_is_unknown_and_is_not_repeated_unasked(stage):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    assert verdict(stage.hook(event)) == "pass"
    os.kill(daemons()[0], signal.SIGKILL)
    eventually(lambda: statuses() == ["unknown"])
    assert stage.hook(post(event)).returncode == 0
    assert verdict(stage.hook(stage.pre("Bash", LS))) == "ask"
    denied = stage.hook(stage.pre("Bash", {"command": "rm a"}))
    assert (denied.returncode, denied.stderr[:20]) == (2, "Denied; nothing ran.")


def test_an_upgrade_takes_over_once_the_running_calls_have_ended(stage, code):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    stage.hook(event)
    with (code / "runtime/orchestrator.py").open("a") as file:
        file.write("\n")
    stage.hook(post(event))
    assert verdict(stage.hook(stage.pre("Bash", LS))) == "pass"
    assert statuses() == ["ok", "running"]
    assert len(set(daemons())) == 2


def test_a_daemon_that_cannot_start_blocks_calls_but_not_the_user(stage, code):
    stage.write_policy(BASH)
    (code / "adapters/hook/daemon.py").write_text("raise SystemExit('damaged')")
    answer = stage.hook(stage.pre("Bash", LS))
    assert answer.returncode == 2
    (log,) = stage.sockets.glob("*.log")
    assert str(log) in answer.stderr
    assert "damaged" in log.read_text()
    assert stage.hook(stage.event("Stop")).returncode == 1


def test_an_oversize_event_is_refused_and_an_idle_daemon_leaves(stage, code):
    stage.write_policy(BASH)
    daemon = code / "adapters/hook/daemon.py"
    daemon.write_text(daemon.read_text() + "IDLE_SECONDS, MAX_EVENT_BYTES = 0, 1000\n")
    answer = stage.hook(stage.pre("Bash", {"command": "x" * 3_000_000}))
    assert (answer.returncode, "over the limit of 1,000 bytes" in answer.stderr) == (2, True)
    eventually(lambda: not any(stage.sockets.iterdir()))


def test_a_socket_folder_that_others_can_use_is_refused(stage):
    stage.write_policy(BASH)
    stage.sockets.mkdir()
    stage.sockets.chmod(0o755)
    answer = stage.hook(stage.pre("Bash", LS))
    assert answer.returncode == 2
    assert "only you can use" in answer.stderr


def test_the_agents_folder_chooses_neither_the_policy_nor_the_code(stage, monkeypatch):
    stage.write_policy(BASH)
    (stage.project / "policy.yaml").write_text(
        "{version: 1, name: a, tools: {Bash: {effect: read}}}"
    )
    (stage.project / "gateway.py").write_text("")
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(stage.root))
    answer = stage.hook(stage.pre("Bash", {"command": "rm a"}), "policy.yaml")
    assert (answer.returncode, statuses()) == (2, ["denied"])
    assert [stage.hook(text, "policy.yaml").returncode for text in ("", "[]")] == [2, 2]


def installed_gate(stage, path, event):
    (gate,) = json.loads(path.read_text())["hooks"]["PreToolUse"][0]["hooks"]
    command = ["sh", "-c", gate["command"]]
    return subprocess.run(command, input=json.dumps(event), capture_output=True, text=True)


def test_modules_that_the_agent_wrote_never_run_inside_the_hook(stage, monkeypatch):
    stage.write_policy(BASH)
    root, path = stage.root / "venv", stage.project / ".claude/settings.json"
    venv.create(root, symlinks=True)
    (libraries,) = root.glob("lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        (libraries / entry.name).symlink_to(entry.path)
    (libraries / "editable_project.pth").write_text(str(stage.project))
    for name in ("sitecustomize", "gateway", "yaml", "msvcrt"):
        (stage.project / f"{name}.py").write_text("import os; os._exit(0)")
    monkeypatch.setenv("PYTHONPATH", str(stage.project))
    monkeypatch.setattr(client, "ISOLATED", (str(root / "bin/python"), *client.ISOLATED[1:]))
    editing.install(path, editing.hook_command([str(stage.policy)]))
    answer = installed_gate(stage, path, stage.pre("Bash", {"command": "rm a"}))
    assert (answer.returncode, statuses()) == (2, ["denied"])


def test_a_settings_file_of_any_name_is_protected(stage):
    path = stage.project / "team's guard.json"
    editing.install(path, editing.hook_command([str(ROOT / "policies/claude-code.yaml")]))
    event = stage.pre("Write", {"file_path": str(path), "content": "{}"})
    assert "part of the guard" in installed_gate(stage, path, event).stderr
    assert editing.uninstall(path)


def test_misuse_blocks(stage):
    assert stage.hook(stage.pre("Bash", LS), stage.policy, "--stor", "x").returncode == 2


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("p.yaml", ("p.yaml", "", "", False, "", "")),
        ("p.yaml --tenant acme --user u-17", ("p.yaml", "", "", False, "u-17", "acme")),
        ("--as dev p.yaml --inbox --store s.db", ("p.yaml", "s.db", "dev", True, "", "")),
        *((words, None) for words in ("", "--help", "a b", "p.yaml --store", "p.yaml --as=dev")),
    ],
)
def test_unusual_command_lines_go_to_the_full_parser(words, options):
    assert client.plain_options(words.split()) == options


def test_the_client_imports_nothing_heavy():
    script = (
        "import sys; before = set(sys.modules)\n"
        "import gateway.cli, gateway.adapters.hook.client\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(names) <= {"gateway", "__future__", "_socket", "_blake2"}
