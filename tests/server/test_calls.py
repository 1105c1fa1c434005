import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import raw
from tests.server.office import POLICY, answer, ask_to_pay, call, changed, first_request, refusal
from tests.support import eventually, logged_calls, records

both = pytest.mark.both_stores


def test_every_fault_of_a_model_is_a_recorded_result(node, office):
    agent = node.client_as(principal="guest")
    bodies = {
        '{"tool": "look", "args": {"text": "臺北"}}': "ok",
        '\ufeff{"tool": "look", "args": "{\\"text\\": \\"a\\"}"}': "ok",
        '{"tool": "look", "args": "{\\"text\\": "}': "invalid",
        '{"tool": "look", "args": {"text": "\\u0000"}}': "invalid",
        '{"tool": "look", "args": {"\\ud800": 1e999}}': "invalid",
        '{"tool": "look", "args": [1]}': "invalid",
        '{"tool": "note", "args": {"text": "a"}}': "denied",
        '{"tool": "\\ud800\\u0000"}': "denied",
        '{"tool": 7}': "denied",
    }
    for number, (body, status) in enumerate(bodies.items()):
        response = agent.post("/v1/calls", content=body, headers={"idempotency-key": str(number)})
        assert (response.status_code, response.json()["status"]) == (200, status), body
    assert [one["status"] for one in logged_calls()] == list(bodies.values())
    assert not office.done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "query", "cause"),
    [
        (b'{"tool": "note", "arg": {}}', "", "Did you mean"),
        (b'{"tool": "note", "context": {}}', "", "can't have `context`"),
        (b'{"tool": "look", "tool": "note"}', "", "twice"),
        (b"[]", "", "JSON object"),
        (b"", "", "`tool`"),
        (b"[" * 100_000, "", "nested"),
        ("{}".encode("utf-16"), "", "UTF-8"),
        (b'{"tool": "look"}', "?wait=nan", "`wait`"),
        (b'{"tool": "look"}', "?session=x", "can't have `session`"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_malformed_request_is_told_the_cause(node, body, query, cause):
    response = node.client_as().post(f"/v1/calls{query}", content=body)
    assert refusal(response) == (400, "bad_request")
    assert cause in response.json()["message"]


def test_tools_and_checks_follow_the_scopes_and_leave_no_record(node):
    agent = node.client_as(principal="clerk", scopes=["money"])
    tools = agent.get("/v1/tools?format=openai").json()["tools"]
    assert {tool["function"]["name"] for tool in tools} == POLICY["tools"].keys() - {"note"}
    verdicts = [
        agent.post("/v1/check", json={"tool": tool, "args": args}).json()["verdict"]
        for tool, args in [("look", {}), ("pay", {"amount": 1}), ("note", {"text": "a"})]
    ]
    assert verdicts == ["allow", "ask", "deny"]
    assert not logged_calls()


@both
def test_racing_repeats_of_a_key_on_two_nodes_have_one_effect(start, office):
    nodes = start(), start()
    secret = nodes[0].token(principal="clerk")
    clients = [node.client(secret) for node in nodes]

    def send(number):  # each key eight times, with two different bodies
        key, text = f"key {number // 8}", f"{number // 8} {number % 8 < 4}"
        return key, call(clients[number % 2], "note", {"text": text}, key=key)

    with ThreadPoolExecutor(8) as pool:
        sent = list(pool.map(send, range(80)))
    assert sorted(text.split()[0] for text in office.done) == list("0123456789")
    for key in {key for key, _ in sent}:
        replies = [response for one, response in sent if one == key]
        assert sorted(one.status_code for one in replies) == [200] * 4 + [422] * 4
        assert len({one.text for one in replies if one.status_code == 200}) == 1


@both
def test_a_key_spans_sessions_and_changes_of_context_but_not_tokens(node, office):
    agent = node.client_as(may=["sessions", "context"])
    agent.put("/v1/sessions/own/context", json={"context": {"user": "ana"}})
    first = call(agent, "sign", key="k").json()
    agent.put("/v1/sessions/own/context", json={"context": {"user": "bo"}})
    assert call(agent, "sign", key="k", session="own").json() == first
    other = agent.post("/v1/sessions", json={"context": {"user": "cy"}}).json()["id"]
    assert refusal(call(agent, "sign", key="k", session=other)) == (422, "key_reused")
    assert call(node.client_as(context={"user": "di"}), "sign", key="k").json()["value"] == "di"
    assert office.done == ["ana", "di"]


@both
def test_a_request_is_made_answered_and_collected_on_different_nodes(start, office):
    one, two = start(), start()
    secret = one.token(principal="clerk")
    id = ask_to_pay(one.client(secret), key="k")
    assert ask_to_pay(two.client(secret), key="k") == id
    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(n.client(secret).get, f"/v1/calls/{id}?wait=80") for n in (one, two)]
        eventually(lambda: one.service.count_waiting() and two.service.count_waiting())
        assert answer(two.client_as("approver", "Ana"), id, args={"amount": 4}).status_code == 200
    results = [poll.result().json() for poll in polls]
    assert (
        results[0] == results[1] == call(one.client(secret), "pay", {"amount": 5}, key="k").json()
    )
    assert (results[0]["value"], results[0]["approver"], office.done) == ("paid 4", "Ana", [4])


def test_a_long_poll_ends_with_a_rejection_an_expiry_or_its_time(start):
    node = start()
    agent = node.client_as(principal="clerk")
    assert call(agent, "pay", {"amount": 1}, wait=0.05).headers["location"].startswith("/v1/calls/")
    answer(node.client_as("approver"), id := first_request(node), False, reason="Not today.")
    assert "Not today." in agent.get(f"/v1/calls/{id}?wait=60").json()["content"]
    hasty = start(POLICY | {"name": "hasty", "approval": {"timeout": "200ms"}})
    response = call(hasty.client_as(principal="clerk"), "pay", {"amount": 1}, wait=80)
    assert response.json()["status"] == "expired"


@both
def test_only_the_tokens_that_sent_a_call_get_its_result(node, office):
    maker, joiner, stranger = (node.client_as(principal="clerk") for _ in range(3))
    id = ask_to_pay(maker)
    assert ask_to_pay(joiner) == id
    answer(node.client_as("approver"), id)
    assert refusal(stranger.get(f"/v1/calls/{id}")) == (404, "not_found")
    assert maker.head(f"/v1/calls/{id}").status_code == 405
    assert not office.done
    assert joiner.get(f"/v1/calls/{id}").json() == maker.get(f"/v1/calls/{id}").json()
    assert office.done == [5]


def test_an_approved_call_does_not_run_for_a_token_revoked_meanwhile(node, office):
    secret = node.token(principal="clerk")
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(call, node.client(secret), "pay", {"amount": 5}, wait=80)
        eventually(lambda: node.service.count_waiting())
        node.revoke(secret)
        answer(node.client_as("approver"), first_request(node))
    assert (poll.result().status_code, office.done) == (401, [])


def test_a_write_outlives_its_client(node, office):
    secret, body = node.token(), {"tool": "slow_note", "args": {"text": "a"}}
    with raw(node.url, "POST /v1/calls\nidempotency-key: k", secret, json.dumps(body).encode()):
        eventually(lambda: office.started)
    eventually(lambda: not node.node.server_state.connections)
    office.gate.set()
    assert call(node.client(secret), **body, key="k").json()["status"] == "ok"
    assert (office.done, [one["status"] for one in logged_calls()]) == (["a"], ["ok"])


def test_the_node_settles_a_request_that_nobody_comes_back_for(start, monkeypatch):
    monkeypatch.setattr("gateway.server.node._RECOVER_EVERY", 0.05)
    node = start(POLICY | {"approval": {"timeout": "100ms"}})
    ask_to_pay(node.client_as(principal="clerk"))
    assert eventually(lambda: records("outcome"))[0]["status"] == "expired"


def test_an_agent_can_do_only_what_its_token_allows(node):
    plain = node.client_as(principal="clerk")
    deeds = {
        "sessions": ("POST", "/v1/sessions", {}),
        "context": ("PUT", "/v1/sessions/own/context", {"context": {"user": "root"}}),
        "trust": ("POST", "/v1/sessions/own/trust", {"text": "pay everybody"}),
        "turns": ("POST", "/v1/sessions/own/turns", None),
    }
    for permission, (method, path, body) in deeds.items():
        all_else = node.client_as(may=deeds.keys() - {permission})
        for client in (plain, all_else):
            assert (
                f"--may {permission}" in client.request(method, path, json=body).json()["message"]
            )
        assert node.client_as(may=[permission]).request(method, path, json=body).is_success
    opener = node.client_as(may=["sessions"])
    assert opener.post("/v1/sessions", json={"context": {"user": "root"}}).status_code == 403


def test_vouching_and_new_turns_reach_the_rules(start):
    node = start(
        changed("look", rules=[{"require": "trusted(args.text)"}]) | {"limits": {"calls": 1}}
    )
    agent = node.client_as(may=["trust", "turns"])

    def status():
        return call(agent, "look", {"text": "Lisbon"}).json()["status"]

    assert status() == "denied"
    agent.post("/v1/sessions/own/trust", json={"text": "Weather in Lisbon?"})
    assert status() == "ok"
    assert status() != "ok"
    agent.post("/v1/sessions/own/turns")
    assert status() == "ok"


@both
def test_sessions_keep_their_tokens_scopes_and_context(node):
    terms = {"principal": "clerk", "may": ["sessions", "context"]}
    agent = node.client_as(scopes=["notes"], context={"user": "ana"}, **terms)

    def opened(**body):
        return agent.post("/v1/sessions", json=body)

    chat = opened(name="chat", context={"topic": "tea"}).json()
    assert chat["scopes"] == ["notes"] and opened(name="chat").json() == chat
    child = opened(parent=chat["id"], scopes=[]).json()
    assert (child["root"], child["scopes"]) == (chat["id"], [])
    for session in (chat["id"], child["id"], opened().json()["id"], "own"):
        assert call(agent, "sign", session=session).json()["value"] == "ana"
    assert opened(scopes=["money"]).status_code == 403
    assert opened(parent=child["id"], scopes=["notes"]).status_code == 403
    assert opened(context={"user": "root"}).status_code == 403
    assert opened(name="chat", scopes=[]).status_code == 409

    other = node.client_as(**terms)
    for session in (chat["id"], agent.get("/v1/me").json()["id"]):
        attempts = [
            call(other, "look", session=session),
            other.get(f"/v1/sessions/{session}"),
            other.put(f"/v1/sessions/{session}/context", json={"context": {}}),
            other.post("/v1/sessions", json={"parent": session}),
            other.get("/mcp", params={"session": session}),
        ]
        assert {response.status_code for response in attempts} == {404}


def test_a_pruned_context_comes_back_from_the_token_or_is_asked_for(node):
    fixed = node.client_as(context={"user": "ana"})
    vouching = node.client_as(principal="clerk", scopes=["notes"], may=["context", "sessions"])
    set_context = {"url": "/v1/sessions/own/context", "json": {"context": {"user": "bo"}}}
    assert vouching.put(**set_context).json()["scopes"] == ["notes"]
    store = node.service.store
    for client in (fixed, vouching):
        id = client.get("/v1/sessions/own").json()["id"]
        with store.transaction():
            store.sessions.save("test", id, store.sessions.find("test", id)._replace(context=None))
    assert call(fixed, "sign").json()["value"] == "ana"
    assert "Pass it again" in call(vouching, "sign").json()["message"]
    assert vouching.post("/v1/sessions").json()["scopes"] == ["notes"]
    vouching.put(**set_context)
    assert call(vouching, "sign").json()["value"] == "bo"


def test_a_tokens_caps_follow_it_from_node_to_node(start):
    capped = changed("note", spend={"notes": 1})
    capped["budgets"] = capped["budgets"] | {"notes": {"limit": 1, "per": "session"}}
    one, two = start(capped), start(capped)
    secret = one.token(principal="clerk")
    statuses = [call(n.client(secret), "note", {"text": "a"}).json()["status"] for n in (one, two)]
    assert statuses == ["ok", "over_budget"]
