import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from gateway.cli.app import app
from tests.server.harness import client_for, process, raw
from tests.server.mcp_client import Client
from tests.server.office import call
from tests.support import eventually, logged_calls

TOOLS = """
import pathlib, time

def slow_note(name: str) -> str:
    folder = pathlib.Path(__file__).parent / "data"
    (folder / name).touch()
    for _ in range(6000):
        if (folder / "go").exists():
            return "noted"
        time.sleep(0.01)

def pay() -> None: ...
"""


@pytest.fixture
def policy_file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "office_tools.py").write_text(TOOLS)
    tools = {
        "slow_note": {"effect": "write", "timeout": "2m", "sandbox": {"write": ["data"]}},
        "pay": {"effect": "irreversible", "sandbox": "none"},
    }
    policy = {"version": 1, "name": "test", "sources": [{"python": "office_tools.py"}]}
    (path := tmp_path / "p.yaml").write_text(json.dumps(policy | {"tools": tools}))
    return path


def is_refused(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0


@pytest.mark.slow
def test_sigterm_lets_running_calls_finish_and_ends_all_waiting(policy_file, tmp_path):
    data = tmp_path / "data"
    with (
        process(policy_file, stderr=subprocess.PIPE, start_new_session=True) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        create = f"tokens create {policy_file} --agent a"
        secrets = [CliRunner().invoke(app, create).stdout.strip() for _ in range(4)]
        over_http, over_mcp, patient, _ = (client_for(server.url, one) for one in secrets)
        mcp = Client(over_mcp, "handshake")
        written = pool.submit(call, over_http, "slow_note", {"name": "http"})
        proxied = pool.submit(mcp.call, "slow_note", name="mcp")
        body = b'{"tool": "slow_note", "args": {"name": "left"}}'
        with raw(server.url, "POST /v1/calls", secrets[3], body):
            eventually(lambda: len(list(data.iterdir())) == 3)
        waiting = pool.submit(call, patient, "pay", wait=120)
        eventually(lambda: len(logged_calls()) == 4)
        with raw(server.url, f"GET /mcp\nmcp-session-id: {mcp.session}", secrets[1]) as stream:
            stream.recv(1, socket.MSG_PEEK)
            os.killpg(server.pid, signal.SIGTERM)  # as a terminal would, to all that it started
            assert stream.makefile("rb").read().endswith(b"0\r\n\r\n")
        assert waiting.result().json()["status"] == "pending"
        eventually(lambda: is_refused(server.url))
        assert server.poll() is None
        (data / "go").touch()
        assert written.result().json()["value"] == "noted"
        assert proxied.result()["content"][0]["text"] == "noted"
        assert server.wait(60) == 0
        said = server.stderr.read()
    assert sorted(one["status"] for one in logged_calls()) == ["ok", "ok", "ok", "pending"]
    assert f"gateway tokens create {policy_file} --agent" in said and f"{server.url}/\n" in said
    assert "gwt_" not in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--host 192.0.2.1", "--url https://"),
        ("--url https://a.example/gateway", "no path"),
        ("--max-body lots", "not a size"),
        ("--port {taken}", "in use"),
    ],
)
def test_a_misuse_is_told_the_cause(policy_file, options, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = options.format(taken=taken.getsockname()[1])
        done = CliRunner().invoke(app, f"serve {policy_file} {words}")
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.slow
def test_without_the_extra_it_says_how_to_install_it(policy_file):
    code = "import sys; sys.modules['uvicorn'] = None; from gateway.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", policy_file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "pip install 'tool-gateway[server]'" in done.stderr
