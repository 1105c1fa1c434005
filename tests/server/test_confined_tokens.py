"""Approvers' and auditors' tokens that are confined to a tenant or a user."""

import json
import re

import pytest
from typer.testing import CliRunner

from gateway.cli.app import app
from tests.server.office import POLICY, answer, ask_to_pay, changed, refusal

OWNERS = [("ann", "acme"), ("bob", "acme"), ("ann", "globex"), ("ann", None), (None, None)]
REACH = [
    ({"tenant": "acme"}, {0, 1}),
    ({"user": "ann", "tenant": "acme"}, {0}),
    ({"user": "ann"}, {3}),
]


def ask_for_each(node, owners=OWNERS):
    host = node.client_as(principal="clerk", may=["users"])
    bodies = [{"user": user, "tenant": tenant} for user, tenant in owners]
    sessions = [host.post("/v1/sessions", json=body).json()["id"] for body in bodies]
    return [ask_to_pay(host, session=session) for session in sessions]


def sign_in(node, secret):
    browser = node.client()
    return browser, browser.post("/inbox/sign-in", data={"token": secret}).headers["location"]


def named_in(response, ids):
    assert response.status_code == 200, response.text
    return {number for number, id in enumerate(ids) if id in response.text}


def readable(client, path, ids):
    return {n for n, id in enumerate(ids) if client.get(f"{path}/{id}").status_code != 404}


def run(*words, token=""):
    return CliRunner().invoke(app, words, env={"GATEWAY_APPROVER_TOKEN": token})


@pytest.mark.slow
@pytest.mark.both_stores
@pytest.mark.parametrize(("terms", "reach"), REACH)
def test_an_approver_reaches_only_the_tokens_own_requests_and_grants(node, terms, reach):
    ids, secret = ask_for_each(node), node.token("approver", "ann", **terms)
    ann, (browser, home) = node.client(secret), sign_in(node, secret)
    assert named_in(ann.get("/v1/requests"), ids) == named_in(browser.get(home), ids) == reach
    assert named_in(ann.get("/v1/requests?tenant=globex"), ids) == set()
    assert readable(ann, "/v1/requests", ids) == readable(browser, f"{home}/calls", ids) == reach
    assert refusal(answer(ann, ids[2])) == refusal(answer(ann, ids[4], False)) == (404, "not_found")
    csrf = re.search(r'name="csrf" value="(\w+)"', browser.get(home).text)[1]
    shown = repr(node.runtime.approvals.get(ids[2]).created)
    form = {"csrf": csrf, "action": "approve", "shown": shown}
    assert browser.post(f"{home}/calls/{ids[2]}/answer", data=form).status_code == 404
    assert "another user or tenant" in run("approvals", "approve", ids[2], token=secret).output

    for id in ids:
        node.runtime.approvals.approve(id, grant=600, by="ann", verified=True)
    assert readable(ann, "/v1/requests", ids) == readable(browser, f"{home}/calls", ids) == reach
    by_owner = {(one.user, one.tenant): one.id for one in node.runtime.approvals.grants()}
    grants = [by_owner[owner] for owner in OWNERS]
    assert named_in(ann.get("/v1/grants"), grants) == reach
    assert ann.delete(f"/v1/grants/{grants[2]}").status_code == 404
    assert f"{2 * len(reach)} in all" in run("tokens", "revoke", secret).output
    left = {one.id for one in node.runtime.approvals.grants()}
    assert {n for n, id in enumerate(grants) if id not in left} == reach


@pytest.mark.slow
@pytest.mark.parametrize(("terms", "reach"), REACH)
def test_an_auditor_reads_only_the_tokens_own_calls(node, terms, reach):
    ids, secret = ask_for_each(node), node.token("auditor", **terms)
    auditor, (browser, home) = node.client(secret), sign_in(node, secret)
    for client, log, story in [
        (auditor, "/v1/log", "/v1/log"),
        (browser, f"{home}/log", f"{home}/calls"),
    ]:
        assert named_in(client.get(log), ids) == readable(client, story, ids) == reach
        assert named_in(client.get(f"{log}?tenant=globex"), ids) == set()
    node.runtime.approvals.reject(ids[2], by="outsider")
    node.runtime.approvals.reject(ids[min(reach)], by="insider")
    assert named_in(browser.get(f"{home}/totals"), ["insider", "outsider"]) == {0}
    for reply in (*map(auditor.get, ("/v1/budgets", "/metrics")), browser.get(f"{home}/budgets")):
        assert reply.status_code == 403 and "cover all users" in reply.text


def test_only_a_token_of_the_requests_tenant_is_its_user(start, tmp_path):
    node = start(changed("pay", approval={"user": "only"}))
    ids = ask_for_each(node, OWNERS[:4])
    (path := tmp_path / "p.yaml").write_text(json.dumps(POLICY))
    acme, globex, plain = (
        run("tokens", "create", str(path), "--approver", "ann", *options).stdout.strip()
        for options in (["--tenant", "acme"], ["--tenant", "globex", "--user", "ann"], [])
    )
    assert re.search(r"USER +TENANT.*bob +acme", run("approvals", "list").output, re.DOTALL)
    assert "in the tenant acme" in answer(node.client(plain), ids[0]).json()["message"]
    assert "in the tenant acme" in run("approvals", "approve", ids[0], token=plain).output
    agent = node.client_as("agent", "ann", user="ann", tenant="acme")
    assert answer(agent, ids[0]).status_code == 403
    for secret, own in [(acme, 0), (globex, 2), (plain, 3)]:
        client, (browser, home) = node.client(secret), sign_in(node, secret)
        assert named_in(client.get("/v1/requests"), ids) == {own}
        assert {n for n, id in enumerate(ids) if answer(client, id).status_code == 200} == {own}
        assert readable(browser, f"{home}/calls", ids) == {own}
    people = json.loads(run("audit", "stats", "--json").stdout)["approvals"]
    assert [row["person"] for row in people] == ["ann", "ann at acme", "ann at globex"]
