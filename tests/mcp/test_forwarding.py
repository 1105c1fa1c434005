"""What passes through the proxy, and what does not."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.mcp.protocol import Lines
from gateway.mcp.proxy.approvals import InteractiveCalls
from gateway.mcp.proxy.dispatch import Proxy
from gateway.mcp.upstream import Proxying
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import open_session
from tests.mcp.harness import PROTOCOLS, READ, WRITE, Client, Toy, policy_for, text_of
from tests.support import eventually, logged_calls

each_pairing = pytest.mark.parametrize(
    ("ours", "theirs"), [*itertools.product(PROTOCOLS, repeat=2)]
)
PROGRESS, LOG = "notifications/progress", "notifications/message"


def words(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


@each_pairing
def test_progress_then_an_error_result_reach_the_client_whole(toy, proxied, ours, theirs):
    client = proxied(policy_for(toy.source(theirs)), ours)
    result = {
        "content": [{"type": "text", "text": "No.", "x-new": 1}, {"type": "hologram", "data": [1]}],
        "isError": True,
        "structuredContent": {"code": 7, "big": 2**70},
        "_meta": {"trace": "t1"},
        "x-future": None,
    }
    arguments = {"body": {"result": result}, "before": [[PROGRESS, {"progress": 1, "x-eta": 3}]]}
    meta = {"progressToken": "p", "x-trace": "abc"}
    reply = client.request("tools/call", name="reply", arguments=arguments, _meta=meta, hint="new")
    assert {k: v for k, v in reply["result"].items() if k != "resultType"} == result
    assert ("resultType" in reply["result"]) == (ours == "stateless")
    assert client.messages[-2]["params"] == {"progress": 1, "x-eta": 3, "progressToken": "p"}
    (sent,) = toy.heard("tools/call")
    assert (sent["params"]["hint"], sent["params"]["_meta"]["x-trace"]) == ("new", "abc")
    assert [call["status"] for call in logged_calls()] == ["error"]


def test_late_progress_does_not_reach_a_stranger_who_chose_the_same_token(toy, stack):
    runtime = Runtime(policy_for(toy.source()), proxying=Proxying(shared=True))
    stack.callback(runtime.close)

    def progress_seen_by(user, noise=None):
        client = Client().attach(Proxy(InteractiveCalls(open_session(runtime, user=user), 30)))
        stack.callback(client.close)
        own = [[PROGRESS, {"progress": 1, "message": user}]]
        arguments = {"body": words("Done."), "before": own, "noise": noise}
        client.request("tools/call", name="reply", arguments=arguments, _meta={"progressToken": 1})
        return [one["params"] for one in client.told(PROGRESS)]

    assert progress_seen_by("ann") == [{"progress": 1, "message": "ann", "progressToken": 1}]
    token = toy.heard("tools/call")[0]["params"]["_meta"]["progressToken"]
    late = {"method": PROGRESS, "params": {"progress": 2, "message": "ann", "progressToken": token}}
    seen = progress_seen_by("bob", json.dumps(late))
    assert seen == [{"progress": 1, "message": "bob", "progressToken": 1}]


def test_a_protocol_error_passes_whole(toy, proxied):
    error = {"code": -32099, "message": "Out of ink", "data": {"colour": "red"}, "x": 1}
    assert proxied(policy_for(toy.source())).call("reply", body={"error": error})["error"] == error
    assert logged_calls()[0]["status"] == "error"


def test_unlisted_tools_are_hidden_and_refused(toy, proxied):
    client = proxied(policy_for(toy.source()))
    tools = client.tools()
    assert set(tools) == {"echo", "reply", "hang", "ask", "probe", "append"}
    assert tools["probe"]["x-future"] == {"kept": True}
    assert client.call("unlisted")["result"]["isError"]
    assert client.request("tasks/list")["error"]["code"] == -32601
    assert not toy.heard("tools/call") and not toy.heard("tasks/list")
    assert [(call["tool"], call["status"]) for call in logged_calls()] == [("unlisted", "denied")]


def test_the_server_gets_only_the_checked_name_and_arguments(toy, proxied):
    client = proxied(policy_for(toy.source()))
    client.request(
        "tools/call", name="echo", arguments={}, Name="unlisted", ARGUMENTS={"a": 1}, task={}
    )
    assert toy.heard("tools/call")[0]["params"] == {"name": "echo", "arguments": {}}


def test_rules_and_budgets_apply(toy, proxied):
    entry = WRITE | {"rules": [{"deny": "args.word == 'no'"}], "spend": {"words": 1}}
    budgets = {"words": {"limit": 3, "per": "session"}}
    client = proxied(policy_for(toy.source(), tools={"append": entry}, budgets=budgets))
    ids = [client.start("append", word=word) for word in ("a", "no", "b", "c", "d")]
    assert [bool(client.reply(id)["result"].get("isError")) for id in ids] == [0, 1, 0, 0, 1]
    assert toy.effects == ["a", "b", "c"]


@pytest.mark.parametrize("theirs", PROTOCOLS)
def test_a_cancelled_call_is_passed_on_and_its_late_reply_dropped(toy, proxied, theirs):
    client = proxied(policy_for(toy.source(theirs), tools={"hang": WRITE}))
    before = text_of(client.call("probe"))
    id = client.start("hang")
    sent = eventually(lambda: toy.heard("tools/call")[1:])[0]
    client.notify("notifications/cancelled", requestId=id)
    told = eventually(lambda: toy.heard("notifications/cancelled"))
    assert told[0]["params"]["requestId"] == sent["id"]
    assert text_of(client.call("append", word="next")) == "appended"
    assert text_of(client.call("probe")) == before
    assert not client.replies(id)
    assert logged_calls()[1]["status"] == "unknown"


def test_reads_run_side_by_side_and_get_their_own_replies(toy, proxied):
    client = proxied(policy_for(toy.source()))
    slow = client.start("hang", until="go")
    ids = [client.start("echo", n=n, pad="e" * 3000 * n) for n in range(30)]
    assert [json.loads(text_of(client.reply(id)))["n"] for id in ids] == list(range(30))
    (toy.folder / "go").touch()
    assert text_of(client.reply(slow)) == "late"


@each_pairing
def test_a_servers_question_is_one_call_in_the_log(toy, proxied, ours, theirs):
    client = proxied(policy_for(toy.source(theirs)), ours, {"elicitation": {}})
    answer = {"action": "accept", "content": {"name": "Ada"}}
    question, reply = client.call_answering(answer, "ask", method="elicitation/create")
    assert question["params"]["message"] == "Who?"
    assert json.loads(text_of(reply)) == answer
    assert [call["status"] for call in logged_calls()] == ["ok"]


@pytest.mark.parametrize("theirs", PROTOCOLS)
def test_sampling_needs_the_policys_word(toy, proxied, theirs):
    client = proxied(policy_for(toy.source(theirs)), "handshake", {"sampling": {}})
    assert "may_request" in json.dumps(client.call("ask", method="sampling/createMessage"))
    assert not client.told("sampling/createMessage")


def test_a_question_that_the_client_cannot_take_does_not_hang(toy, proxied):
    client = proxied(policy_for(toy.source()))
    assert "does not offer elicitation" in text_of(client.call("ask", method="elicitation/create"))


def test_granted_secrets_are_masked_everywhere(toy, proxied, monkeypatch):
    monkeypatch.setenv("TOY_TOKEN", "hunter2-hunter2")
    (toy.folder / "echo.txt").write_text("Uses hunter2-hunter2")
    client = proxied(policy_for(toy.confined(env=["TOY_TOKEN"])))
    assert text_of(client.call("probe", variable="TOY_TOKEN")) == "[masked]"
    body = words("x", structuredContent={"key": "hunter2-hunter2"})
    client.call("reply", body=body, before=[[LOG, {"level": "error", "data": "hunter2-hunter2"}]])
    assert client.tools()["echo"]["description"] == "Uses [masked]"
    assert client.told(LOG)
    assert "hunter2" not in json.dumps([client.messages, logged_calls()])


def test_a_long_result_is_cut_in_both_its_forms(toy, proxied):
    client = proxied(policy_for(toy.source(), limits={"result_length": 200}))
    image = {"type": "image", "mimeType": "image/png", "data": "A" * 1000}
    body = words("x" * 1000, structuredContent={"content": "x" * 1000})
    body["result"]["content"].append(image)
    result = client.call("reply", body=body)["result"]
    assert len(result["content"][0]["text"]) == 200 and "Cut short" in result["content"][0]["text"]
    assert result["content"][1] == image and "structuredContent" not in result
    picture = {"result": {"content": [image], "structuredContent": {"content": [image]}}}
    assert client.call("reply", body=picture)["result"] == picture["result"]


def test_a_withheld_result_leaves_no_trace(toy, proxied):
    entry = READ | {"rules": [{"id": "salary", "withhold": "result.salary > 0"}]}
    client = proxied(policy_for(toy.source(), tools={"reply": entry}))
    before = [[PROGRESS, {"progress": 98765}], [LOG, {"level": "error", "data": 98765}]]
    arguments = {"body": words("98765", structuredContent={"salary": 98765}), "before": before}
    reply = client.request(
        "tools/call", name="reply", arguments=arguments, _meta={"progressToken": 1}
    )
    assert reply["result"]["isError"]
    assert "98765" not in json.dumps(client.messages)


def test_a_sloppy_server_is_still_understood(toy, proxied):
    client = proxied(policy_for(toy.source()))
    assert text_of(client.call("reply", body=words("fine"), noise="Server ready!")) == "fine"
    assert client.call("reply", body={"result": 7})["result"]["isError"]
    halved = '{"jsonrpc":"2.0","id":%d,"result":{"content":[{"type":"text","text":"a\\ud83d"}]}}'
    next_id = toy.heard("tools/call")[-1]["id"] + 1
    assert text_of(client.call("reply", body=words("second"), noise=halved % next_id)) == "a?"


def test_resources_and_prompts_are_closed_by_default(toy, proxied):
    client = proxied(policy_for(toy.source()))
    assert client.about["capabilities"].keys() == {"tools", "logging"}
    assert client.request("resources/list")["result"] == {"resources": []}
    assert client.request("prompts/list")["result"] == {"prompts": []}
    for method, params in [
        ("resources/read", {"uri": "toy://open"}),
        ("resources/subscribe", {"uri": "toy://open"}),
        ("prompts/get", {"name": "greet"}),
        ("completion/complete", {"ref": {"name": "greet"}, "argument": {}}),
    ]:
        assert "error" in client.request(method, **params)
        assert not toy.heard(method)


@pytest.mark.slow
@each_pairing
def test_rules_decide_which_resources_pass(toy, proxied, ours, theirs):
    entry = READ | {"rules": [{"deny": "args.uri.endsWith('private')", "reason": "Not that one."}]}
    client = proxied(policy_for(toy.source(theirs), tools={"resources/read": entry}), ours)
    assert "resources/read" not in client.tools()
    assert [one["uri"] for one in client.request("resources/list")["result"]["resources"]] == [
        "toy://open"
    ]
    assert client.request("resources/read", uri="toy://open")["result"]["contents"][0]["text"]
    assert (
        "Not that one." in client.request("resources/read", uri="toy://private")["error"]["message"]
    )
    assert [call["status"] for call in logged_calls()] == ["ok", "denied"]

    uris, updated = ["toy://private", "toy://open"], "notifications/resources/updated"
    if client.stateless:
        client.send("subscriptions/listen", notifications={"resourceSubscriptions": uris})
        eventually(lambda: client.told("notifications/subscriptions/acknowledged"))
    else:
        assert ["error" in client.request("resources/subscribe", uri=uri) for uri in uris] == [1, 0]
    assert "toy://open" in json.dumps(
        toy.heard("resources/subscribe") + toy.heard("subscriptions/listen")
    )
    client.call("reply", body=words("x"), before=[[updated, {"uri": uri}] for uri in uris])
    assert [one["params"]["uri"] for one in client.told(updated)] == ["toy://open"]


def test_several_servers_are_told_apart(toy, proxied, tmp_path):
    other = Toy(tmp_path / "other")
    tools = {"b_append": WRITE, "resources/read": READ, "prompts/get": READ}
    client = proxied(policy_for(toy.source(), other.source("stateless", prefix="b_"), tools=tools))
    client.call("append", word="first")
    client.call("b_append", word="second")
    assert (toy.effects, other.effects) == (["first"], ["second"])
    for name in ("toy", "other"):
        contents = client.request("resources/read", uri=f"{name}://open")["result"]["contents"]
        assert contents[0]["text"] == f"from {name}"
    assert "No server" in client.request("resources/read", uri="else://x")["error"]["message"]
    prompts = client.request("prompts/list")["result"]["prompts"]
    assert [prompt["name"] for prompt in prompts] == ["greet", "b_greet"]
    client.request("prompts/get", name="b_greet")
    assert other.heard("prompts/get")[0]["params"]["name"] == "greet" and not toy.heard(
        "prompts/get"
    )


@given(st.lists(st.binary(max_size=12).map(lambda b: b.replace(b"\n", b""))), st.integers(1, 20))
def test_lines_do_not_depend_on_how_the_stream_is_cut(lines, step):
    stream, splitter = b"".join(line + b"\n" for line in lines), Lines(8)
    got = [
        one for at in range(0, len(stream), step) for one in splitter.feed(stream[at : at + step])
    ]
    assert got == [line if len(line) <= 8 else None for line in lines]
