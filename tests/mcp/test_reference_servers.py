"""The reference servers, from their usual command lines: confined, and with the official client."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess

import pytest
from mcp import Client, StdioServerParameters, types

from tests.mcp.harness import READ, require, save, search_path
from tests.support import ROOT, cli_process, logged_calls, records

FILESYSTEM = "@modelcontextprotocol/server-filesystem"
PINNED = {"npx": "@2026.8.31", "uvx": "@2026.10.19"}


pytestmark = pytest.mark.slow


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    require("node", "npm", "uv", "git")
    monkeypatch.setenv("PATH", search_path())
    # install.sh has filled the caches.
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("npm_config_offline", "true")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/.env").write_text("KEY=private")
    return tmp_path / "workspace"


def installed(*arguments):
    """The server as a client would start it: from elsewhere, with few variables."""
    done = cli_process("mcp", "install", *arguments)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["mcpServers"].values()
    return StdioServerParameters(**entry, cwd="/", env={"PATH": os.defpath})


def use(server, scenario, **options):
    async def run():
        async with Client(server, **options) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return ("ERROR " if result.is_error else "") + result.content[0].text

            await scenario(client, call)

    asyncio.run(run())
    isolations = {one["isolation"] for one in records("decision") if "isolation" in one}
    assert isolations and all("landlock" in isolation for isolation in isolations)


def answering(questions, **content):
    async def answer(context, params):
        questions.append(params.message)
        return types.ElicitResult(action="accept", content=content)

    return answer


def test_the_manuals_recipe_with_the_filesystem_server(workspace):
    manual = (ROOT / "docs/mcp.md").read_text()
    copy, folder, install = manual.split("```sh\n")[1].split("```")[0].splitlines()
    assert folder == "mkdir -p workspace"
    subprocess.run(copy.replace("policies/", f"{ROOT}/policies/").split(), check=True)
    assert cli_process("check", "mcp-filesystem.yaml").returncode == 0
    assert "Nothing to serve" in cli_process("mcp", "mcp-filesystem.yaml").stderr
    server = installed(*shlex.split(install.replace(FILESYSTEM, FILESYSTEM + PINNED["npx"]))[3:])
    assert server.args[-2:] == [FILESYSTEM + PINNED["npx"], "./workspace"]
    (workspace / "innocent").symlink_to(".env")
    note, questions = str(workspace / "note.txt"), []

    async def scenario(client, call):
        assert len((await client.list_tools()).tools) == 14
        assert "ERROR" not in await call("write_file", path=note, content="héllo")
        edits = [{"oldText": "héllo", "newText": "bye"}]
        assert "ERROR" not in await call("edit_file", path=note, edits=edits)
        assert await call("read_text_file", path=note) == "bye"
        assert "bye" in await call("read_multiple_files", paths=[note])
        assert "note.txt" in await call("directory_tree", path=str(workspace))
        for path, reason in [
            (f"{workspace}/.env", "may hold secrets"),
            (f"{workspace}/innocent", "may hold secrets"),
            ("innocent", "full path"),
            (f"{workspace}/x/../note.txt", "full path"),
            (f"{workspace.parent}/mcp-filesystem.yaml", "Only files in"),
        ]:
            assert reason in await call("read_text_file", path=path)
            assert reason in await call("read_multiple_files", paths=[note, path])
            assert reason in await call("write_file", path=path, content="x")
            assert reason in await call("move_file", source=path, destination=note + "2")
        assert not questions
        await call("move_file", source=note, destination=note + ".old")
        await call("create_directory", path=f"{workspace}/.git/hooks")

    use(server, scenario, elicitation_callback=answering(questions, approve=True))
    assert len(questions) == 2 and (workspace / "note.txt.old").read_text() == "bye"
    assert (workspace / ".env").read_text() == "KEY=private"


def test_the_git_server_under_its_policy(workspace):
    def git(*words):
        return subprocess.check_output(["git", "-C", workspace, *words], text=True)

    git("init", "-q")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    git("add", ".env")
    git("-c", "commit.gpgsign=false", "commit", "-qm", "Start")
    (workspace / "src").mkdir()
    (workspace / "src/a.txt").write_text("one")
    shutil.copy(ROOT / "policies/mcp-git.yaml", ".")
    command = ["uvx", "mcp-server-git" + PINNED["uvx"], "--repository", "./workspace"]
    here, questions = {"repo_path": str(workspace)}, []

    async def scenario(client, call):
        assert len((await client.list_tools()).tools) == 12
        assert "src/" in await call("git_status", **here)
        assert "ERROR" not in await call("git_add", files=["src"], **here)
        assert "+one" in await call("git_diff_staged", **here)
        assert "ERROR" not in await call("git_commit", message="Add a", **here)
        assert "ERROR" not in await call("git_create_branch", branch_name="next", **here)
        assert "ERROR" not in await call("git_checkout", branch_name="next", **here)
        assert await call("git_show", revision="HEAD:src/a.txt", **here) == "one"
        assert "may hold secrets" in await call("git_show", revision="HEAD:.env", **here)
        assert "+one" in await call("git_show", revision="HEAD", **here)
        assert "withheld" in await call("git_show", revision="HEAD~1", **here)
        (workspace / ".env").write_text("KEY=changed")
        assert "withheld" in await call("git_diff_unstaged", **here)
        assert "withheld" in await call("git_diff", target="HEAD~1", **here)
        assert "Only the repository" in await call("git_log", repo_path=str(workspace.parent))
        assert not questions
        for files in (["."], [".env"], ["*"]):
            assert "rejected" in await call("git_add", files=files, **here)
        assert "rejected" in await call("git_reset", **here)

    server = installed("mcp-git.yaml", "--", *command)
    use(server, scenario, mode="legacy", elicitation_callback=answering(questions, approve=False))
    assert git("log", "-1", "--format=%s %an %D").startswith("Add a Test HEAD -> next")


def test_the_time_and_everything_servers_behind_one_policy(workspace, monkeypatch):
    monkeypatch.setenv("HOSTS_KEY", "not-for-servers")
    everything = "npx -y @modelcontextprotocol/server-everything" + PINNED["npx"]
    names = "convert_time echo get-env get-tiny-image get-structured-content resources/read"
    names += " prompts/get trigger-long-running-operation trigger-elicitation-request"
    policy = {
        "version": 1,
        "name": "both",
        "sources": [
            {"mcp": {"command": "uvx mcp-server-time" + PINNED["uvx"]}},
            {"mcp": {"command": everything}},
        ],
        "tools": dict.fromkeys(names.split(), READ),
    }
    server = installed(save(policy, workspace.parent / "both.yaml"))
    server.env["HOSTS_KEY"], questions, steps = "not-for-servers", [], []

    async def progress(done, total, message):
        steps.append(done)

    async def scenario(client, call):
        assert len((await client.list_tools()).tools) == 7
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Taipei"}
        assert "20:00" in await call("convert_time", time="12:00", **zones)
        assert "hello" in await call("echo", message="hello")
        assert "not-for-servers" not in await call("get-env")
        assert "ERROR Denied" in await call("get-sum", a=1, b=2)
        assert "image" in [
            block.type for block in (await client.call_tool("get-tiny-image")).content
        ]
        weather = await client.call_tool("get-structured-content", {"location": "Chicago"})
        assert "temperature" in weather.structured_content
        work = {"duration": 0.2, "steps": 2}
        await client.call_tool("trigger-long-running-operation", work, progress_callback=progress)
        assert "ERROR" not in await call("trigger-elicitation-request")
        first = (await client.list_resources()).resources[0]
        assert (await client.read_resource(first.uri)).contents
        assert (await client.get_prompt("simple-prompt")).messages

    use(server, scenario, elicitation_callback=answering(questions, name="Ada"))
    assert steps[0] == 1 and len(questions) == 1
    assert [call["tool"] for call in logged_calls()][-2:] == ["resources/read", "prompts/get"]
