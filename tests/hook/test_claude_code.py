"""The real Claude Code CLI, against a loopback model, with the hook as `install` writes it."""

import json
import os
import sys

import pexpect
import pytest

from gateway import Answer
from gateway.adapters.hook import catalog
from gateway.adapters.hook import settings as editing
from tests.adapters.loopback import ModelServer, calls, says
from tests.hook.stage import CLAUDE, MODEL, SERVER, answering, statuses, told
from tests.support import eventually, logged_calls

RULES = [{"deny": 'may_run(args.command, "mkdir")'}, {"ask": 'args.command.contains("asked")'}]
BASH = {"Bash": {"effect": "write", "rules": RULES}}

pytestmark = pytest.mark.slow


def install(stage):
    path = stage.project / ".claude/settings.local.json"
    editing.install(path, editing.hook_command([str(stage.policy)]))
    return path


def commands(*texts):
    return [calls(("Bash", {"command": text})) for text in texts]


def made(stage):
    return sorted(path.name for path in stage.project.iterdir() if path.name != ".claude")


def test_allow_deny_approve_edit_reject_and_claude_codes_own_refusal(stage):
    stage.write_policy(BASH | {"Write": {"effect": "write"}})
    install(stage)
    edit = Answer(True, args={"command": "touch asked-edited"}, by="ann")
    answering(Answer(True, by="ann"), edit, Answer(False, reason="Not that one."))
    script = commands("touch plain", "mkdir denied", *(f"touch asked{n}" for n in "123"), "false")
    unpermitted = calls(("Write", {"file_path": str(stage.project / "b.txt"), "content": ""}))
    with ModelServer(*script, unpermitted, says("Done.")) as model:
        assert stage.claude(model, "--allowedTools", "Bash").stdout == "Done.\n"
    assert made(stage) == ["asked-edited", "asked1", "plain"]
    assert statuses() == ["ok", "denied", "ok", "ok", "rejected", "error", "denied"]
    assert logged_calls()[-1]["rule"] == "claude-code"
    assert not any("notes" in call for call in logged_calls())
    assert "Denied; nothing ran." in told(model)[1]
    assert "Not that one." in told(model)[4]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda policy: policy.write_text("version: 1\ntools: ["), "policy.yaml:"),
        (lambda policy: policy.unlink(), "can't be read"),
    ],
    ids=["broken", "missing"],
)
def test_a_faulty_policy_blocks(stage, damage, words):
    stage.write_policy(BASH)
    install(stage)
    damage(stage.policy)
    with ModelServer(*commands("touch plain"), says("Done.")) as model:
        assert stage.claude(model, "--allowedTools", "Bash").stdout == "Done.\n"
    assert made(stage) == []
    assert words in told(model)[0]


@pytest.mark.parametrize(
    ("key", "status", "files"), [("1", "ok", ["asked"]), ("2", "denied", [])], ids=["yes", "no"]
)
def test_in_a_terminal_claude_code_asks_whatever_its_own_allow_list_says(stage, key, status, files):
    stage.write_policy(BASH)
    install(stage)
    set_up = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": ["test"], "rejected": []},
        "projects": {str(stage.project): {"hasTrustDialogAccepted": True}},
    }
    (stage.home / ".claude").mkdir()
    (stage.home / ".claude/.claude.json").write_text(json.dumps(set_up))
    steps = iter(commands("touch asked"))

    def script(request):  # it also asks for a title
        return next(steps, says("Done.")) if request.get("tools") else says("Title")

    def settled():
        # A no is learnt of at the next prompt, which the same keys then submit.
        for pressed in (key, "\r"):
            terminal.send(pressed)
            terminal.expect(pexpect.TIMEOUT, timeout=0.3)
        return statuses() != ["running"]

    arguments = ["--permission-mode", "default", "--allowedTools", "Bash", "--model", MODEL, "Go."]
    with ModelServer(script) as model:
        env = os.environ | stage.model_env(model) | {"TERM": "xterm"}
        with pexpect.spawn(str(CLAUDE), arguments, 60, cwd=stage.project, env=env) as terminal:
            terminal.expect("proceed")
            assert made(stage) == []
            eventually(settled)
    (call,) = logged_calls()
    assert (made(stage), call["status"], call["asked_by"]) == (files, status, "claude-code")
    assert "approver" not in call


def test_an_mcp_tool_draws_on_a_budget(stage):
    pay = {"effect": "write", "spend": {"money": "args.amount"}}
    stage.write_policy({"mcp__shop__pay": pay}, budgets={"money": {"limit": 100, "per": "day"}})
    install(stage)
    servers = {"mcpServers": {"shop": {"command": sys.executable, "args": ["-c", SERVER]}}}
    with ModelServer(*[calls(("mcp__shop__pay", {"amount": 60}))] * 2, says("Done.")) as model:
        stage.claude(model, "--allowedTools", "mcp__shop", "--mcp-config", json.dumps(servers))
    assert statuses() == ["ok", "over_budget"]
    assert "Paid 60." in told(model)[0]


def test_a_call_that_ran_stays_charged_when_its_report_is_lost(stage):
    stage.write_policy(BASH | {"Agent": {"effect": "read"}})
    path = install(stage)
    settings = json.loads(path.read_text())
    del settings["hooks"]["PostToolUse"]
    path.write_text(json.dumps(settings))
    task = calls(("Agent", {"description": "Help", "prompt": "Help.", "run_in_background": False}))
    with ModelServer(*commands("touch a"), task, *commands("touch b"), says("Done.")) as model:
        stage.claude(model, "--allowedTools", "Bash,Agent")
    assert (made(stage), statuses()) == (["a", "b"], ["unknown", "error", "unknown"])


def test_the_catalog_has_claude_codes_arguments(stage, monkeypatch):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "false")
    with ModelServer(says("Done.")) as model:
        stage.claude(model, "--allowedTools", "Glob,Grep")
    real = {tool["name"]: tool["input_schema"] for tool in model.requests[0]["tools"]}
    for name in catalog.DESCRIBED:
        ours = catalog.schema_of(name, None)
        assert ours["properties"].keys() >= real[name]["properties"].keys(), name
        assert set(ours["required"]) <= set(real[name]["required"]), name
