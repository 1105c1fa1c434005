"""`gateway approvals`, on the store of a real gateway."""

import json
import os
import pwd
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from gateway.cli.approvals import app
from gateway.store.tokens import Tokens
from tests.approval.prompting import QUESTION, Terminal, environment, shop

pytestmark = pytest.mark.both_stores

INBOX = f"{sys.executable} -m gateway approvals"


@pytest.fixture
def gateway():
    with shop() as opened:
        yield opened


@pytest.fixture
def session(gateway):
    return gateway.session()


def park(session, order_id="A7", amount=90):
    result = session.call("refund", {"order_id": order_id, "amount": amount}, wait=False)
    assert result.status == "pending"
    return result.id


def run(*words, code=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_list_and_show(session):
    assert run("list", "--json") == ""
    assert "No request" in run("list")
    first, second = park(session, "臺北市\x1b[2J\u202e"), park(session, "B1")
    rows = [json.loads(line) for line in run("list", "--json").splitlines()]
    assert [row["id"] for row in rows] == [first, second]
    assert rows[0]["args"] == {"order_id": "臺北市\x1b[2J\u202e", "amount": 90}
    assert rows[0]["budgets"][0]["left"] == "500"
    assert json.loads(run("show", first, "--json")) == rows[0]
    for output in (run("list"), run("list", "--json"), run("show", first)):
        assert r"臺北市\u001b[2J\u202e" in output


def test_the_first_answer_wins_and_is_signed(session):
    id = park(session)
    run("approve", id[-8:])
    assert f"already approved by {pwd.getpwuid(os.getuid()).pw_name}" in run("reject", id, code=1)
    assert session.resume(id).value == "refunded 90 of A7"
    run("approve", id, code=1)


def test_a_reason_reaches_the_model(session):
    id = park(session)
    run("reject", id, "--reason", "請先問主管")
    result = session.resume(id)
    assert result.status == "rejected" and "請先問主管" in result.content


@pytest.mark.parametrize(("amount", "status"), [(40, "ok"), (4000, "denied")])
def test_an_edit_is_checked_again(session, amount, status):
    id = park(session)
    run("approve", id, "--args", json.dumps({"order_id": "A7", "amount": amount}))
    result = session.resume(id)
    assert result.status == status and str(amount) in result.content


@pytest.mark.parametrize("span", ["session", "10m"])
def test_a_grant_is_listed_used_and_revoked(gateway, session, span):
    assert "amount: ANY value" in run("approve", park(session), "--grant", span, "--free", "amount")
    grant = json.loads(run("grants", "--json"))
    assert (grant["pinned"], grant["free"]) == ({"order_id": "A7"}, ["amount"])
    assert grant["id"] in run("grants")
    assert session.call("refund", {"order_id": "A7", "amount": 5}, wait=False).status == "ok"
    elsewhere = gateway.session().call("refund", {"order_id": "A7", "amount": 6}, wait=False)
    assert elsewhere.status == ("pending" if span == "session" else "ok")
    run("revoke", grant["id"])
    assert "No grant" in run("grants")
    park(session, amount=7)
    run("revoke", grant["id"], code=2)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (["--free", "amount"], "goes with --grant"),
        (["--grant", "soon"], "not a duration"),
        (["--grant", "5m", "--free", "amout"], "Did you mean `amount`"),
        (["--grant", "5m", "--args", "{}"], "not both"),
        (["--args", "{amount: 4}"], "not valid JSON"),
        (["--args", "[]"], "JSON object"),
    ],
)
def test_misuse_leaves_the_request_open(gateway, session, options, hint):
    id = park(session)
    assert hint in run("approve", id, *options, code=2)
    assert gateway.approvals.is_open(id)


def test_an_unknown_id_is_misuse_and_an_expired_one_a_finding():
    with shop("100ms") as gateway:
        id = park(gateway.session())
    time.sleep(0.11)
    assert "expired" in run("approve", id, code=1)
    assert "no request" in run("approve", "nonsense", code=2)


def test_the_store_may_be_named_before_or_after_the_command(
    session, store_path, tmp_path, monkeypatch
):
    id = park(session)
    monkeypatch.setenv("GATEWAY_STORE", str(tmp_path / "other.db"))
    assert id in run("--store", store_path, "list")
    assert id in run("list", "--store", store_path)


def test_only_a_token_speaks_for_a_named_approver(gateway, session, monkeypatch):
    rules = gateway._runtime.policy.document.data
    gateway.reload(rules | {"approval": {"approvers": ["lead", "cfo"], "required": 2}})
    id, tokens = park(session), Tokens(gateway._runtime.store, "shop")
    lead, cfo, auditor = (
        tokens.create(role, name, by="test")[0]
        for role, name in [("approver", "lead"), ("approver", "cfo"), ("auditor", "cfo")]
    )
    assert "not verified" in run("approve", id, code=2)
    monkeypatch.setenv("GATEWAY_APPROVER_TOKEN", auditor)
    assert "not an approver's token" in run("approve", id, code=2)
    monkeypatch.setenv("GATEWAY_APPROVER_TOKEN", lead)
    assert "waits for 1 more" in run("approve", id)
    assert "already" in run("approve", id, code=2)
    assert "Approved   lead" in run("show", id)
    with Terminal(INBOX, GATEWAY_APPROVER_TOKEN=cfo) as terminal:
        terminal.answer(QUESTION, "y")
        terminal.expect(f"Approved {id}")
    assert session.resume(id).approver == "lead, cfo"


def test_the_inbox_needs_a_terminal():
    done = subprocess.run(
        INBOX.split(), env=environment(), start_new_session=True, capture_output=True, text=True
    )
    assert done.returncode == 2 and "approvals list" in done.stderr


def test_the_inbox_prompts_as_requests_arrive():
    with Terminal(INBOX) as terminal:
        terminal.expect("Waiting for requests")
        with shop() as gateway:
            session = gateway.session()
            id = park(session)
            terminal.answer(QUESTION, "y")
            terminal.expect(f"Approved {id}")
            assert session.resume(id).status == "ok"
        terminal.expect("Waiting for requests")
        terminal.sendintr()
        terminal.finish()


@pytest.mark.parametrize("leave", ["q\r", "\x03"])
def test_skipping_and_quitting_answer_nothing(gateway, session, leave):
    ids = [park(session, order) for order in "ABC"]
    with Terminal(INBOX) as terminal:
        terminal.answer(r"\(1 of 3", "s")
        terminal.answer(r"\(2 of 3", "n no")
        terminal.expect(r"\(3 of 3")
        terminal.send(leave)
        terminal.finish()
        assert terminal.exitstatus == 0
    assert [request.id for request in gateway.approvals.list()] == [ids[0], ids[2]]


def test_the_inbox_moves_on_when_another_answer_comes_first(gateway, session):
    id = park(session)
    with Terminal(INBOX) as terminal:
        terminal.expect(QUESTION)
        gateway.approvals.reject(id)
        terminal.expect("answered elsewhere")
        terminal.expect("Waiting for requests")


def test_requests_and_grants_are_filtered_by_user_and_tenant(gateway):
    owners = [("ann", "acme"), ("bo", "acme"), ("ann", "zenith")]
    ids = [park(gateway.session(user=user, tenant=tenant)) for user, tenant in owners]

    def listed(*words):
        rows = map(json.loads, run(*words, "--json").splitlines())
        return [(row["user"], row["tenant"]) for row in rows]

    assert "User       bo\nTenant     acme" in run("show", ids[1])
    for command in ("list", "grants"):
        assert listed(command, "--tenant", "acme") == owners[:2]
        assert listed("--user", "ann", command, "--tenant", "zenith") == owners[2:]
        assert listed(command, "--user", "Ann") == []
        reaches = [run("approve", id, "--grant", "1h") for id in ids if command == "list"]
        assert all("any session of the user" in reach for reach in reaches)
    assert "any session of the user bo in the tenant acme" in run("grants", "--user", "bo")
    assert "go with `list`" in run("--user", "ann", "show", ids[0], code=2)


@pytest.mark.slow
def test_the_inbox_prompts_only_for_the_user_that_it_is_given(gateway):
    other, _ = park(gateway.session(user="bo")), park(gateway.session(user="ann"))
    with Terminal(f"{INBOX} --user ann") as terminal:
        terminal.answer(r"\(1 of 1", "y")
        terminal.expect("Waiting for requests")
    assert [request.id for request in gateway.approvals.list()] == [other]
