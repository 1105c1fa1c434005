"""The official suite passes through the proxy whatever it passes directly."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mcp.harness import GATEWAY, HERE, PROGRAMS, READ, require, save, serving
from tests.mcp.sdk_server import TOOLS

MODULES = PROGRAMS / "node_modules"
SUITE = [MODULES / ".bin/node", MODULES / "@modelcontextprotocol/conformance/dist/index.js"]
FIXTURE = [sys.executable, str(HERE / "sdk_server.py")]


pytestmark = pytest.mark.slow


def passed(url, revision, folder):
    """The scenarios in which no check fails, each with its checks that succeed."""
    command = [*SUITE, "server", "--url", url, "--requirements", revision, "--output-dir", folder]
    subprocess.run(command, capture_output=True, timeout=150)
    found = {}
    for path in folder.glob("*/checks.json"):
        checks = json.loads(path.read_bytes())
        if all(check["status"] != "FAILURE" for check in checks):
            scenario = path.parent.name.rsplit("-", 6)[0]
            found[scenario] = {check["id"] for check in checks if check["status"] == "SUCCESS"}
    return found


@pytest.mark.parametrize(("revision", "at_least"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_the_proxy_passes_what_the_server_does(tmp_path, stack, revision, at_least):
    require("node")
    url = stack.enter_context(serving(*FIXTURE, "http"))
    # On HTTP, the server is spoken to in the newer protocol_kind. On stdio, in the suite's own.
    sources = {"http": {"url": url}, "stdio": {"command": FIXTURE, "protocol": revision}}
    tools = dict.fromkeys([*TOOLS, "resources/read", "prompts/get", "completion/complete"], READ)
    urls = {"direct": url}
    for name, source in sources.items():
        source["may_request"] = ["elicitation", "sampling", "roots"]
        policy = {"version": 1, "name": name, "sources": [{"mcp": source}], "tools": tools}
        command = [*GATEWAY, save(policy, tmp_path / f"{name}.yaml"), "--http", "--port", 0]
        urls[name] = stack.enter_context(serving(*command))
    with ThreadPoolExecutor() as pool:
        direct, *proxied = pool.map(
            lambda name: passed(urls[name], revision, tmp_path / name), urls
        )
    assert len(direct) >= at_least
    for results in proxied:
        assert direct.keys() <= results.keys()
        assert not {name: lost for name in direct if (lost := direct[name] - results[name])}
