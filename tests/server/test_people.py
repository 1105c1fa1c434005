import pytest

from gateway.base.caller import Caller, run_blocking
from gateway.runtime.messages import NO_WAIT
from gateway.runtime.session import open_session
from tests.server.office import POLICY, answer, ask_to_pay, call, changed, refusal
from tests.support import records

both = pytest.mark.both_stores


def pages(client, path, member, **query):
    found, cursor = [], {}
    while True:
        page = client.get(path, params=query | cursor).json()
        found.append(page[member])
        if page["next"] is None:
            return found
        cursor = {"cursor": page["next"]}


@both
def test_an_approver_sees_whole_arguments_and_an_auditor_masked_ones(node):
    agent, approver = node.client_as(principal="clerk"), node.client_as("approver", "Ana")
    id = call(agent, "pay", {"amount": 7, "password": "correct horse"}).json()["id"]
    (request,) = approver.get("/v1/requests").json()["requests"]
    assert request == approver.get(f"/v1/requests/{id}").json()
    assert request["args"]["password"] == "correct horse"
    assert refusal(answer(approver, id, args={"amount": "all"})) == (422, "edit_refused")
    assert refusal(answer(approver, id, version="an older one")) == (409, "conflict")
    assert answer(approver, id, version=request["version"]).json() == {"needed": 0}
    assert "already approved by Ana" in answer(approver, id, False).json()["message"]
    agent.get(f"/v1/calls/{id}")

    auditor = node.client_as("auditor")
    story = auditor.get(f"/v1/log/{id}")
    assert story.json()["call"]["approver"] == "Ana" and "horse" not in story.text
    assert records("answer")[0]["verified"] is True
    (cash,) = auditor.get("/v1/budgets").json()["budgets"]
    assert (cash["budget"], cash["spent"]) == ("cash", "7")


def test_named_approvers_and_the_two_person_rule_hold(start, office):
    node = start(changed("pay", approval={"approvers": ["Ana", "Bo"], "required": 2}))
    agent = node.client_as(principal="clerk")
    ana, ana_again, bo, cy = (node.client_as("approver", n) for n in ("Ana", "ana", "Bo", "Cy"))
    id = ask_to_pay(agent)
    assert cy.get("/v1/requests").json()["requests"] == []
    assert cy.get(f"/v1/requests/{id}").status_code == answer(cy, id).status_code == 403
    assert answer(ana, id).json() == {"needed": 1}
    assert refusal(answer(ana_again, id)) == (403, "not_counted")
    assert agent.get(f"/v1/calls/{id}").status_code == 202
    assert answer(bo, id).json() == {"needed": 0}
    assert (agent.get(f"/v1/calls/{id}").json()["status"], office.done) == ("ok", [5])


def test_an_approval_without_a_version_does_not_cover_a_new_question(node, office):
    agent, approver = node.client_as(principal="clerk"), node.client_as("approver")
    answer(approver, id := ask_to_pay(agent))
    node.runtime.loader.reload(
        changed("pay", rules=[{"ask": "true", "reason": "Fraud is suspected."}])
    )
    assert agent.get(f"/v1/calls/{id}").status_code == 202
    assert refusal(answer(approver, id)) == (409, "conflict")
    answer(approver, id, version=approver.get(f"/v1/requests/{id}").json()["version"])
    assert (agent.get(f"/v1/calls/{id}").json()["status"], office.done) == ("ok", [5])


@both
def test_the_second_approver_sees_what_an_edited_call_would_spend(start):
    node = start(changed("pay", approval={"required": 2}))
    ana, bo = node.client_as("approver", "Ana"), node.client_as("approver", "Bo")
    answer(ana, id := ask_to_pay(node.client_as(principal="clerk")), args={"amount": 900})
    assert refusal(answer(bo, id)) == (409, "conflict")
    shown = bo.get(f"/v1/requests/{id}").json()
    assert [use["amount"] for use in shown["budgets"]] == ["900"]
    assert answer(bo, id, version=shown["version"]).json() == {"needed": 0}


def test_large_calls_make_shorter_pages_of_the_log(node, monkeypatch):
    monkeypatch.setattr("gateway.server.queries.PAGE_BYTES", 25_000)
    agent = node.client_as()
    ids = [call(agent, "note", {"text": "a b " * 2500}).json()["id"] for _ in range(5)]
    logged = pages(node.client_as("auditor"), "/v1/log", "calls")
    assert [[one["id"] for one in page] for page in logged] == [ids[:2:-1], ids[2:0:-1], ids[:1]]


def test_a_grant_is_made_listed_and_revoked(node):
    agent, approver = node.client_as(principal="clerk"), node.client_as("approver")
    id = ask_to_pay(agent)
    assert answer(approver, id, free=["amount"]).status_code == 400
    assert answer(approver, id, "yes").status_code == 400
    answer(approver, id, grant=600, free=["amount"])
    assert call(agent, "pay", {"amount": 6}).json()["status"] == "ok"
    (grant,) = approver.get("/v1/grants").json()["grants"]
    assert approver.delete(f"/v1/grants/{grant['id']}").status_code == 204
    ask_to_pay(agent, 7)


@both
def test_lists_come_in_pages_with_nothing_missed_or_repeated(node):
    agent, approver = node.client_as(principal="clerk"), node.client_as("approver")
    auditor = node.client_as("auditor")
    ids = [ask_to_pay(agent, amount) for amount in range(1, 8)]
    call(agent, "look", {"text": "Needle"})
    waiting = pages(approver, "/v1/requests", "requests", limit=3)
    assert [[one["id"] for one in page] for page in waiting] == [ids[:3], ids[3:6], ids[6:]]
    logged = pages(auditor, "/v1/log", "calls", limit=2, tool="pay")
    assert [one["id"] for page in logged for one in page] == ids[::-1]
    assert len(auditor.get("/v1/log?text=needle&since=2020-01-01T00:00:00Z").json()["calls"]) == 1
    assert auditor.get("/v1/log?until=2020-01-01T00:00:00Z").json()["calls"] == []

    query = {"status": "pending", "limit": 3}
    cursor = auditor.get("/v1/log", params=query).json()["next"]
    answer(approver, ids[4], False)  # the last of that page, which now matches no longer
    agent.get(f"/v1/calls/{ids[4]}")
    following = auditor.get("/v1/log", params=query | {"cursor": cursor}).json()["calls"]
    assert [one["id"] for one in following] == ids[3:0:-1]


@both
def test_a_token_sees_nothing_of_another_policy_in_the_store(start):
    ours, theirs = start(), start(POLICY | {"name": "theirs"})
    agent, boss = theirs.client_as(principal="clerk"), theirs.client_as("approver")
    answer(boss, ask_to_pay(agent, 1), grant="session")
    call(agent, "pay", {"amount": 1})
    id, grant = ask_to_pay(agent, 2), boss.get("/v1/grants").json()["grants"][0]["id"]

    secret = ours.token("approver")
    assert theirs.client(secret).get("/v1/requests").status_code == 401
    approver, auditor = ours.client(secret), ours.client_as("auditor")
    assert approver.get("/v1/requests").json()["requests"] == []
    assert approver.get("/v1/grants").json()["grants"] == []
    assert auditor.get("/v1/log").json()["calls"] == []
    assert [row["spent"] for row in approver.get("/v1/budgets").json()["budgets"]] == ["0"]
    attempts = [
        approver.get(f"/v1/requests/{id}"),
        answer(approver, id),
        auditor.get(f"/v1/log/{id}"),
        approver.delete(f"/v1/grants/{grant}"),
        ours.client_as(principal="clerk").get(f"/v1/calls/{id}"),
    ]
    assert {response.status_code for response in attempts} == {404}
    assert "gateway_pending_approvals 0.0" in auditor.get("/metrics").text


def test_no_client_can_add_a_label_to_the_metrics(node):
    agent, auditor = node.client_as(principal="clerk"), node.client_as("auditor")
    call(agent, "look"), ask_to_pay(agent), call(agent, "made-up")
    agent.get("/made-up"), agent.get("/v1/calls/made-up"), agent.request("PURGE", "/v1/calls")
    text = auditor.get("/metrics").text
    assert 'gateway_results_total{status="ok",tool="look"} 1.0' in text
    assert 'gateway_http_request_seconds_count{route="/v1/calls",status="200"} 2.0' in text
    assert "gateway_pending_approvals 1.0" in text
    assert "made-up" not in text and "PURGE" not in text


@both
@pytest.mark.parametrize(
    ("rule", "may", "may_not"), [("only", "Ana", "Bo"), ("never", "Bo", "Ana")]
)
def test_a_token_is_held_to_the_rule_about_the_calls_own_user(start, rule, may, may_not):
    node = start(changed("pay", approval={"user": rule}))
    session = open_session(node.runtime, "clerk", user="Ana")
    id = run_blocking(session.submit("pay", {"amount": 5}, Caller(), None, NO_WAIT)).result.id
    allowed, barred = node.client_as("approver", may), node.client_as("approver", may_not)
    assert barred.get("/v1/requests").json()["requests"] == []
    assert answer(barred, id).status_code == 403
    assert [one["id"] for one in allowed.get("/v1/requests").json()["requests"]] == [id]
    assert answer(allowed, id, grant="session").json() == {"needed": 0}
    assert [len(one.get("/v1/grants").json()["grants"]) for one in (allowed, barred)] == [1, 0]
