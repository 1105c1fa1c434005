"""The recipes in docs/claude-code.md, run as printed."""

import os
import subprocess
import sysconfig

from tests.adapters.loopback import ModelServer, calls, says
from tests.hook.stage import statuses
from tests.support import logged_calls
from tests.test_docs import blocks, run_python

PAGE = "docs/claude-code.md"


def test_the_hook_recipe(stage, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    subprocess.run(["sh", "-e", "-c", blocks(PAGE, "sh")[0]], cwd=stage.project, check=True)
    script = [
        calls(("Write", {"file_path": "notes.txt", "content": "Hello."})),
        calls(("Read", {"file_path": "notes.txt"})),
        calls(("Edit", {"file_path": "notes.txt", "old_string": "Hello", "new_string": "Bye"})),
        calls(("Bash", {"command": "cd .claude"})),
        calls(("Bash", {"command": "rm ../claude-code.yaml"})),
        calls(("Bash", {"command": "echo {} > settings.local.json"})),
    ]
    with ModelServer(*script, says("Done.")) as model:
        stage.claude(model, "--allowedTools", "Bash,Write,Edit")
    assert statuses() == ["ok"] * 4 + ["denied"] * 2
    assert [call["rule"] for call in logged_calls()[4:]] == ["guard", "guard"]
    assert not any("notes" in call for call in logged_calls())
    assert (stage.project / "notes.txt").read_text() == "Bye."
    assert (stage.project / "claude-code.yaml").exists()


def test_the_example_policy(stage):
    stage.policy.write_text(blocks(PAGE, "yaml")[0])
    assert stage.play("Bash", {"command": "git push"}) == "deny"
    assert stage.play("mcp__github__create_issue", {"title": "A"}) == "pass"


def test_the_sdk_recipe(stage):
    (stage.project / "policy.yaml").write_text(blocks(PAGE, "yaml")[1])

    def repeat_the_result(_request):
        (call,) = logged_calls()
        return says(call["result"])

    with ModelServer(calls(("mcp__maths__add", {"a": 19, "b": 23})), repeat_the_result) as model:
        printed = run_python(stage.project, blocks(PAGE, "python")[0], **stage.model_env(model))
    assert printed == "42\n"
    assert logged_calls()[0]["isolation"] != "none"
