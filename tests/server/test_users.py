"""Many end users behind one token."""

import json

import pytest
from typer.testing import CliRunner

from gateway.cli.app import app
from tests.server.office import POLICY, answer, ask_to_pay, call, refusal
from tests.support import logged_calls

both = pytest.mark.both_stores


def opened(client, **body):
    return client.post("/v1/sessions", json=body)


def names(session):
    return session["user"], session["tenant"]


def test_a_token_fixes_the_user_and_tenant_of_all_its_sessions(node, tmp_path):
    (path := tmp_path / "p.yaml").write_text(json.dumps(POLICY))
    create = f"tokens create {path} --agent clerk --user ana --tenant acme --may users,context"
    agent = node.client(CliRunner().invoke(app, create).stdout.strip())
    assert "user ana; tenant acme" in CliRunner().invoke(app, "tokens list").stdout
    replies = [
        agent.get("/v1/me"),
        agent.put("/v1/sessions/own/context", json={"context": {"a": 1}}),
        agent.get("/v1/sessions/own"),
        opened(agent),
        opened(agent, user="ana", parent="own"),
    ]
    assert {names(reply.json()) for reply in replies} == {("ana", "acme")}
    assert opened(agent, user="bo").status_code == opened(agent, tenant="x").status_code == 403
    assert agent.get(f"/v1/calls/{ask_to_pay(agent)}").status_code == 202
    assert [names(one) for one in logged_calls()] == [("ana", "acme")]


def test_only_a_token_that_may_passes_a_user_and_no_session_changes_its_user(node):
    assert "--may users" in opened(node.client_as(may=["sessions"]), user="ana").json()["message"]
    host = node.client_as(may=["users", "context"], tenant="acme")
    chat = opened(host, name="chat", user="ana").json()
    changed = host.put(f"/v1/sessions/{chat['id']}/context", json={"context": {"a": 1}})
    child = opened(host, parent=chat["id"])
    assert names(chat) == names(changed.json()) == names(child.json()) == ("ana", "acme")
    assert opened(host, name="chat", user="ana").json() == chat
    assert opened(host, name="chat", user="bo").status_code == 409
    assert opened(host, name="chat").status_code == 409
    assert opened(host, parent=chat["id"], user="bo").status_code == 403
    assert opened(host, parent="own", user="bo").status_code == 403


def test_a_token_without_the_fields_of_users_still_opens(node):
    store, tokens = node.service.store, node.service.tokens
    token = tokens.find(secret := node.token())
    fields = {k: v for k, v in token._asdict().items() if k not in ("user", "tenant")}
    sealed = store.keys.seal(fields, f"token {token.id} {tokens.digest_if_genuine(secret)}")
    with store.transaction():
        store.database.change("UPDATE tokens SET sealed = ?", (sealed,))
    assert call(node.client(secret), "look").json()["status"] == "ok"


@both
def test_no_key_request_or_id_carries_a_result_between_users(node, office):
    host, approver = node.client_as(principal="clerk", may=["users"]), node.client_as("approver")
    ana, ana_again, bo, ana_elsewhere = (
        opened(host, user=user, tenant=tenant).json()["id"]
        for user, tenant in [("ana", "a"), ("ana", "a"), ("bo", "a"), ("ana", "b")]
    )
    pending = call(host, "pay", {"amount": 5}, key="k", session=ana)
    id = pending.json()["id"]
    assert refusal(call(host, "pay", {"amount": 5}, key="k", session=bo)) == (422, "key_reused")
    assert ask_to_pay(host, session=ana_again) == id
    assert id not in {ask_to_pay(host, session=other) for other in (bo, ana_elsewhere, "own")}
    answer(approver, id)
    for has_run in (False, True):
        for query in ({}, *({"session": other} for other in (bo, ana_elsewhere, "own"))):
            assert refusal(host.get(f"/v1/calls/{id}", params=query)) == (404, "not_found")
        assert office.done == [5] * has_run
        assert host.get(pending.headers["location"]).json()["value"] == "paid 5"
    assert host.get(f"/v1/calls/{id}?session={ana_again}").json()["value"] == "paid 5"
    stranger = node.client_as(principal="clerk", user="ana", tenant="a")
    assert stranger.get(f"/v1/calls/{id}?session=own").status_code == 404


@both
def test_requests_and_the_log_show_users_and_filter_by_them(node):
    host, owners = node.client_as(principal="clerk", may=["users"]), ["ana a", "bo a", "ana b"]
    sessions = [opened(host, user=one[:-2], tenant=one[-1]).json()["id"] for one in owners]
    ids = [ask_to_pay(host, session=session) for session in sessions]
    for role, path, member, page in [
        ("approver", "/v1/requests", "requests", ""),
        ("auditor", "/v1/log", "calls", "/log"),
    ]:
        client, browser = node.client(secret := node.token(role)), node.client()
        home = browser.post("/inbox/sign-in", data={"token": secret}).headers["location"]
        for query, wanted in [
            ("user=ana", {0, 2}),
            ("tenant=a", {0, 1}),
            ("user=ana&tenant=b", {2}),
            ("user=an", set()),
        ]:
            found = client.get(f"{path}?{query}").json()[member]
            assert {" ".join(names(one)) for one in found} == {owners[n] for n in wanted}
            text = browser.get(f"{home}{page}?{query}").text
            assert {n for n, id in enumerate(ids) if id in text} == wanted
        assert len(client.get(f"{path}?session={sessions[1]}").json()[member]) == 1
        assert "clerk for bo at a" in browser.get(f"{home}/calls/{ids[1]}").text
        assert browser.get(f"{home}{page}?user=%00").status_code == 400
