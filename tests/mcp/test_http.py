"""Streamable HTTP, towards servers and towards clients."""

import asyncio
import http.server
import json
import os
import sys
import threading

import httpx2
import pytest
from mcp import Client, types

from gateway import PolicyError
from gateway.mcp.proxy import middleware
from tests.mcp.harness import (
    GATEWAY,
    HERE,
    IRREVERSIBLE,
    READ,
    WRITE,
    policy_for,
    save,
    serving,
)
from tests.support import eventually, logged_calls

pytestmark = pytest.mark.slow

DONE = {"content": [{"type": "text", "text": "done"}]}


class Remote(http.server.BaseHTTPRequestHandler):
    """A server of the handshake protocol. Each call takes the next step of `server.script`."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.heard.append((message, self.headers))
        method = message.get("method")
        step = self.server.script.pop(0) if method == "tools/call" else None
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("look", "pay")]
        result = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": tools},
            "tools/call": DONE,
        }.get(method)
        reply = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result})
        if step == "hang":
            self.server.released.wait(20)
        if step == "hang up":
            self.server.rest = reply
            self.answer(200, "id: 7\nretry: 10\ndata: \n\n", "text/event-stream")
        elif isinstance(step, int) or result is None:
            self.answer(step or (400 if "id" in message else 202), "")
        else:
            self.answer(200, reply)

    def do_GET(self):
        if self.headers["last-event-id"] == "7":
            self.answer(200, f"data: {self.server.rest}\n\n", "text/event-stream")
        else:
            self.answer(405, "")

    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        for header in {"content-type": kind, "mcp-session-id": "s1", "retry-after": "0"}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *details):
        pass


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setenv("REMOTE_KEY", "open-sesame")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Remote) as server:
        server.heard, server.script, server.released = [], [], threading.Event()
        server.handle_error = lambda *details: None  # a late reply finds the line closed
        server.sent = lambda method: [
            pair for pair in server.heard if pair[0].get("method") == method
        ]
        url = f"http://127.0.0.1:{server.server_port}/mcp"
        source = {"url": url, "headers": {"Authorization": "Bearer ${REMOTE_KEY}"}}
        server.policy = policy_for(source) | {"tools": {"look": READ, "pay": WRITE}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("tool", "script", "status"),
    [
        ("look", [503, 429, None], "ok"),
        ("look", [403], "error"),
        ("pay", [503], "unknown"),
        ("pay", [401], "error"),
        ("pay", [307], "error"),
        ("pay", [404, None], "ok"),  # the session had ended, so the first was never looked at
        ("pay", ["hang up"], "ok"),
    ],
)
def test_a_call_is_sent_again_only_where_that_is_safe(remote, opened, tool, script, status):
    remote.script = list(script)
    assert opened(remote.policy).session().call(tool).status == status
    calls = remote.sent("tools/call")
    assert len(calls) == len(script)
    assert (calls[0][1]["authorization"], calls[0][1]["mcp-session-id"]) == (
        "Bearer open-sesame",
        "s1",
    )


def test_a_remote_call_that_times_out_is_cancelled_and_never_called_stopped(remote, opened):
    remote.script = ["hang", None]
    gateway = opened(remote.policy | {"defaults": {"timeout": "1s"}})
    result = gateway.session().call("pay")
    assert result.status == "unknown" and "may still be running" in result.content
    ((told, _),) = eventually(lambda: remote.sent("notifications/cancelled"))
    assert told["params"]["requestId"] == remote.sent("tools/call")[0][0]["id"]
    remote.released.set()
    assert [call["status"] for call in logged_calls()] == ["unknown"]


def test_a_server_that_is_down_is_named_without_its_key(remote, opened):
    remote.policy["sources"][0]["mcp"]["url"] += "?key=${REMOTE_KEY}"
    remote.shutdown()
    remote.server_close()
    with pytest.raises(PolicyError, match="can't be reached") as raised:
        opened(remote.policy)
    assert "open-sesame" not in str(raised.value)


def test_the_sdks_server_in_each_protocol(opened):
    with serving(sys.executable, HERE / "sdk_server.py", "http") as url:
        for revision in ("2025-11-25", "2026-07-28"):
            policy = policy_for({"url": url, "protocol": revision})
            session = opened(policy | {"tools": {"test_custom_headers": READ}}).session()
            assert "Zürich" in session.call("test_custom_headers", {"region": "Zürich"}).content


def test_clients_of_both_protocols_share_one_session(toy, tmp_path):
    entry = IRREVERSIBLE | {"spend": {"words": 1}}
    budgets = {"words": {"limit": 2, "per": "session"}}
    path = save(policy_for(toy.source(), tools={"append": entry}, budgets=budgets), tmp_path / "p")

    async def yes(context, params):
        return types.ElicitResult(action="accept", content={"approve": True})

    async def append(url, mode, word):
        async with Client(url, mode=mode, elicitation_callback=yes) as client:
            return (await client.call_tool("append", {"word": word})).content[0].text

    with serving(*GATEWAY, path, "--http", "--port", 0) as url:
        assert asyncio.run(append(url, "legacy", "a")) == "appended"
        assert asyncio.run(append(url, "auto", "b")) == "appended"
        assert "Over budget" in asyncio.run(append(url, "auto", "c"))


def test_the_access_checks_and_hanging_up(toy, tmp_path):
    path = save(policy_for(toy.source()), tmp_path / "p")
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "progressToken": 1,
    }
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    call["params"] = {"name": "hang", "_meta": meta}
    headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "hang"}
    headers["authorization"] = "Bearer s3cret"
    env = os.environ | {"GATEWAY_MCP_TOKEN": "s3cret"}
    with (
        serving(*GATEWAY, path, "--http", "--port", 0, env=env) as url,
        httpx2.Client(trust_env=False, timeout=30) as client,
    ):
        for changed, status in [
            ({"authorization": "Bearer wrong"}, 401),
            ({"origin": "https://example.com"}, 403),
            ({"origin": "http://localhost:3000"}, 403),
            ({"host": "example.com"}, 421),
            ({"content-type": "text/plain"}, 415),
            ({"mcp-name": "echo"}, 400),
        ]:
            assert client.post(url, json=call, headers=headers | changed).status_code == status
        assert not toy.heard("tools/call")
        with pytest.raises(httpx2.ReadTimeout):
            client.post(url, json=call, headers=headers, timeout=1)
        eventually(lambda: toy.heard("notifications/cancelled"))


def test_a_connections_user_is_read_from_its_own_open_socket():
    ours, theirs = ("127.0.0.1", 0x2212), ("127.0.0.1", 0xC000)
    row = " 0: 0100007F:{} 0100007F:{} {} 00000000:00000000 00:00000000 00000000 {} 0 1"
    server_side = row.format("2212", "C000", "01", 1000)
    assert (
        middleware.owner_in([server_side, row.format("C000", "2212", "01", 1001)], theirs, ours)
        == 1001
    )
    assert (
        middleware.owner_in([server_side, row.format("C000", "2212", "06", 0)], theirs, ours)
        is None
    )
