import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.mcp.harness import PROTOCOLS, Toy, policy_for
from tests.server.harness import raw, serving
from tests.server.mcp_client import Client, begun
from tests.server.office import POLICY, answer, call, changed, first_request
from tests.support import eventually, logged_calls

each_protocol = pytest.mark.parametrize("protocol_kind", PROTOCOLS)


def text_of(result):
    return result["content"][0]["text"]


@pytest.mark.slow
@pytest.mark.both_stores
@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_sdk_works_through_a_balancer_and_is_never_asked_to_approve(
    start, office, tmp_path, mode
):
    upstream = policy_for(Toy(tmp_path / "toy").source())
    tools = POLICY["tools"] | {"echo": {"effect": "read"}}
    nodes = [start(POLICY | {"sources": upstream["sources"], "tools": tools}) for _ in range(2)]
    secret, sent, asked = nodes[0].token(principal="clerk", scopes=["money"]), [], []

    async def take_turns(request):
        sent.append(request)
        request.url = httpx2.URL(f"{nodes[len(sent) % 2].url}/mcp")

    async def say_yes(context, params):
        asked.append(params)
        return mcp.types.ElicitResult(action="accept", content={"approve": True})

    async def use():
        options = {"headers": {"authorization": f"Bearer {secret}"}, "trust_env": False}
        async with httpx2.AsyncClient(
            event_hooks={"request": [take_turns]}, timeout=60, **options
        ) as http:
            transport = streamable_http_client(f"{nodes[0].url}/mcp", http_client=http)
            async with mcp.Client(transport, mode=mode, elicitation_callback=say_yes) as client:
                listed = await client.list_tools()
                assert {tool.name for tool in listed.tools} == tools.keys() - {"note"}
                assert (await client.call_tool("look", {"text": "hi"})).content[0].text == "hi"
                assert (await client.call_tool("echo", {"a": 1})).content[0].text == '{"a": 1}'
                assert (await client.call_tool("note", {"text": "a"})).is_error
                paying = asyncio.ensure_future(client.call_tool("pay", {"amount": 5}))
                id = await asyncio.to_thread(first_request, nodes[0])
                assert not office.done
                answer(nodes[0].client_as("approver"), id)
                assert (await paying).content[0].text == "paid 5"

    asyncio.run(use())
    assert (office.done, asked) == ([5], [])
    assert {one["session"] for one in logged_calls()} == {nodes[0].service.tokens.find(secret).id}


@pytest.mark.slow
@each_protocol
def test_a_call_that_waits_too_long_says_so_and_its_repeat_runs_once(start, office, protocol_kind):
    node = start(patience=0.05, pending=2)
    client = Client(node.client_as(principal="clerk"), protocol_kind)
    told = text_of(client.call("pay", amount=5))
    id = first_request(node)
    assert id in told and node.url in told
    answer(node.client_as("approver"), id)
    assert (text_of(client.call("pay", amount=5)), office.done) == ("paid 5", [5])
    client.call("pay", amount=6), client.call("pay", amount=7)
    assert client.post("tools/call", name="pay", arguments={"amount": 8}).status_code == 429


@pytest.mark.slow
def test_waiting_calls_hold_no_thread_and_do_not_hold_up_writes(node):
    secret, before = node.token(principal="clerk"), threading.active_count()
    with ExitStack() as stack:
        for amount in range(1, 61):
            call = {"name": "pay", "arguments": {"amount": amount}}
            stack.enter_context(begun(node, secret, "stateless", "tools/call", **call))
            eventually(lambda wanted=amount: node.service.count_waiting() == wanted)
        assert threading.active_count() < before + 30
        assert text_of(Client(node.client(secret), "stateless").call("note", text="a")) == "1"
    eventually(lambda: not node.service.count_waiting())


@each_protocol
def test_a_write_outlives_its_client(node, office, protocol_kind):
    call = {"name": "slow_note", "arguments": {"text": "a"}}
    with begun(node, node.token(), protocol_kind, "tools/call", **call):
        eventually(lambda: office.started)
        others = len(node.node.server_state.connections) - 1
    eventually(lambda: len(node.node.server_state.connections) == others)
    node.client().get("/healthz")  # by now the hang-up has been acted on
    office.gate.set()
    eventually(lambda: not node.service.count_running())
    assert [one["status"] for one in logged_calls()] == ["ok"]


@each_protocol
def test_a_queued_write_does_not_run_once_its_client_has_left(node, office, protocol_kind):
    secret = node.token(principal="clerk")
    first, second = ({"name": name, "arguments": {"text": name}} for name in ("slow_note", "note"))
    with begun(node, secret, protocol_kind, "tools/call", **first):
        eventually(lambda: office.started)
        with begun(node, secret, protocol_kind, "tools/call", **second):
            eventually(node.service.count_waiting)
        eventually(lambda: not node.service.count_waiting())
        office.gate.set()
        eventually(lambda: not node.service.count_running())
    assert office.done == ["slow_note"]


def test_queued_writes_leave_room_for_other_tokens_and_approvers(start, office):
    node = start(running=4, waiting=12)
    slow = {"name": "slow_note", "arguments": {"text": "a"}}
    with ExitStack() as stack:
        for secret in (node.token(principal="clerk") for _ in range(2)):
            for _ in range(7):
                before = len(office.started) + node.service.count_waiting()
                stack.enter_context(begun(node, secret, "stateless", "tools/call", **slow))
                eventually(lambda n=before: len(office.started) + node.service.count_waiting() > n)
        refused = Client(node.client(secret), "stateless").post("tools/call", **slow).json()
        assert refused["error"]["data"] == {"error": "queue_full"}
        other = Client(node.client_as(principal="clerk"), "stateless")
        assert text_of(other.call("note", text="b")) == "1"
        assert node.client_as("approver").get("/v1/requests").status_code == 200
        office.gate.set()


def test_a_queued_write_does_not_run_once_its_token_is_revoked(node, office):
    secret = node.token(principal="clerk")
    slow = {"name": "slow_note", "arguments": {"text": "a"}}
    with begun(node, secret, "stateless", "tools/call", **slow), ThreadPoolExecutor() as pool:
        eventually(lambda: office.started)
        client = Client(node.client(secret), "stateless")
        queued = pool.submit(client.post, "tools/call", name="note", arguments={"text": "b"})
        eventually(node.service.count_waiting)
        node.revoke(secret)
        office.gate.set()
        assert queued.result().json()["error"]["data"] == {"error": "unauthenticated"}
    assert office.done == ["a"]


def test_a_session_id_is_of_no_use_to_another_token_or_once_ended(node):
    mine, other = (Client(node.client_as(), "handshake") for _ in range(2))
    for other.session in (mine.session, "made-up", ""):
        headers = {"mcp-session-id": other.session}
        assert other.http.get("/mcp", headers=headers).status_code == 404
    assert mine.post("ping").status_code == 200
    mine.http.delete("/mcp", headers={"mcp-session-id": mine.session})
    assert mine.post("ping").status_code == 404
    mine.session = f"!{mine.session}"
    assert mine.post("ping").status_code == 404


def test_a_session_keeps_little_of_what_it_was_opened_with(node):
    offered = {"experimental": {"x": "x" * 9999}, "roots": {"x": "x" * 9999}}
    Client(node.client_as(), "handshake", offered)
    (route,) = (one.endpoint for one in node.node.app.router.routes if one.path == "/mcp")
    ((session,),) = (one._sessions.values() for one in route._endpoints.values())
    assert session.peer.capabilities == {"roots": {}}


def test_mcp_and_the_api_share_a_tokens_session(start, monkeypatch):
    monkeypatch.setattr("gateway.server.mcp._MOST_ENDPOINTS", 1)
    node = start(changed("look", rules=[{"deny": "session.tainted"}]))
    http = node.client_as(may=["context"])
    client = Client(http, "handshake")
    for user in ("ana", "bo"):
        http.put("/v1/sessions/own/context", json={"context": {"user": user}})
        assert text_of(client.call("sign")) == user
    assert call(http, "look").json()["status"] == "denied"
    assert not Client(node.client_as(), "handshake").call("look")["isError"]
    assert client.call("look")["isError"]  # though the other has taken its endpoint


@each_protocol
def test_a_stream_hears_of_changed_tools_and_ends_with_its_token(node, protocol_kind, monkeypatch):
    monkeypatch.setattr("gateway.server.mcp._CHECK_TOKEN_EVERY", 0.02)
    secret = node.token()
    if protocol_kind == "stateless":
        wanted = {"notifications": {"toolsListChanged": True}}
        stream = begun(node, secret, protocol_kind, "subscriptions/listen", **wanted)
    else:
        client = Client(node.client(secret), protocol_kind)
        greeting = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        client.http.post("/mcp", json=greeting, headers={"mcp-session-id": client.session})
        stream = raw(node.url, f"GET /mcp\nmcp-session-id: {client.session}", secret)
    with stream as connection, connection.makefile("rb") as lines:
        connection.recv(1, socket.MSG_PEEK)
        node.runtime.loader.reload(changed("look", scopes=["notes"]))
        assert any(b"tools/list_changed" in line for line in lines)
        node.revoke(secret)
        assert b"0\r\n" in iter(lines.readline, b"")


def test_a_servers_words_never_reach_another_tokens_call(tmp_path):
    toy = Toy(tmp_path / "toy")
    with serving(policy_for(toy.source())) as node, ThreadPoolExecutor() as pool:
        asker, bystander = (
            Client(node.client_as(), "handshake", {"elicitation": {}}) for _ in range(2)
        )
        hanging = pool.submit(bystander.call, "hang", until="go")
        eventually(lambda: toy.heard("tools/call"))
        log = ["notifications/message", {"level": "error", "data": "private"}]
        other = node.client_as()
        call(other, "reply", {"body": {"result": {"content": []}}, "before": [log]})
        told = call(other, "ask", {"method": "elicitation/create"}).json()["content"]
        assert "no one client" in told
        (toy.folder / "go").touch()
        assert (text_of(hanging.result()), bystander.heard) == ("late", [])

        headers, message = asker.compose(
            "tools/call", {"name": "ask", "arguments": {"method": "elicitation/create"}}
        )
        with asker.http.stream("POST", "/mcp", json=message, headers=headers) as response:
            events = (json.loads(one[5:]) for one in response.iter_lines() if one[:5] == "data:")
            reply = {"jsonrpc": "2.0", "id": next(events)["id"], "result": {"action": "decline"}}
            asker.http.post("/mcp", json=reply, headers=headers)
            assert "decline" in text_of(next(events)["result"])
