import pytest
from anthropic import beta_tool

from gateway import GatewayError, Pending
from tests.adapters.loopback import calls, history_fault, says
from tests.frameworks.agents_of import ToolRunner, offered, told
from tests.frameworks.test_shared import PAY, READ, WRITE, look, pay, statuses


def test_asking_for_the_results_early_does_not_run_them_twice(open_gateway, server):
    server.play(calls(("pay", {"amount": 1})), says("Done."))
    runner = ToolRunner(open_gateway({"pay": WRITE}).session(), server, [pay]).start()
    for message in runner:
        if results := runner.generate_tool_call_response():
            runner.append_messages(message, results)
    assert statuses() == [("pay", "ok")] and list(told(server).values()) == ["Paid 1."]


def test_eager_mode_runs_nothing_from_a_refused_turn(open_gateway, server):
    server.play(calls(("pay", {"amount": 1}), ("pay", {"amount": 2}), ending="refused"))
    session = open_gateway({"pay": WRITE}).session()
    ToolRunner(session, server, [pay], stream=True, run_tools_eagerly=True).start().until_done()
    assert ("pay", "ok") not in statuses()


def test_tools_added_and_removed_later_are_guarded(open_gateway, server):
    server.play(calls(("look", {})), calls(("pay", {"amount": 1}), ("look", {})), says("Done."))
    runner = ToolRunner(
        open_gateway({"look": READ, "pay": WRITE}).session(), server, [look]
    ).start()
    next(runner)
    runner.generate_tool_call_response()
    runner.add_tools(beta_tool(pay))
    runner.remove_tools("look")
    runner.until_done()
    assert statuses() == [("look", "denied"), ("look", "ok"), ("pay", "ok")]


def test_with_no_tools_given_it_offers_the_sessions_and_can_pause(open_gateway, server):
    gateway = open_gateway({"pay": PAY}, tools=[pay])
    session = gateway.session()
    server.play(calls(("pay", {"amount": 1})))
    with pytest.raises(Pending) as pause:
        ToolRunner(session, server, [], tools=None, wait=False).run()
    gateway.approvals.approve(pause.value.ids[0])
    assert history_fault(session.handle(pause.value.response)) is None
    assert (list(offered(server)), statuses()) == (["pay"], [("pay", "ok")])


def test_a_hosted_tool_needs_listing(open_gateway, server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    with pytest.raises(GatewayError, match=r"hosted: \[web_search\]"):
        ToolRunner(open_gateway({}).session(), server, [], tools=[search]).run()
    assert server.requests == []
