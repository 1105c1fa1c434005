"""Local servers as sources, through the Python API."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import PolicyError
from tests.mcp.harness import READ, WRITE, Toy, is_running, policy_for, save
from tests.support import eventually, logged_calls, records, reply


@pytest.fixture(params=["unconfined", "confined"])
def source(request, toy):
    return toy.confined() if request.param == "confined" else toy.source()


@pytest.mark.parametrize("protocol_kind", ["handshake", "stateless", "fragile"])
def test_a_servers_tools_serve_an_agent_loop(toy, opened, protocol_kind):
    session = opened(policy_for(toy.source(protocol_kind))).session()
    assert "unlisted" not in [tool["name"] for tool in session.tools("anthropic")]
    messages = session.handle(reply(("echo", {"n": 1}), ("unlisted", {})))
    first, second = messages[-1]["content"]
    assert (first["content"], second["is_error"]) == ('{"n": 1}', True)


@pytest.mark.slow
def test_a_crashed_server_is_restarted_without_repeating_the_write(toy, opened, source):
    session = opened(policy_for(source)).session()
    crashed = session.call("append", {"word": "a", "crash": True})
    assert crashed.status == "unknown" and "status 3" in crashed.content
    after = session.call("append", {"word": "b"})
    assert after.ok and "restarted" in after.content
    assert toy.effects == ["a", "b"]
    assert session.check("append", {"word": "a", "crash": True}).verdict == "ask"


def test_a_server_that_died_while_idle_costs_no_call(toy, opened):
    session = opened(policy_for(toy.source())).session()
    pid = int(session.call("probe").content)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    assert session.call("append", {"word": "a"}).ok and toy.effects == ["a"]


@pytest.mark.slow
def test_at_the_deadline_the_server_is_told_and_its_work_ends(toy, opened, source):
    session = opened(policy_for(source, tools={"hang": READ | {"timeout": "1s"}})).session()
    result = session.call("hang", {"child": True})
    assert result.status == "timeout" and result.value is None
    assert ("was stopped" in result.content) == (source["sandbox"] != "none")
    (told,), (sent,) = toy.heard("notifications/cancelled"), toy.heard("tools/call")
    assert told["params"]["requestId"] == sent["id"]
    eventually(lambda: not is_running((toy.folder / "child").read_text()))
    assert session.call("echo", {"n": 1}).content.startswith('{"n": 1}')


def test_a_reads_deadline_does_not_end_another_call(toy, opened):
    gateway = opened(policy_for(toy.source()))
    session = gateway.session()
    pid = int(session.call("probe").content)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(session.call, "hang", {"until": "go"})
        eventually(lambda: len(toy.heard("tools/call")) == 2)
        gateway.reload(policy_for(toy.source(), tools={"hang": READ | {"timeout": 0.1}}))
        assert "may still be running" in session.call("hang", {"until": "never"}).content
        (toy.folder / "go").touch()
        assert patient.result().content == "late"
    eventually(lambda: not is_running(pid))


def test_a_confined_server_has_only_its_grants(toy, opened, tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTS_KEY", "not-for-servers")
    (canary := tmp_path / "canary").write_text("private")
    (shared := tmp_path / "shared").write_text("public")
    session = opened(policy_for(toy.confined(read=[str(shared)]))).session()
    assert session.call("probe", {"read": str(shared)}).content == "public"
    refused = session.call("probe", {"read": str(canary)})
    assert refused.status == "error" and "The sandbox does not allow this" in refused.content
    assert not session.call("probe", {"write": str(shared)}).ok
    assert session.call("probe", {"variable": "HOSTS_KEY"}).content.isdigit()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert not session.call("probe", {"port": listener.getsockname()[1]}).ok
    assert all(record["isolation"].endswith("/warm") for record in records("decision"))


def test_a_network_grant_reaches_a_confined_server(toy, opened):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        session = opened(policy_for(toy.confined(network=[f"127.0.0.1:{port}"]))).session()
        assert session.call("probe", {"port": port}).ok


@pytest.mark.slow
def test_a_reload_keeps_a_server_unless_its_settings_change(toy, opened, source):
    gateway = opened(policy_for(source))
    session = gateway.session()
    pid = session.call("probe").content
    gateway.reload(policy_for(source, limits={"steps": 3}))
    with pytest.raises(PolicyError):
        gateway.reload(
            policy_for(source | {"name": "new"}, tools={"echo": READ | {"rules": [{"deny": "("}]}})
        )
    assert session.call("probe").content == pid
    gateway.reload(policy_for(source | {"name": "newer"}))
    assert not is_running(pid)
    pid = session.call("probe").content
    gateway.close()
    assert not is_running(pid)


@pytest.mark.slow
def test_a_fork_of_the_host_gets_a_server_of_its_own(toy, opened, source):
    session = opened(policy_for(source)).session()
    ours = session.call("probe").content
    if (child := os.fork()) == 0:
        result = session.call("probe")
        os._exit(0 if result.ok and not result.content.startswith(ours) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert session.call("probe").content == ours


def test_an_approval_does_not_cover_wider_grants(toy, opened, tmp_path):
    tools = {"append": {"effect": "irreversible"}}
    gateway = opened(policy_for(toy.confined(), tools=tools))
    session = gateway.session()
    pending = session.call("append", {"word": "a"}, wait=False)
    gateway.approvals.approve(pending.id)
    gateway.reload(policy_for(toy.confined(read=[str(tmp_path)]), tools=tools))
    assert session.resume(pending.id, wait=False).status == "pending"


def test_a_command_starts_in_the_policys_folder(toy, opened, tmp_path):
    command = f"{sys.executable} '{toy.command()[2]}' toy handshake"
    policy = policy_for({"command": command}, defaults={"sandbox": {"write": "toy"}})
    assert opened(save(policy, tmp_path / "p.yaml")).session().call("append", {"word": "a"}).ok
    assert toy.effects == ["a"] and logged_calls()[0]["status"] == "ok"


FAILING = [sys.executable, "-c", "raise SystemExit('API_KEY is missing')"]
MUTE = {"command": ["sleep", "60"], "sandbox": "none", "start_timeout": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({}, "exactly one of command and url"),
        ({"comand": ["x"]}, "Did you mean `command`"),
        ({"command": "no-such-server"}, "was not found"),
        ({"command": "a 'b"}, "quote is not closed"),
        ({"command": "npx -y some-server"}, "gateway mcp install"),
        ({"command": "npx --shell-auto-fallback x"}, "does not know `--shell-auto-fallback`"),
        ({"command": FAILING, "sandbox": "none"}, "API_KEY is missing"),
        ({"command": FAILING}, "API_KEY is missing"),
        (MUTE, "did not answer within 0.1 s"),
        ({"command": "true", "sandbox": {"write": "."}}, "covers the policy itself"),
        ({"command": "true", "sandbox": {"cpu": 1}}, "does not apply"),
        ({"url": "http://127.0.0.1:1/mcp", "sandbox": {}}, "can't be confined"),
        ({"url": "http://127.0.0.1:x/"}, "malformed"),
        (
            {"url": "http://127.0.0.1:1", "headers": {"A": "${NOT_SET_HERE}"}},
            "NOT_SET_HERE is not set",
        ),
    ],
)
def test_a_faulty_source_does_not_load(opened, tmp_path, source, expected):
    with pytest.raises(PolicyError) as raised:
        opened(save(policy_for(source), tmp_path / "p.yaml"))
    assert expected in str(raised.value)


def test_a_name_that_two_servers_have_needs_a_prefix(toy, opened, tmp_path):
    sources = toy.source(), Toy(tmp_path / "other").source(name="other")
    with pytest.raises(PolicyError, match="prefix"):
        opened(policy_for(*sources, tools={"append": WRITE}))


def test_rules_read_a_structured_result(toy, opened):
    session = opened(
        policy_for(toy.source(), tools={"reply": READ | {"failed": "!result.ok"}})
    ).session()
    for result, status in [
        ({"content": [], "structuredContent": {"ok": True}}, "ok"),
        ({"content": [{"type": "text", "text": json.dumps({"ok": False})}]}, "error"),
    ]:
        assert session.call("reply", {"body": {"result": result}}).status == status
