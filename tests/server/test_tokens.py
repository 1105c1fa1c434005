import json
import time

import pytest
from typer.testing import CliRunner

from gateway.base.errors import StoreError
from gateway.cli.app import app
from tests.server.office import POLICY, answer, ask_to_pay, call, changed
from tests.support import eventually, records


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.yaml").write_text(json.dumps(POLICY))
    return lambda words: CliRunner().invoke(app, f"tokens {words}")


@pytest.mark.both_stores
def test_a_token_is_made_listed_and_revoked_on_every_node(tokens, start):
    terms = "--as clerk --scope notes --context user=ana --may trust,turns --expires 2d"
    secret = tokens(f"create p.yaml --agent bot {terms}").stdout.strip()
    clients = [start().client(secret) for _ in range(2)]
    assert [call(client, "sign").json()["value"] for client in clients] == ["ana", "ana"]
    listed = json.loads(tokens("list p.yaml --json").stdout)
    assert listed == clients[0].get("/v1/me").json()
    assert "as clerk; scopes notes; context user; may trust, turns" in tokens("list").stdout

    assert tokens("revoke bot").exit_code == 0
    assert [call(client, "look").status_code for client in clients] == [401, 401]
    assert "no tokens" in tokens("list").stdout
    noted = [(one["event"], one["token"], one["context"]) for one in records("token")]
    assert noted == [(event, listed["id"], ["user"]) for event in ("created", "revoked")]


@pytest.mark.both_stores
def test_revoking_an_approver_voids_their_grants_and_unused_approvals(tokens, start, office):
    node = start(changed("note", rules=[{"ask": "true"}], approval={"required": 2}))
    agent = node.client_as(principal="clerk")
    ana, bo = node.client_as("approver", "Ana"), node.client_as("approver", "Bo")
    answer(ana, granted := ask_to_pay(agent, 1), grant=600, free=["amount"])
    answer(ana, half := call(agent, "note", {"text": "a"}).json()["id"])
    assert "3 in all" in tokens("revoke Ana").stdout
    assert agent.get(f"/v1/calls/{granted}").status_code == 202
    ask_to_pay(agent, 2)
    assert (answer(bo, half).json(), office.done) == ({"needed": 1}, [])


def test_a_token_is_revoked_by_its_id_or_itself_but_never_by_a_guess(tokens):
    one, two = (json.loads(tokens("create p.yaml --auditor Bo --json").stdout) for _ in range(2))
    assert "Give one id" in tokens("revoke Bo").stderr
    assert one["id"] in tokens(f"revoke {one['id'][-8:]}").stdout
    assert two["id"] in tokens(f"revoke {two['token']}").stdout
    again = tokens(f"revoke {two['token']}")
    assert again.exit_code == 2 and two["token"] not in again.output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Say whose it is"),
        ("--agent a --approver b", "Say whose it is"),
        ("--approver ' '", "printable"),
        ("--approver b --may trust", "for agents"),
        ("--auditor b --may users", "for agents"),
        ("--agent clerk --user ''", "--user must be printable"),
        ("--agent a", "--as: clerk, guest"),
        ("--agent a --as clark", "clerk"),
        ("--agent guest --scope money", "no scope 'money'"),
        ("--agent clerk --may approve", "sessions, context"),
        ("--agent clerk --expires 30", "needs a unit"),
    ],
)
def test_a_misuse_is_told_the_cause(tokens, words, cause):
    done = tokens(f"create p.yaml {words}")
    assert (done.exit_code, done.stdout) == (2, "") and cause in done.stderr


def test_no_secret_is_stored_even_if_an_agent_sends_it_as_data(node, store_path):
    secret = node.token(context={"user": "a-private-name"})
    agent = node.client(secret)
    call(agent, "look", {"text": f"mine is {secret}"}, key=secret), call(agent, secret)
    stored = b"".join(path.read_bytes() for path in store_path.parent.glob("*") if path.is_file())
    assert b"mine is" in stored
    assert secret[4:44].encode() not in stored and b"a-private-name" not in stored


def test_writing_to_the_table_gains_nothing(node):
    tokens, store = node.service.tokens, node.service.store
    lapsed, agent = node.token(lifetime=0.001), node.token()
    node.token("approver")
    time.sleep(0.002)
    with store.transaction():
        store.database.change("UPDATE tokens SET expires = NULL")
    assert tokens.find(lapsed) is None
    with store.transaction():
        store.database.change(
            "UPDATE tokens SET sealed = (SELECT sealed FROM tokens ORDER BY id DESC LIMIT 1)"
        )
    with pytest.raises(StoreError, match="altered"):
        tokens.find(agent)


@pytest.mark.both_stores
def test_sign_ins_are_few_and_die_with_their_token(node):
    tokens = node.service.tokens
    parent = tokens.find(secret := node.token("approver", "Ana", lifetime=3600))
    made = [tokens.sign_in(parent, 7200) for _ in range(22)]
    assert [tokens.find(one) for one, _ in made] == [None, None, *(child for _, child in made[2:])]
    assert made[-1][1].expires == parent.expires and tokens.all() == [parent]
    assert node.client(made[-1][0]).get("/v1/me").status_code == 401
    tokens.sign_out(made[2][1])
    brief, _ = tokens.sign_in(parent, 0.01)
    eventually(lambda: tokens.find(brief) is None)
    assert tokens.find(made[2][0]) is None and tokens.find(made[3][0])
    node.revoke(secret)
    late, _ = tokens.sign_in(parent, 60)
    assert tokens.find(made[3][0]) is None and tokens.find(late) is None
