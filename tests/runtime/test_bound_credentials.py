"""A credential that `bind` fills in reaches the tool, and no model, person or record."""

import json
from typing import Any

import pytest

from gateway import Gateway, PolicyError, Tool
from tests.support import records

SECRET = "plum-and-pear-42"  # nothing in its look says that it is a secret
received = []


def work(x: Any, text: str = "") -> Any:
    received.append(x)
    if text == "raise":
        raise ValueError(f"404 for /w?q={x} ({SECRET})")
    return [x, text]


def start(expression, name="x", functions=(), budgets=(), **entry):
    def named(**arguments):
        return work(arguments[name], arguments.get("text", ""))

    schema = {"type": "object", "properties": {name: {}, "text": {"type": "string"}}}
    entry = {"effect": "read", "sandbox": "none", "bind": {name: expression}} | entry
    policy = {"version": 1, "name": "p", "budgets": dict(budgets), "tools": {"work": entry}}
    tool = Tool({"name": "work", "input_schema": schema}, named)
    received.clear()
    return Gateway(policy, tools=[tool], functions=functions)


def assert_hidden(*shown):
    assert SECRET not in json.dumps([records(), *shown], default=repr)


@pytest.mark.parametrize(
    ("name", "expression", "context"),
    [
        ("key", "context.k", {"k": SECRET}),
        ("auth", '"Bearer " + context.t', {"t": SECRET}),
        ("auth", "context.t", {"t": f"Bearer {SECRET}"}),
        ("dsn", "context.db", {"db": f"postgres://app:{SECRET}@db/shop"}),
        ("headers", '{"X-Shop": context.t, "n": 1}', {"t": SECRET}),
        ("user", "context.me", {"me": {"id": 7, "keys": [{"k": SECRET}]}}),
        ("account", "context.api_key", {"api_key": SECRET}),
        ("session_id", "context.session_id", {"session_id": SECRET}),
        ("x", "context.key_for_user", {"key_for_user": SECRET}),
        ("x", "context.oauthTokensOwner", {"oauthTokensOwner": SECRET}),
        ("account", "context.api_key_id", {"api_key_id": SECRET}),
        ("password_of_user", "context.k", {"k": SECRET}),
    ],
)
def test_a_credential_reaches_only_the_tool(name, expression, context, call):
    with start(expression, name) as gateway:
        session = gateway.session(context=context)
        results = [call(session, "work", {"text": text}) for text in ("return", "raise")]
    assert [result.status for result in results] == ["ok", "error"]
    assert SECRET in json.dumps(received[0])
    assert all("[masked]" in result.content for result in results)
    assert_hidden(results)


@pytest.mark.parametrize(
    ("name", "expression", "context", "value"),
    [
        ("customer_id", "context.c", {"c": "cus_0123456789"}, "cus_0123456789"),
        ("x", "context.customerId", {"customerId": "cus_0123456789"}, "cus_0123456789"),
        ("x", "context.me.id", {"me": {"id": "u-0123456789", "k": SECRET}}, "u-0123456789"),
        ("x", "context.author_id", {"author_id": "u-0123456789"}, "u-0123456789"),
        ("x", "context.me", {"me": "ann@example.com"}, "ann@example.com"),
        ("x", "context.p", {"p": 123456789}, 123456789),
        ("x", "context.p", {"p": "gold"}, "gold"),
        ("x", "session.tenant", {}, "acme-holdings"),
        ("x", '"data/" + session.tenant', {}, "data/acme-holdings"),
    ],
)
def test_an_identifier_stays_readable(name, expression, context, value):
    with start(expression, name) as gateway:
        result = gateway.session(tenant="acme-holdings", context=context).call("work", {})
    assert result.value == [value, ""]
    assert records()[-2]["args"] == {name: value}


def test_the_policy_can_say_otherwise():
    with start("context.r", reveal=["x"]) as gateway:
        assert gateway.session(context={"r": "eu-west-1"}).call("work", {}).value[0] == "eu-west-1"
    with start("context.pin", redact=["x"]) as gateway:
        assert gateway.session(context={"pin": 1234}).call("work", {}).value[0] == "[masked]"
    with pytest.raises(PolicyError, match="not a bound argument"):
        start("context.r", reveal=["text"])


def test_approvers_see_a_mask_and_grants_compare_the_real_value():
    with start("context.k", effect="irreversible") as gateway:
        mine = gateway.session(user="u", context={"k": SECRET})
        id = mine.call("work", {"text": "a"}, wait=False).id
        (request,) = gateway.approvals.list()
        assert request.args == {"x": "[masked]", "text": "a"}
        gateway.approvals.approve(id, grant=3600, free=["text"])
        assert mine.resume(id).ok and mine.call("work", {"text": "b"}, wait=False).ok
        assert gateway.approvals.grants()[0].pinned == {"x": "[masked]"}

        other = gateway.session(user="u", context={"k": "another-credential"})
        assert other.call("work", {"text": "c"}, wait=False).status == "pending"
    assert received == [SECRET, SECRET]
    assert_hidden(request)


def test_an_edit_keeps_the_real_value():
    with start("context.k", effect="irreversible") as gateway:
        session = gateway.session(context={"k": SECRET})
        id = session.call("work", {"text": "a"}, wait=False).id
        gateway.approvals.approve(id, args=gateway.approvals.get(id).args | {"text": "b"})
        assert session.resume(id).value == ["[masked]", "b"]
        gateway.approvals.reject(session.call("work", {}, wait=False).id, f"Not {SECRET}.")
    assert received == [SECRET]
    assert_hidden()


def fussy(text: str) -> bool:
    raise ValueError(f"{text} is no good")


@pytest.mark.parametrize(
    ("expression", "entry"),
    [
        ("context.k", {"rules": [{"deny": "fussy(args.x)"}]}),
        ("context.k", {"rules": [{"deny": "inside('~' + args.x, 'a')"}]}),
        ("inside('~' + context.k, 'a')", {}),
    ],
)
def test_a_refusal_does_not_repeat_it(expression, entry, capfd):
    with start(expression, functions=[fussy], **entry) as gateway:
        session = gateway.session(context={"k": SECRET})
        decision, result = session.check("work", {}), session.call("work", {})
    assert (decision.verdict, result.status) == ("deny", "denied")
    assert_hidden(decision, result, capfd.readouterr())


def test_a_budget_that_it_splits_does_not_show_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_STORE", str(tmp_path / "g.db"))
    budgets = {"b": {"limit": 5, "per": "day", "by": "args.x"}}
    with start("context.k", budgets=budgets, spend={"b": 1}) as gateway:
        assert gateway.session(context={"k": SECRET}).call("work", {}).ok
    stored = [path.read_bytes() for path in tmp_path.rglob("*.db*") if path.is_file()]
    assert stored and not any(SECRET.encode() in content for content in stored)


@pytest.mark.slow
def test_output_and_denials_in_the_sandbox_do_not_show_it(tmp_path, capfd):
    def noisy(key: str) -> str:
        print("using", key)
        with open(tmp_path / key, "w") as file:
            return file.name

    entry = {"effect": "read", "bind": {"key": "context.k"}}
    with Gateway({"version": 1, "name": "p", "tools": {"noisy": entry}}, tools=[noisy]) as gateway:
        result = gateway.session(context={"k": SECRET}).call("noisy", {})
    assert records()[-1]["output"] == "using [masked]\n" and "does not allow" in result.content
    assert_hidden(result, capfd.readouterr())
