import asyncio
import os
from datetime import timedelta

import anthropic
import pytest

from gateway import Answer, Gateway
from gateway.testing import (
    Clock,
    ScriptedApprover,
    ScriptedModel,
    assert_policy_passes,
    call,
    logged_calls,
)
from tests.support import policy

MODELS = {"anthropic": "claude-haiku-4-5", "openai": "gpt-5.4-mini"}


def refund(amount: float):
    """Pay money back."""
    return f"Refunded {amount:g}."


def shop(**top):
    rules = [{"id": "night", "deny": "now.getHours() >= 22"}, {"allow": "args.amount <= 100"}]
    entry = {"effect": "irreversible", "rules": rules, "spend": {"refunds": "args.amount"}}
    budgets = {"refunds": {"limit": 200, "per": "day"}, "model_usd": {"limit": 1, "per": "session"}}
    return policy({"refund": entry}, budgets=budgets, **top)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["anthropic", "openai", "openai-responses"])
def test_a_scripted_run_in_each_format(format, stream):
    sdk = format.partition("-")[0]
    model = ScriptedModel(
        ["One moment.", call("refund", amount=5), call("refund", amount=150)],
        lambda request: "退款了" if "Refunded 120." in str(request) else "No.",
    )
    approver = ScriptedApprover(Answer(True, args={"amount": 120}))
    with Clock("2027-01-04T09:00"), Gateway(shop(), tools=[refund], approver=approver) as gateway:
        options = {"model": MODELS[sdk], "format": format, "stream": stream}
        run = gateway.session().run(model.client(sdk), "Refund me.", **options)
        assert [one["args"]["amount"] for one in logged_calls(gateway)] == [5, 120]
    assert run.text == "退款了" and run.cost > 0 and model.finished and len(model.requests) == 2
    assert [request.args for request in approver.requests] == [{"amount": 150}]


def test_the_clock_reaches_async_runs_and_lets_go():
    def statuses():
        model = ScriptedModel([call("refund", amount=amount) for amount in (100, 99, 98)], "Done.")
        run = gateway.session().arun(model.client(is_async=True), "Go.", model=MODELS["anthropic"])
        return [result.status for result in asyncio.run(run).results]

    with Gateway(shop(), tools=[refund]) as gateway, Clock("2001-01-04T21:00") as clock:
        assert statuses() == ["ok", "ok", "over_budget"]
        clock.advance("90m")
        assert statuses() == ["denied"] * 3
        clock.advance(timedelta(hours=2))
        assert clock.now.day == 5 and statuses() == ["ok", "ok", "over_budget"]
    assert Clock().now.year > 2001


def test_scripts_that_run_out():
    with pytest.raises(anthropic.BadRequestError, match="no reply for request 1"):
        ScriptedModel().client().messages.create(model="m", max_tokens=1, messages=[])
    approver = ScriptedApprover(True)
    with Clock("2027-01-04"), Gateway(shop(), tools=[refund], approver=approver) as gateway:
        results = [gateway.session().call("refund", {"amount": n}) for n in (101, 5, 5)]
        session = gateway.session()
        results += [session.call("refund", {"amount": 6}) for _ in range(2)]
    assert [result.status for result in results] == ["ok", "ok", "ok", "ok", "rejected"]
    with pytest.raises(TypeError, match="True, False or an Answer"):
        ScriptedApprover([True])


def test_a_policys_tests_run_with_tools_from_code():
    case = {"call": "refund", "args": {"amount": 5}, "at": "2027-01-04", "expect": "allow"}
    assert_policy_passes(shop(tests=[case]), tools=[refund])
    with pytest.raises(AssertionError, match="No test reaches `night`"):
        assert_policy_passes(shop(tests=[case]), tools=[refund], every_rule=True)
    with pytest.raises(AssertionError, match="Expected ask, but got allow"):
        assert_policy_passes(shop(tests=[case | {"expect": "ask"}]), tools=[refund])


def test_a_false_clock_keeps_away_from_the_users_own_store(tmp_path, monkeypatch):
    monkeypatch.delenv("GATEWAY_STORE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for _ in range(2):
        with Clock("2027-01-04T09:00"), Gateway(shop(), tools=[refund]) as gateway:
            assert gateway.session().call("refund", {"amount": 5}).ok
            assert len(logged_calls(gateway)) == 1
    assert not list(tmp_path.iterdir()) and "GATEWAY_STORE" not in os.environ


@pytest.mark.parametrize("start", ["2001-01-04", "2201-01-04"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_approver_is_heard_whatever_the_clock_says(start, is_async):
    async def async_approver(request):
        return True

    approver = async_approver if is_async else ScriptedApprover(True)
    policy = {"version": 1, "name": "shop", "tools": {"refund": {"effect": "irreversible"}}}
    policy["defaults"] = {"sandbox": "none"}
    with Clock(start), Gateway(policy, tools=[refund], approver=approver) as gateway:
        assert gateway.session().call("refund", {"amount": 5}).ok
