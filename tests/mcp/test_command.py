"""`gateway mcp` as a process."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from gateway.mcp import protocol
from gateway.mcp.upstream import install
from tests.mcp.harness import (
    GATEWAY,
    PROTOCOLS,
    READ,
    TOOLS,
    WRITE,
    Client,
    is_running,
    policy_for,
    save,
    text_of,
)
from tests.support import cli, cli_process, eventually, logged_calls

pytestmark = pytest.mark.slow


@pytest.fixture
def path(toy, tmp_path):
    policy = policy_for(tools={"hang": WRITE}, defaults={"sandbox": {"write": "toy"}})
    return save(policy, tmp_path / "policy.yaml")


@pytest.mark.parametrize("protocol_kind", PROTOCOLS)
def test_the_command_form_is_confined_and_speaks_the_clients_protocol(toy, path, protocol_kind):
    client = Client(protocol_kind).spawn(path, "--", *toy.command(protocol_kind))
    assert client.tools().keys() == TOOLS.keys()
    assert client.call("probe", read=str(path))["result"]["isError"]
    slow = client.start("hang", until="go")
    pid = text_of(client.call("probe"))
    assert len(text_of(client.call("echo", text="x" * 90_000))) > 90_000
    (toy.folder / "go").touch()
    assert text_of(client.reply(slow)) == "late"
    client.close()
    assert client.process.returncode == 0 and not is_running(pid)
    assert not toy.heard("initialize" if client.stateless else "server/discover")


def test_bad_input_gets_an_error_and_the_proxy_goes_on(toy, path):
    client = Client().spawn(path, "--", *toy.command())
    call = (
        b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"echo","arguments":%b}}'
    )
    for line in (
        b"{",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"id":{},"method":"ping"}',
        b" " * 40_000_000,
    ):
        client.write(line)
    faulty = (b'{"n":NaN}', b'{"s":"\\ud800"}', b"[]", b'{"a":' * 300 + b"1" + b"}" * 300)
    for id, arguments in enumerate(faulty):
        client.write(call % (id, arguments) + b"\r")
        assert "Invalid call" in text_of(client.reply(id))
    assert client.request("tools/call")["error"]["code"] == -32602
    assert text_of(client.call("echo")) == "{}"
    client.close()
    assert len(client.replies(None)) == 6 and len(toy.heard("tools/call")) == 1


def test_a_signal_settles_the_running_call_and_ends_the_server(toy, path):
    client = Client().spawn(path, "--", *toy.command())
    pid = text_of(client.call("probe"))
    client.start("hang", until="never")
    eventually(lambda: toy.heard("tools/call")[1:])
    client.process.terminate()
    client.process.wait(30)
    client.close()
    assert not is_running(pid) and "cancelled" in logged_calls()[1]["message"]


def test_a_client_that_does_not_read_stops_no_deadline_and_loses_no_response(toy, tmp_path):
    policy = policy_for(toy.source(), tools={"hang": WRITE | {"timeout": "1s"}})
    command = [*GATEWAY, save(policy, tmp_path / "policy.json")]
    calls = [*[("echo", {"text": "x" * 90_000})] * 5, ("hang", {"until": "never"})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for id, (name, arguments) in enumerate(calls):
            params = {"name": name, "arguments": arguments}
            request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
            process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.close()
        eventually(lambda: "unknown" in [call["status"] for call in logged_calls()])
        assert sorted(json.loads(line)["id"] for line in process.stdout) == list(range(6))
    assert process.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_settles_a_running_call_over_http(toy, path, stop):
    meta = {protocol.VERSION_KEY: protocol.STATELESS_VERSION, protocol.CAPABILITIES_KEY: {}}
    params = {"name": "hang", "_meta": meta}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"mcp-method": "tools/call", "mcp-name": "hang"}
    headers["mcp-protocol-version"] = protocol.STATELESS_VERSION
    command = [*GATEWAY, path, "--http", "--port", "0", "--", *toy.command()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        try:
            url = process.stdout.readline().decode().strip()
            pool.submit(httpx2.post, url, json=call, headers=headers, timeout=30, trust_env=False)
            eventually(lambda: toy.heard("tools/call"))
            process.send_signal(stop)
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert "cancelled" in logged_calls()[0]["message"]


def test_a_killed_proxy_leaves_no_server_and_loses_no_record(toy, path):
    client = Client().spawn(path, "--", *toy.command())
    pid = text_of(client.call("probe"))
    client.start("hang", until="never")
    eventually(lambda: toy.heard("tools/call")[1:])
    client.process.kill()
    client.close()
    eventually(lambda: not is_running(pid))
    assert [call["status"] for call in logged_calls()] == ["ok", "unknown"]


def test_python_tools_are_served_and_cannot_write_on_the_protocol(tmp_path):
    code = "print('loading')\ndef add(a: int, b: int):\n    print('adding')\n    return a + b\n"
    (tmp_path / "sums.py").write_text(code)
    policy = policy_for() | {"sources": [{"python": "sums.py"}]}
    policy["tools"] = {"add": READ | {"sandbox": "none", "bind": {"b": "context.b"}}}
    call = {"id": 1, "method": "tools/call", "params": {"name": "add", "arguments": {"a": 2}}}
    (tmp_path / "input").write_text(json.dumps(call))
    with open(tmp_path / "input") as requests:
        done = cli_process(
            "mcp",
            save(policy, tmp_path / "p.yaml"),
            "--context",
            '{"b": 3}',
            stdin=requests,
            input=None,
        )
    assert text_of(json.loads(done.stdout)) == "5" and "adding" in done.stderr


def test_the_installed_entry_serves_its_user_and_tenant(toy, tmp_path):
    echo = READ | {"rules": [{"require": 'args.text == session.tenant + "/" + session.user'}]}
    path = save(policy_for(toy.source(), tools={"echo": echo}), tmp_path / "policy.json")
    printed = cli("mcp", "install", path, "--user", "ann", "--tenant", "acme").stdout
    arguments = json.loads(printed)["mcpServers"]["test"]["args"]
    client = Client().spawn(*arguments[arguments.index("mcp") + 1 :])
    for text in ("acme/ann", "acme/bob"):
        client.call("echo", text=text)
    client.close()
    logged = [(call["user"], call["tenant"], call["status"]) for call in logged_calls()]
    assert logged == [("ann", "acme", "ok"), ("ann", "acme", "denied")]


def test_the_installed_entry_has_its_context_and_variables_but_no_secret(tmp_path, monkeypatch):
    plain = {"DAILY": "5", "DATA": str(tmp_path / "data")}
    for name, value in (plain | dict.fromkeys(("BEARER", "GRANTED", "BOTH"), "canary")).items():
        monkeypatch.setenv(name, value)
    remote = {"url": "http://127.0.0.1:1/${BOTH}", "headers": {"authorization": "${BEARER}"}}
    sandbox = {"read": ["${DATA}/${BOTH}/${session.tenant}"], "env": ["GRANTED", "FIXED=1"]}
    echo = READ | {"sandbox": sandbox, "rules": [{"deny": 'args.text == "${HOME}"'}]}
    budgets = {"calls": {"limit": "${DAILY}", "per": "day"}}
    policy = {"version": 1, "name": "test", "sources": [{"mcp": remote}], "budgets": budgets}
    path = save(policy | {"tools": {"echo": echo}}, tmp_path / "policy.json")
    done = cli("mcp", "install", path, "--context", '{"a": 1}')
    entry = json.loads(done.stdout)["mcpServers"]["test"]
    assert entry["env"] == plain and entry["args"][-2:] == ["--context", '{"a": 1}']
    assert "BEARER, BOTH, GRANTED." in done.stderr and "canary" not in done.stdout + done.stderr


def test_an_empty_user_serves_nothing(toy, path):
    done = cli_process("mcp", path, "--user", "", "--", *toy.command())
    assert (done.returncode, done.stdout) == (2, "") and "user must be printable" in done.stderr


def test_a_faulty_policy_serves_nothing(toy, tmp_path):
    (tmp_path / "empty.yaml").touch()
    done = cli_process("mcp", tmp_path / "empty.yaml", "--", *toy.command())
    assert (done.returncode, done.stdout) == (2, "") and "is empty" in done.stderr
    assert not os.listdir(toy.folder)


def test_stdio_needs_none_of_the_http_packages():
    code = "import sys, gateway.mcp.proxy.stdio; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mcp", "uvicorn", "starlette", "httpx2"} & set(loaded)


@pytest.mark.parametrize(
    ("written", "name", "pinned"),
    [
        ("npx -y @a/b /x -y", "@a/b", "npx -y @a/b@1.2.3 /x -y"),
        ("/usr/bin/npx b@latest", "b", "npx -y b@1.2.3"),
        ("npx --package=@a/b@^1 -- run", "@a/b", "npx -y --package @a/b@1.2.3 run"),
        ("npx github:a/b", "b", "npx -y github:a/b"),
        ("uvx a[x]>=1 --python x", "a", "uvx a[x]@1.2.3 --python x"),
        (
            "uv tool run -p 3.12 --from a --with c run",
            "a",
            "uvx --python 3.12 --from a==1.2.3 --with c run",
        ),
    ],
)
def test_launchers_command_lines_are_read_and_pinned(written, name, pinned):
    package = install.parse(written.split())
    assert (package.name, package.pinned("1.2.3").command()) == (name, pinned.split())
    assert install.parse(pinned.split()).key == package.pinned("1.2.3").key
