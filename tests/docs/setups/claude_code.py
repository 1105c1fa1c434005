"""These run the real Claude Code, which the Claude Agent SDK brings along."""

from tests.adapters.loopback import calls, says
from tests.docs.hooks import after, before
from tests.docs.pages import examples
from tests.hook.stage import Stage, statuses
from tests.support import logged_calls


def prepare(reader):
    reader.stage = Stage(reader.root)
    reader.stack.callback(reader.stage.close)
    reader.tools = []


@after("gateway hook install")
def it_guards_claude_code(reader):
    reader.model.play(
        calls(("Write", {"file_path": "notes.txt", "content": "Hello."})),
        calls(("Read", {"file_path": "notes.txt"})),
        calls(("Edit", {"file_path": "notes.txt", "old_string": "Hello", "new_string": "Bye"})),
        calls(("Bash", {"command": "cd .claude"})),
        calls(("Bash", {"command": "rm ../claude-code.yaml"})),
        calls(("Bash", {"command": "echo {} > settings.local.json"})),
        says("Done."),
    )
    reader.stage.claude(reader.model, "--allowedTools", "Bash,Write,Edit")
    assert statuses() == ["ok"] * 4 + ["denied"] * 2
    assert [call["rule"] for call in logged_calls()[4:]] == ["guard", "guard"]
    assert not any("notes" in call for call in logged_calls())
    assert (reader.folder / "notes.txt").read_text() == "Bye."
    assert (reader.folder / "claude-code.yaml").exists()
    reader.sh("gateway hook uninstall")


@after("name: team")
def it_decides_as_described(reader):
    reader.stage.policy.write_text(reader.example.text)
    assert reader.stage.play("Bash", {"command": "git push"}) == "deny"
    assert reader.stage.play("mcp__github__create_issue", {"title": "A"}) == "pass"


@before("name: maths")
def its_tool(reader):
    reader.write("maths.py", 'def add(a: int, b: int):\n    """Add two numbers."""\n')
    reader.tools = ["--tools", "maths.py"]


@before("import guard")
def a_sum(reader):
    policy = next(one for one in examples("docs/claude-code.md") if "name: maths" in one.text)
    reader.write("policy.yaml", policy.text)
    reader.model.play(
        calls(("mcp__maths__add", {"a": 19, "b": 23})),
        lambda _request: says(logged_calls()[-1]["result"]),
    )


@after("import guard")
def it_ran_confined(reader):
    assert reader.output == "42\n"
    assert logged_calls()[-1]["isolation"] != "none"
