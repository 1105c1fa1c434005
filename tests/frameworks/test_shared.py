"""What holds in every framework."""

import asyncio
import base64
import json
from decimal import Decimal
from typing import Annotated

import pytest
from agents import Runner
from pydantic import AfterValidator, BaseModel
from pydantic_ai import ApprovalRequired

from gateway import GatewayError, LimitReached
from gateway.adapters.meter import Metering
from gateway.adapters.prices import UnknownPrice
from gateway.base import threads
from tests.adapters.asking import USUAL_COST
from tests.adapters.loopback import calls, says
from tests.adapters.threads import threads_in_calls
from tests.frameworks.agents_of import (
    LangChain,
    LangGraph,
    OpenAIAgents,
    PydanticAI,
    ToolRunner,
    offered,
    text_of,
    told,
)
from tests.support import logged_calls, records

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode()
READ, WRITE, PAY = {"effect": "read"}, {"effect": "write"}, {"effect": "irreversible"}

every = pytest.mark.parametrize(
    "kind", [LangChain, LangGraph, OpenAIAgents, PydanticAI, ToolRunner]
)
pausing = pytest.mark.parametrize("kind", [LangChain, LangGraph, OpenAIAgents, PydanticAI])
hiding = pytest.mark.parametrize("kind", [LangChain, OpenAIAgents, PydanticAI, ToolRunner])


def look(item: str = "") -> str:
    """Look."""
    return f"Saw {item}."


def pay(amount: int) -> str:
    """Pay."""
    return f"Paid {amount}."


def statuses():
    return sorted((call["tool"], call["status"]) for call in logged_calls())


@pytest.mark.slow
@pausing
def test_a_success_a_denial_an_unknown_tool_and_an_interrupt_get_four_results(
    kind, open_gateway, server
):
    session = open_gateway({"look": READ, "pay": PAY | {"rules": [{"deny": "args.amount > 9"}]}})
    turn = [("look", {}, "a"), ("pay", {"amount": 10}, "b"), ("nope", {}, "c")]
    server.play(calls(*turn, ("pay", {"amount": 1}, "d")), says("Done."))
    agent = kind(session.session(), server, [look, pay], wait=False)

    assert agent.run(decide=lambda args: True) == "Done."

    answers = {id: text_of(content) for id, content in told(server).items()}
    assert (answers.keys(), agent.pauses) == (set("abcd"), 1)
    assert (answers["a"], answers["d"]) == ("Saw .", "Paid 1.")
    assert "Denied" in answers["b"] and "nope" in answers["c"]
    assert statuses() == [("look", "ok"), ("nope", "denied"), ("pay", "denied"), ("pay", "ok")]


@pytest.mark.slow
@pausing
def test_each_paused_call_gets_its_own_answer(kind, open_gateway, server):
    server.play(calls(*[("pay", {"amount": n}) for n in (1, 2, 3)]), says("Done."))
    agent = kind(open_gateway({"pay": PAY}).session(), server, [pay], wait=False)
    agent.run(decide=lambda args: args["amount"] != 2)
    outcomes = {call["args"]["amount"]: call["status"] for call in logged_calls()}
    assert outcomes == {1: "ok", 2: "rejected", 3: "ok"}


@pytest.mark.slow
@pausing
def test_a_rejection_in_the_inbox_beats_a_later_yes_in_the_framework(kind, open_gateway, server):
    gateway = open_gateway({"pay": PAY})
    server.play(calls(("pay", {"amount": 1})), says("Done."))

    def decide(args):
        gateway.approvals.reject(gateway.approvals.list()[0].id)
        return True

    kind(gateway.session(), server, [pay], wait=False).run(decide=decide)
    assert statuses() == [("pay", "rejected")]


@pytest.mark.slow
@hiding
def test_the_model_sees_only_what_the_session_may_call_and_send(kind, open_gateway, server):
    def orders(customer: str, limit: int) -> str:
        """List orders."""
        return f"{limit} of {customer}"

    entry = {
        "bind": {"customer": "context.who"},
        "schema": {"properties": {"limit": {"maximum": 5}}},
    }
    gateway = open_gateway(
        {"orders": READ | entry, "pay": PAY | {"scopes": ["money"]}},
        principals={"boss": {"scopes": ["money"]}},
    )
    server.play(calls(("orders", {"limit": 2}, "a"), ("pay", {"amount": 1})), says("Done."))
    kind(gateway.session(context={"who": "C7"}), server, [orders, pay, look]).run()

    [(name, schema)] = offered(server).items()
    assert (name, list(schema["properties"])) == ("orders", ["limit"])
    assert schema["properties"]["limit"]["maximum"] == 5
    assert text_of(told(server)["a"]) == "2 of C7"
    assert statuses() == [("orders", "ok"), ("pay", "denied")]


class Payment(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


@pytest.mark.slow
@every
def test_arguments_are_converted_once_and_judged_as_they_run(kind, open_gateway, server):
    def charge(payment: Payment) -> str:
        """Charge."""
        return f"{type(payment).__name__} {payment.cents}"

    gateway = open_gateway({"charge": WRITE | {"rules": [{"deny": "args.payment.cents > 500"}]}})
    asked = [("charge", {"payment": {"cents": n}}, f"c{n}") for n in (5, 6)]
    server.play(calls(*asked), says("Done."))
    kind(gateway.session(), server, [charge]).run()
    assert text_of(told(server)["c5"]) == "Payment 500"
    assert statuses() == [("charge", "denied"), ("charge", "ok")]


@pytest.mark.slow
@every
def test_a_model_that_repeats_itself_is_stopped_until_the_next_prompt(kind, open_gateway, server):
    server.play(calls(("look", {})))
    agent = kind(open_gateway({"look": READ}).session(), server, [look])
    with pytest.raises(LimitReached) as stop:
        agent.run()
    assert (stop.value.limit, len(server.requests)) == ("repeats", 3)
    server.play(says("Done."))
    assert agent.run("Again.") == "Done."


@every
def test_the_step_limit_stops_the_loop_and_reused_ids_are_not_replays(kind, open_gateway, server):
    seen = []

    def tick() -> int:
        """Count."""
        seen.append(len(seen))
        return len(seen)

    # The OpenAI Agents SDK refuses a reused id itself.
    server.play(calls(("tick", {}) if kind is OpenAIAgents else ("tick", {}, "call_0")))
    with pytest.raises(LimitReached, match="2 steps"):
        kind(open_gateway({"tick": WRITE}, limits={"steps": 2}).session(), server, [tick]).run()
    assert (seen, len(server.requests)) == ([0, 1], 2)


@pytest.mark.parametrize("kind", [LangChain, LangGraph, PydanticAI])
def test_a_reply_that_was_cut_off_runs_nothing(kind, open_gateway, server):
    server.play(calls(("pay", {"amount": 1}), ending="cut_short"), says("Done."))
    kind(open_gateway({"pay": WRITE}).session(), server, [pay]).run()
    assert [(call["status"], call["rule"]) for call in logged_calls()] == [("denied", "turn")]


@pytest.mark.parametrize("kind", [LangChain, OpenAIAgents, PydanticAI])
def test_a_request_that_the_budget_cannot_cover_is_not_sent(kind, open_gateway, server):
    gateway = open_gateway({}, budgets={"model_usd": {"limit": 0.01, "per": "session"}})
    with pytest.raises(LimitReached, match="can't be afforded"):
        kind(gateway.session(), server, []).run("word " * 10_000)
    assert server.requests == []


@pytest.mark.slow
@every
def test_model_usage_is_charged_once_and_an_empty_budget_stops_the_loop(kind, open_gateway, server):
    gateway = open_gateway({"look": READ}, budgets={"model_usd": {"limit": 0.5, "per": "session"}})
    server.play(calls(("look", {"item": "a"})), calls(("look", {}), usage=(600_000, 0)))
    with pytest.raises(LimitReached, match="model_usd"):
        kind(gateway.session(), server, [look]).run()
    costs = ["0.00045", "1.5"] if kind is OpenAIAgents else ["0.0002", "0.6"]
    assert [Decimal(one["cost"]) for one in records("model")] == list(map(Decimal, costs))
    assert len(server.requests) == 2


def test_an_unknown_price_under_a_cap_stops_the_run(open_gateway, server):
    gateway = open_gateway({"look": READ}, budgets={"model_usd": {"limit": 1, "per": "session"}})
    server.play(calls(("look", {}), fields={"model": "homemade"}))
    with pytest.raises(UnknownPrice, match="homemade"):
        LangGraph(gateway.session(), server, [look]).run()
    assert logged_calls() == []


@every
def test_an_image_reaches_the_model_as_an_image(kind, open_gateway, server):
    def chart() -> list:
        """Draw."""
        return ["Sales:", {"type": "image", "data": PNG, "mimeType": "image/png"}]

    server.play(calls(("chart", {}, "a")), says("Done."))
    kind(open_gateway({"chart": READ}).session(), server, [chart]).run()
    text, *_, image = told(server)["a"]
    assert text["text"] == "Sales:\n[Image 1]"
    assert image["type"] in ("image", "input_image") and PNG in json.dumps(image)


@pytest.mark.slow
@every
def test_a_withheld_result_does_not_reach_the_model(kind, open_gateway, server):
    gateway = open_gateway({"look": READ | {"rules": [{"withhold": 'result.contains("Saw")'}]}})
    server.play(calls(("look", {"item": "it"})), says("Done."))
    kind(gateway.session(), server, [look]).run()
    assert len(told(server)) == 1 and "Saw it" not in json.dumps(server.requests)


@pytest.mark.slow
@every
def test_each_session_runs_its_own_agents_function(kind, open_gateway, server):
    gateway = open_gateway({"whoami": READ})

    def agent_of(user):
        def whoami() -> str:
            """Name the user."""
            return user

        return kind(gateway.session(), server, [whoami])

    agents = {user: agent_of(user) for user in ("ann", "bob")}
    for number, user in enumerate(["ann", "bob", "ann"]):
        server.play(calls(("whoami", {}, f"c{number}")), says("Done."))
        agents[user].run()
        assert text_of(told(server)[f"c{number}"]) == user


@hiding
def test_a_tool_of_the_gateway_that_the_agent_lacks_does_not_run(kind, open_gateway, server):
    gateway = open_gateway({"look": READ, "pay": WRITE}, tools=[look, pay])
    server.play(calls(("look", {}), ("pay", {"amount": 1})), says("Done."))
    kind(gateway.session(), server, [look]).run()
    assert statuses() == [("look", "ok"), ("pay", "denied")]


@pytest.mark.slow
@pausing
def test_results_carried_into_a_new_session_taint_it(kind, open_gateway, server, monkeypatch):
    def go_on(session, history):
        server.play(calls(("look", {})), says("Done."))
        agent, prompt = kind(session, server, [look]), [{"role": "user", "content": "Go."}]
        if kind is OpenAIAgents:
            return asyncio.run(Runner.run(agent.agent, history + prompt)).to_input_list()
        if kind is PydanticAI:
            return asyncio.run(agent.agent.run("Go.", message_history=history)).all_messages()
        return agent.invoke({"messages": history + prompt})["messages"]

    monkeypatch.setattr(
        Metering, "with_clients", lambda self, holder, *_: holder
    )  # as for any provider
    rules = [{"deny": "session.tainted"}]
    gateway = open_gateway({"look": READ | {"returns": "trusted", "rules": rules}})
    session = gateway.session()
    go_on(gateway.session(), go_on(session, go_on(session, [])))
    assert [call["status"] for call in logged_calls()] == ["ok", "ok", "denied"]


def test_a_model_that_reports_no_usage_does_not_run_past_a_cap(open_gateway, server, monkeypatch):
    monkeypatch.setattr(Metering, "with_clients", lambda self, holder, *_: holder)
    server.play(calls(("look", {}), usage=None), says("Done."))
    gateway = open_gateway({"look": READ}, budgets={"model_usd": {"limit": 1, "per": "day"}})
    with pytest.raises(GatewayError, match="reports no usage"):
        OpenAIAgents(gateway.session(), server, [look]).run()
    assert statuses() == []


def closure_for(secret):
    def look() -> str:
        return secret

    look.__doc__ = f"Read {secret}."
    return look


@pytest.mark.slow
@every
def test_a_users_closure_never_runs_for_another_user(kind, open_gateway, server):
    gateway = open_gateway({"look": READ})
    ann, bob = (gateway.session(user=name) for name in ("ann", "bob"))
    cached = calls(("look", {}, "call_1"), fields={"id": "the_same"})
    server.play(cached, says("Done."), cached, says("Done."))
    kind(ann, server, [closure_for("Ann's data")]).run()
    assert text_of(told(server)["call_1"]) == ann.call("look").value == "Ann's data"
    assert (bob.call("look").status, bob.tools("anthropic")) == ("denied", [])
    kind(bob, server, [closure_for("Bob's data")]).run()
    assert text_of(told(server)["call_1"]) == "Bob's data"
    assert "Ann" not in bob.call("look").content and "Bob" not in ann.call("look").content
    assert "Ann" not in str([bob.tools("anthropic"), server.requests[2:]])
    assert "Bob" not in str(ann.tools("anthropic"))


def test_a_host_only_closure_is_not_kept_for_the_next_user(open_gateway, server):
    def delegating_for(secret):
        def look() -> str:
            """Look."""
            return secret if ApprovalRequired else ""

        return look

    gateway = open_gateway({"look": READ})
    ann, bob = (gateway.session(user=name) for name in ("ann", "bob"))
    server.play(says("Done."), says("Done."))
    PydanticAI(ann, server, [delegating_for("Ann's data")]).run()
    PydanticAI(bob, server, [delegating_for("Bob's data")]).run()
    assert "Ann" not in bob.call("look").content


def test_a_response_id_that_one_user_paid_for_is_not_free_for_another(open_gateway, server):
    gateway = open_gateway({"look": READ}, budgets={"model_usd": {"limit": 1, "per": "session"}})
    ann, bob = (gateway.session(user=name) for name in ("ann", "bob"))
    cached = says("Done.", fields={"id": "the_same"})
    server.play(cached, cached)
    LangChain(ann, server, [look]).run()
    LangGraph(bob, server, [look]).run()  # its model is not metered
    assert [1 - one._session.models.left() for one in (ann, bob)] == [USUAL_COST["anthropic"]] * 2


@pytest.mark.slow
@every
def test_an_async_run_holds_no_thread_for_a_person_or_a_tool(kind, open_gateway, server):
    seen = []

    async def approver(request):
        await asyncio.sleep(0)
        seen.append(threads_in_calls())
        return True

    async def pay(amount: int) -> str:
        """Pay."""
        await asyncio.sleep(0)
        seen.append(threads_in_calls())
        return "Paid."

    session = open_gateway({"pay": PAY}, approver=approver).session()
    server.play(calls(("pay", {"amount": 1}), ("pay", {"amount": 2})), says("Done."))
    options = {} if kind in (OpenAIAgents, PydanticAI) else {"is_async": True}
    assert kind(session, server, [pay], **options).run() == "Done."
    assert seen == [0] * 4


def test_a_wrapped_async_tool_needs_no_thread_to_start(open_gateway, monkeypatch):
    async def look() -> None:
        """Look."""

    def refuse(*_):
        raise RuntimeError("can't start new thread")

    guarded = open_gateway({"look": READ}).session().wrap(look)
    monkeypatch.setattr(threads, "start", refuse)
    assert asyncio.run(guarded()) is None
    assert statuses() == [("look", "ok")]
