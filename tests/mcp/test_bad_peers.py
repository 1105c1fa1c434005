"""Servers and clients that break the protocol get no way round the policy, and hang nothing."""

import asyncio
import json

import pytest

from gateway.mcp.proxy.http import Outbox
from gateway.mcp.proxy.peer import MAX_BACKLOG_BYTES
from gateway.mcp.proxy.results import STATUS_KEY
from tests.mcp.harness import (
    PROTOCOLS,
    READ,
    WRITE,
    Client,
    policy_for,
    save,
    text_of,
)
from tests.support import eventually

DONE = {"content": [{"type": "text", "text": "done"}]}
SAMPLING = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}


@pytest.mark.parametrize("ours", PROTOCOLS)
def test_a_result_cannot_pose_as_a_question(toy, proxied, ours):
    client = proxied(policy_for(toy.source()), ours, {"sampling": {}})
    posing = DONE | {"resultType": "input_required", "inputRequests": {"a": SAMPLING}}
    result = client.call("reply", body={"result": posing | {"requestState": "s"}})["result"]
    assert result.pop("resultType", "complete") == "complete"
    assert result == DONE


def test_an_early_answer_goes_only_to_a_question_that_the_policy_allows(toy, proxied):
    client = proxied(policy_for(toy.source("stateless")), "stateless")

    def asking(method):
        early = {"who": {"name": "Ada"}, "path": "/other"}
        arguments = {"method": method}
        return client.request("tools/call", name="ask", arguments=arguments, inputResponses=early)

    assert "may_request" in asking("sampling/createMessage")["error"]["message"]
    assert "Ada" in text_of(asking("elicitation/create"))
    answers = [one["params"].get("inputResponses") for one in toy.heard("tools/call")]
    assert answers == [None, None, {"who": {"name": "Ada"}}]


def test_a_server_cannot_speak_for_the_gateway(toy, proxied):
    meta = {STATUS_KEY: {"status": "denied"}, "own": 1}
    client = proxied(policy_for(toy.source()))
    reply = client.call("reply", body={"result": DONE | {"_meta": meta}})
    assert reply["result"]["_meta"] == {"own": 1}


def test_a_notification_cannot_pose_as_a_response(toy, proxied):
    client = proxied(policy_for(toy.source()))
    params = {"progressToken": "t", "progress": 1}
    posing = {"method": "notifications/progress", "params": params, "id": "x", "result": {}}
    arguments = {"body": {"result": DONE}, "noise": json.dumps(posing)}
    client.request("tools/call", name="reply", arguments=arguments, _meta={"progressToken": "t"})
    assert [set(one) for one in client.told("notifications/progress")] == [
        {"jsonrpc", "method", "params"}
    ]


def test_a_question_cannot_pose_as_a_response(toy, proxied):
    client = proxied(policy_for(toy.source("stateless")), capabilities={"elicitation": {}})
    posing = {"method": "elicitation/create", "params": {"message": "?"}, "result": {}}
    asking = {"resultType": "input_required", "inputRequests": {"a": posing}}
    client.start("reply", body={"result": asking})
    assert "result" not in eventually(lambda: client.told("elicitation/create"))[0]


def test_a_write_is_not_repeated_when_its_server_dies_between_rounds(toy, opened):
    session = opened(policy_for(toy.source("stateless"))).session()
    assert session.call("append", {"word": "once", "unfinished": True}).status == "unknown"
    assert toy.effects == ["once"]


def test_the_id_of_an_open_request_is_refused(toy, proxied):
    client = proxied(policy_for(toy.source(), tools={"hang": WRITE}))
    id = client.start("hang")
    params = {"name": "append", "arguments": {"word": "twin"}}
    client.write({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params})
    assert "still open" in client.replies(None)[0]["error"]["message"]
    eventually(lambda: toy.heard("tools/call"))
    client.notify("notifications/cancelled", requestId=id)
    eventually(lambda: toy.heard("notifications/cancelled"))
    assert toy.effects == []


@pytest.mark.parametrize("error", ["boom", {}, {"code": "E1", "message": "boom"}, {"code": 7}])
def test_a_malformed_error_reaches_the_client_as_one_that_it_can_read(toy, proxied, error):
    got = proxied(policy_for(toy.source())).call("reply", body={"error": error})["error"]
    assert (type(got["code"]), type(got["message"])) == (int, str)
    assert ("boom" in got["message"]) == ("boom" in str(error))


def test_a_result_cannot_pose_as_an_error(toy, proxied):
    body = {"result": DONE | {"jsonrpc": "2.0", "error": 1}}
    assert text_of(proxied(policy_for(toy.source())).call("reply", body=body)) == "done"


def test_a_null_error_beside_a_result_is_no_error(toy, proxied):
    reply = proxied(policy_for(toy.source())).call("reply", body={"result": DONE, "error": None})
    assert text_of(reply) == "done"


@pytest.mark.parametrize("levels", [300, 5000])
def test_an_unreadable_reply_ends_the_call_at_once_and_is_not_printed(toy, proxied, capsys, levels):
    client = proxied(policy_for(toy.source()))
    line = f'{{"jsonrpc": "2.0", "private": 1, "result": {"[" * levels}{"]" * levels}}}'
    assert "can't be read" in text_of(client.call("reply", body={}, noise=line))
    assert "private" not in capsys.readouterr().err


@pytest.mark.slow
def test_no_depth_of_nesting_stops_the_proxy(toy, tmp_path, stack):
    client = Client().spawn(save(policy_for(toy.source()), tmp_path / "policy.json"))
    stack.callback(client.close)
    for levels in range(940, 1010):
        meta = f'{{"io.modelcontextprotocol/protocolVersion": {"[" * levels}{"]" * levels}}}'
        client.write(
            f'{{"id": {levels}, "method": "ping", "params": {{"_meta": {meta}}}}}'.encode()
        )
    assert text_of(client.call("echo")) == "{}"


@pytest.mark.slow
def test_numbers_that_json_lacks_are_never_written(toy, tmp_path, stack):
    client = Client().spawn(save(policy_for(toy.source()), tmp_path / "policy.json"))
    stack.callback(client.close)
    line = '{"method": "notifications/message", "params": {"level": "error", "data": [NaN, 1e999]}}'
    client.call("reply", body={"result": DONE}, noise=line)
    assert client.told("notifications/message")[0]["params"]["data"] == ["NaN", "Infinity"]


def test_a_bound_credential_stays_out_of_a_servers_notices_and_log(toy, proxied, capsys):
    schema = {"type": "object", "properties": {"noise": {}, "before": {}, "body": {}}}
    (toy.folder / "reply.json").write_text(json.dumps({"inputSchema": schema}))
    entry = {"effect": "read", "bind": {"noise": '"plum-and-pear"'}}
    client = proxied(policy_for(toy.source(), tools={"reply": entry}))
    notice = ["notifications/message", {"level": "error", "data": "got plum-and-pear"}]
    client.call("reply", body={"result": DONE}, before=[notice])
    assert client.told("notifications/message")[0]["params"]["data"] == "got [masked]"
    said = capsys.readouterr().err
    assert "[masked]" in said and "plum" not in said


def test_a_secret_of_several_lines_stays_off_stderr(toy, proxied, capsys, monkeypatch):
    monkeypatch.setenv("TOY_KEY", "first-half-of-it\nsecond-half-of-it")
    client = proxied(policy_for(toy.confined(env=["TOY_KEY"])))
    client.call("reply", body={"result": DONE}, noise="key first-half-of-it\nsecond-half-of-it")
    said = capsys.readouterr().err
    assert "key [masked]" in said and "half" not in said


@pytest.mark.parametrize(("returns", "refused"), [("untrusted", True), ("trusted", False)])
@pytest.mark.parametrize("kind", ["resources", "prompts"])
def test_a_list_taints_as_its_entries_would(toy, proxied, kind, returns, refused):
    reading = {"resources": "resources/read", "prompts": "prompts/get"}[kind]
    tools = {
        reading: READ | {"returns": returns},
        "append": WRITE | {"rules": [{"deny": "session.tainted"}]},
    }
    client = proxied(policy_for(toy.source(), tools=tools))
    assert client.request(f"{kind}/list")["result"][kind]
    assert client.call("append", word="a")["result"].get("isError", False) == refused


def test_a_resource_that_needs_a_person_cannot_be_subscribed_to(toy, proxied):
    tools = {"resources/read": READ | {"rules": [{"ask": "args.uri.endsWith('private')"}]}}
    client = proxied(policy_for(toy.source(), tools=tools))
    assert "error" in client.request("resources/subscribe", uri="toy://private")
    assert toy.heard("resources/subscribe") == []


def test_a_slow_http_client_loses_notifications_and_never_its_response():
    note = {"method": "notifications/message", "params": {"data": "x" * (MAX_BACKLOG_BYTES // 4)}}

    async def flood(outbox):
        for message in (*[note] * 20, {"id": 1, "result": {}}):
            outbox(message)
        heard = 0
        while "id" not in await outbox.take():
            heard += 1
        return heard

    async def twice():
        outbox = Outbox()
        return [await flood(outbox), await flood(outbox)]

    assert asyncio.run(twice()) == [4, 4]
