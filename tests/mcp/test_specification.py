"""Rules of the specification that the conformance suite does not try through a proxy."""

from tests.mcp.harness import IRREVERSIBLE, policy_for


def test_an_empty_cursor_is_a_cursor(toy, proxied):
    (toy.folder / "cursor").write_text("")
    assert "append" in proxied(policy_for(toy.source("stateless"))).tools()


def test_a_result_of_an_unknown_type_is_no_success(toy, opened):
    session = opened(policy_for(toy.source("stateless"))).session()
    result = session.call("reply", {"body": {"result": {"resultType": "task", "taskId": "1"}}})
    assert not result.ok
    assert "unknown type" in result.content


def test_a_retired_error_code_does_not_reach_a_newer_client(toy, proxied):
    error = {"code": -32042, "message": "Sign in first.", "data": {"elicitations": []}}
    client = proxied(policy_for(toy.source()), "stateless")
    assert client.call("reply", body={"error": error})["error"] == error | {"code": -32603}


def test_a_completion_is_not_answered_with_a_question(toy, proxied):
    policy = policy_for(toy.source(), tools={"completion/complete": IRREVERSIBLE})
    client = proxied(policy, "stateless", {"elicitation": {}}, patience=0)
    reply = client.request("completion/complete", ref={"name": "greet"}, argument={})
    assert "gateway approvals approve" in reply["error"]["message"]
