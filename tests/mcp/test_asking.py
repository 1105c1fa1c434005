"""Approval through the proxy."""

import re
import threading

import pytest

from tests.mcp.harness import IRREVERSIBLE, PROTOCOLS, READ, policy_for, text_of
from tests.support import cli, eventually, logged_calls

each_protocol = pytest.mark.parametrize("ours", PROTOCOLS)
FORMS = {"elicitation": {}}
YES = {"action": "accept", "content": {"approve": True}}


@pytest.fixture
def policy(toy):
    return policy_for(toy.source(), tools={"append": IRREVERSIBLE})


@each_protocol
def test_a_yes_runs_the_call_once(toy, proxied, policy, ours):
    client = proxied(policy, ours, FORMS)
    question, reply = client.call_answering(YES, "append", word="a\u202eb")
    assert "append" in question["params"]["message"] and "\\u202e" in question["params"]["message"]
    assert text_of(reply) == "appended" and len(toy.effects) == 1
    assert "inputResponses" not in toy.heard("tools/call")[0]["params"]
    (call,) = logged_calls()
    assert call["status"] == "ok" and "MCP client" in call["approver"]


@each_protocol
def test_only_a_plain_yes_approves(toy, proxied, policy, ours):
    client = proxied(policy, ours, FORMS)
    answers = [
        {"action": "decline", "content": {"approve": True}},
        {"action": "accept"},
        {"action": "accept", "content": {"approve": "true"}},
        {"action": "accept", "content": {"approve": False, "reason": "Too soon."}},
    ]
    replies = [
        client.call_answering(one, "append", word=str(n))[1] for n, one in enumerate(answers)
    ]
    assert "Too soon." in text_of(replies[-1])
    assert not toy.effects and [call["status"] for call in logged_calls()] == ["rejected"] * 4


@each_protocol
def test_closing_the_dialog_leaves_the_request_open(toy, proxied, policy, ours):
    client = proxied(policy, ours, FORMS)
    _, reply = client.call_answering({"action": "cancel"}, "append", word="a")
    assert "gateway approvals approve" in text_of(reply)
    assert len(client.approvals.list()) == 1 and not toy.effects


@each_protocol
def test_a_dialog_is_not_offered_in_place_of_named_approvers(toy, proxied, ours):
    tools = {"append": IRREVERSIBLE | {"approval": {"approvers": ["lead"]}}}
    client = proxied(policy_for(toy.source(), tools=tools), ours, FORMS, patience=0.05)
    assert "needs the approval of lead" in text_of(client.call("append", word="a"))
    client.approvals.approve(client.approvals.list()[0].id, by="lead", verified=True)
    assert text_of(client.call("append", word="a")) == "appended" and toy.effects == ["a"]


def test_a_state_works_once_and_for_its_own_call(toy, proxied, policy):
    client = proxied(policy, "stateless", FORMS)
    asked = client.call("append", word="a")["result"]
    responses = dict.fromkeys(asked["inputRequests"], YES)

    def again(word, **state):
        call = {"name": "append", "arguments": {"word": word}}
        return client.request("tools/call", **call, inputResponses=responses, **state)

    assert again("a")["result"]["resultType"] == "input_required"
    assert "error" in again("a", requestState="made up")
    assert "error" in again("b", requestState=asked["requestState"])
    assert text_of(again("a", requestState=asked["requestState"])) == "appended"
    assert "error" in again("a", requestState=asked["requestState"])
    assert toy.effects == ["a"]


@each_protocol
def test_without_elicitation_the_model_is_told_and_its_repeat_joins(toy, proxied, policy, ours):
    client = proxied(policy, ours, patience=0.05)
    first, second = client.call("append", word="a"), client.call("append", word="a")
    assert first["result"]["isError"] and text_of(first) == text_of(second)
    assert len(client.approvals.list()) == 1
    command = re.search("`gateway (.*?)`", text_of(first))[1]
    assert cli(*command.split()).returncode == 0
    assert not toy.effects
    assert text_of(client.call("append", word="a")) == "appended"
    assert "waiting" in text_of(client.call("append", word="a"))
    assert toy.effects == ["a"]


def test_an_answer_from_elsewhere_closes_the_dialog(toy, proxied, policy):
    client = proxied(policy, capabilities=FORMS)
    id = client.start("append", word="a")
    (question,) = eventually(lambda: client.told("elicitation/create"))
    client.approvals.approve(client.approvals.list()[0].id, args={"word": "b"})
    assert "A person changed the arguments" in text_of(client.reply(id))
    (closing,) = eventually(lambda: client.told("notifications/cancelled"))
    assert closing["params"]["requestId"] == question["id"] and toy.effects == ["b"]


def test_a_slow_answer_still_counts(toy, proxied, policy):
    client = proxied(policy, capabilities=FORMS, patience=0.05)
    assert all("waiting" in text_of(client.call("append", word="a")) for _ in range(2))
    (question,) = eventually(lambda: client.told("elicitation/create"))
    client.write({"jsonrpc": "2.0", "id": question["id"], "result": YES})
    eventually(lambda: not client.approvals.list())
    assert text_of(client.call("append", word="a")) == "appended"


def test_later_writes_wait_behind_a_question_and_reads_do_not(toy, proxied):
    entry = {"effect": "write", "rules": [{"ask": "args.word == 'first'"}]}
    client = proxied(policy_for(toy.source(), tools={"append": entry}))
    ids = [client.start("append", word=word) for word in ("first", "second")]
    (request,) = eventually(client.approvals.list)
    assert text_of(client.call("echo")) == "{}" and not toy.effects
    client.approvals.approve(request.id)
    client.reply(ids[1])
    assert toy.effects == ["first", "second"]


def test_cancelling_withdraws_the_request(toy, proxied, policy):
    client = proxied(policy)
    id = client.start("append", word="a")
    eventually(client.approvals.list)
    client.notify("notifications/cancelled", requestId=id)
    eventually(lambda: not client.approvals.list())
    assert logged_calls()[0]["status"] == "expired" and not toy.effects


def test_nobody_answers(toy, proxied, policy):
    client = proxied(policy | {"approval": {"timeout": 0.1}})
    assert "Nobody approved" in text_of(client.call("append", word="a"))


def test_a_call_too_long_for_a_dialog_goes_to_the_inbox(proxied, policy):
    client = proxied(policy, "stateless", FORMS, patience=0.05)
    assert "gateway approvals" in text_of(client.call("append", word="x" * 30_000))


def test_calls_that_wait_for_a_person_their_queue_or_the_server_hold_no_thread(toy, proxied):
    tools = {"echo": READ | {"rules": [{"ask": "true"}]}, "append": IRREVERSIBLE}
    client = proxied(policy_for(toy.source(), tools=tools), capabilities=FORMS)
    before = threading.active_count()
    for n in range(30):
        client.start("echo", n=n), client.start("append", word=str(n))
        client.start("hang", until="go")
    eventually(lambda: len(client.told("elicitation/create")) == 31)
    eventually(lambda: len(toy.heard("tools/call")) == 30)
    assert threading.active_count() < before + 15
    (toy.folder / "go").touch()


@each_protocol
def test_the_dialog_is_shown_even_with_no_patience(toy, proxied, policy, ours):
    client = proxied(policy, ours, FORMS, patience=0)
    _, reply = client.call_answering(YES, "append", word="a")
    if not client.stateless:
        eventually(lambda: not client.approvals.list())
        reply = client.call("append", word="a")
    assert text_of(reply) == "appended" and toy.effects == ["a"]
