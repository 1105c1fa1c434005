import asyncio
from decimal import Decimal

import pytest
from agents import (
    AgentHooks,
    FunctionTool,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolOutputImage,
    ToolSearchTool,
    WebSearchTool,
    function_tool,
    handoff,
    tool_namespace,
)
from agents.mcp import MCPServer
from mcp.types import CallToolResult, TextContent, Tool

from gateway import GatewayError, LimitReached, PolicyError
from tests.adapters.loopback import calls, says
from tests.frameworks.agents_of import OpenAIAgents, openai_agent, told
from tests.frameworks.test_shared import PAY, PNG, READ, WRITE, Payment, look, pay, statuses
from tests.support import logged_calls, records


def run(agent, **options):
    return asyncio.run(Runner.run(agent, "Go.", **options))


def greet(context: RunContextWrapper[dict], greeting: str) -> str:
    return f"{greeting}, {context.context['user']}"


def test_a_tool_that_takes_the_context_must_say_sandbox_none(open_gateway, server):
    with pytest.raises(PolicyError, match=r"`context`.*sandbox: none"):
        OpenAIAgents(open_gateway({"greet": READ}, defaults={}).session(), server, [greet])
    server.play(calls(("greet", {"greeting": "Hi"}, "a")), says("Done."))
    agent = OpenAIAgents(open_gateway({"greet": READ}).session(), server, [greet]).agent
    run(agent, context={"user": "Ann"})
    assert told(server) == {"a": "Hi, Ann"}


@pytest.mark.slow
@pytest.mark.parametrize("link", [lambda agent: agent, handoff], ids=["agent", "handoff"])
def test_handoffs_are_guarded_round_a_circle_and_through_a_pause(link, open_gateway, server):
    desk, billing = openai_agent(server, [look], "desk"), openai_agent(server, [pay], "billing")
    desk.handoffs, billing.handoffs = [link(billing)], [link(desk)]
    server.play(
        calls(("transfer_to_billing", {})),
        calls(("pay", {"amount": 1})),
        calls(("transfer_to_desk", {})),
        calls(("look", {})),
        says("Done."),
    )
    session = open_gateway({"pay": PAY}).session()
    team = OpenAIAgents(session, server, [])
    team.agent = session.openai_agents(desk, wait=False).clone()
    assert team.run(decide=lambda args: True) == "Done."
    assert statuses() == [("look", "denied"), ("pay", "ok")]
    assert (team.pauses, len(records("model")), desk.hooks) == (1, 5, None)


@pytest.mark.parametrize("wait", [True, False])
def test_an_agent_as_a_tool_is_guarded_inside(wait, open_gateway, server):
    helper = openai_agent(server, [pay], "helper").as_tool("delegate", "Delegate.")
    gateway = open_gateway({"delegate": WRITE, "pay": PAY}, approver=lambda request: True)
    server.play(
        calls(("delegate", {"input": "Pay."}, "a")),
        calls(("pay", {"amount": 1}, "b")),
        says("It is paid."),
        says("Done."),
    )
    agent = OpenAIAgents(gateway.session(), server, [helper], wait=wait)
    assert agent.run(decide=lambda args: True) == "Done."
    assert told(server) == {"a": "It is paid.", "b": "Paid 1."}
    assert (statuses().count(("pay", "ok")), agent.pauses) == (1, 0 if wait else 1)


def test_always_approve_does_not_cover_a_repeat(open_gateway, server):
    server.play(*[calls(("pay", {"amount": n})) for n in (1, 2, 2)], says("Done."))
    agent = OpenAIAgents(open_gateway({"pay": PAY}).session(), server, [pay], wait=False).agent

    async def play():
        paused = await Runner.run(agent, "Go.")
        state = paused.to_state()
        state.approve(paused.interruptions[0], always_approve=True)
        await Runner.run(agent, state)

    asyncio.run(play())
    assert [call["status"] for call in logged_calls()] == ["ok", "ok", "pending"]


def test_a_raw_tools_failure_is_seen_and_an_agents_own_hooks_still_run(open_gateway, server):
    attempts, started = [], []

    async def invoke(context, arguments):
        attempts.append(arguments)
        if len(attempts) == 1:
            raise ConnectionError
        return ToolOutputImage(image_url=f"data:image/png;base64,{PNG}")

    class Hooks(AgentHooks):
        async def on_tool_start(self, context, agent, tool):
            started.append(tool.name)

        async def on_llm_start(self, *_):
            started.append("model")

    schema = {"type": "object", "properties": {"zoom": {"type": "integer"}}}
    agent = openai_agent(server, [FunctionTool("snap", "", schema, invoke)], hooks=Hooks())
    server.play(calls(("snap", {"zoom": "2"}, "a")), says("Done."))
    run(open_gateway({"snap": READ}).session().openai_agents(agent))
    assert (attempts, started) == (['{"zoom":2}'] * 2, ["model", "snap", "model"])
    assert told(server)["a"][1]["type"] == "input_image"


def test_a_tool_added_later_is_guarded_and_a_hosted_one_needs_listing(open_gateway, server):
    agent = open_gateway({"look": READ}).session().openai_agents(openai_agent(server, []))
    agent.tools.append(function_tool(look))
    server.play(calls(("look", {})), says("Done."))
    run(agent)
    assert statuses() == [("look", "ok")]
    searching = openai_agent(server, [WebSearchTool()])
    with pytest.raises(GatewayError, match=r"hosted: \[web_search\]"):
        open_gateway({}).session().openai_agents(openai_agent(server, [], handoffs=[searching]))
    guarded = open_gateway({}, hosted=["web_search"]).session().openai_agents(searching)
    assert run(guarded).final_output == "Done."


@pytest.mark.parametrize("metered", [False, True])
def test_the_runs_own_model_sets_the_price_and_is_charged_once(metered, open_gateway, server):
    session, client = open_gateway({}).session(), server.client("openai", is_async=True)
    model = OpenAIChatCompletionsModel("gpt-4o-mini", session.meter(client) if metered else client)
    run(session.openai_agents(openai_agent(server, [])), run_config=RunConfig(model=model))
    assert [Decimal(record["cost"]) for record in records("model")] == [Decimal("0.000027")]


def test_a_streamed_run_is_guarded(open_gateway, server):
    server.play(calls(("look", {}), ("pay", {"amount": 1})), says("Done."))
    agent = OpenAIAgents(open_gateway({"look": READ}).session(), server, [look, pay]).agent

    async def play():
        async for _ in Runner.run_streamed(agent, "Go.").stream_events():
            pass

    asyncio.run(play())
    assert (statuses(), len(records("model"))) == ([("look", "ok"), ("pay", "denied")], 2)


def test_namespaced_and_deferred_tools_pause_under_their_full_names(open_gateway, server):
    def shout() -> list:
        return [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]

    bank = tool_namespace(name="bank", description="Money.", tools=[function_tool(pay)])
    tools = [*bank, function_tool(shout, defer_loading=True), ToolSearchTool()]
    asked = [("a", "bank", "pay", '{"amount": 1}'), ("b", "shout", "shout", "{}")]
    keys = ("call_id", "namespace", "name", "arguments")
    output = [dict(zip(keys, call, strict=True), type="function_call") for call in asked]
    server.play(calls(fields={"output": output}), says("Done."))
    session = open_gateway({"bank.pay": PAY, "shout": PAY}).session()
    OpenAIAgents(session, server, tools, wait=False).run(decide=lambda args: True)
    assert told(server) == {"a": "Paid 1.", "b": "One\nTwo"}


def test_an_agent_that_a_function_runs_must_be_guarded_too(open_gateway, server):
    session, helper = open_gateway({"delegate": WRITE}).session(), openai_agent(server, [pay])

    async def delegate() -> str:
        return (await Runner.run(helper, "Pay.")).final_output

    agent = OpenAIAgents(session, server, [delegate])
    with pytest.raises(GatewayError, match="Guard it too"):
        agent.run()
    helper = session.openai_agents(helper)
    server.play(calls(("delegate", {})), calls(("pay", {"amount": 1})), says("Done."))
    agent.run()
    assert statuses() == [("delegate", "ok"), ("pay", "denied")]


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("ending", ["cut_short", "refused"])
def test_a_chat_reply_that_did_not_finish_runs_nothing(ending, streamed, open_gateway, server):
    client = server.client("openai", is_async=True)
    provider = OpenAIProvider(openai_client=client, use_responses=False)
    config = RunConfig(model="gpt-4o", model_provider=provider)
    server.play(calls(("pay", {"amount": 1}), ending=ending), says("Done."))
    agent = OpenAIAgents(open_gateway({"pay": WRITE}).session(), server, [pay]).agent

    async def play():
        async for _ in Runner.run_streamed(agent, "Go.", run_config=config).stream_events():
            pass

    asyncio.run(play() if streamed else Runner.run(agent, "Go.", run_config=config))
    assert (statuses(), len(records("model"))) == ([("pay", "denied")], 2)


def test_only_a_new_run_starts_the_counts_afresh(open_gateway, server):
    def remind(call):
        call.model_data.input = [*call.model_data.input, {"role": "user", "content": "Be brief."}]
        return call.model_data

    session = open_gateway({"look": READ}, limits={"steps": 2}).session()
    agent = OpenAIAgents(session, server, [look]).agent
    options = {
        "context": RunContextWrapper(None),
        "run_config": RunConfig(call_model_input_filter=remind),
    }
    server.play(calls(("look", {})), says("Done."), calls(("look", {})))
    run(agent, **options)
    with pytest.raises(LimitReached, match="2 steps"):
        run(agent, **options)
    assert statuses() == [("look", "ok")] * 3


def test_a_tool_with_an_output_type_can_be_denied(open_gateway, server):
    @function_tool(output_type=Payment)
    def quote() -> Payment:
        return Payment(cents=1)

    server.play(calls(("quote", {}, "a")), says("Done."))
    session = open_gateway({"quote": READ | {"rules": [{"deny": "true"}]}}).session()
    OpenAIAgents(session, server, [quote]).run()
    assert "Denied" in told(server)["a"]


def test_an_mcp_tools_error_is_recorded_as_one(open_gateway, server):
    class Files(MCPServer):
        name = "files"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            schema = {"type": "object", "properties": {"path": {"type": "string"}}}
            return [Tool(name="read", input_schema=schema)]

        async def call_tool(self, name, arguments, **_):
            missing = arguments["path"] == "b"
            text = TextContent(type="text", text="No such file." if missing else "Hello.")
            return CallToolResult(content=[text], is_error=missing)

    server.play(calls(*[("read", {"path": id}, id) for id in "ab"]), says("Done."))
    agent = openai_agent(server, [], mcp_servers=[Files()])
    run(open_gateway({"read": READ}).session().openai_agents(agent))
    assert statuses() == [("read", "error"), ("read", "ok")]
    assert told(server)["a"] == "Hello." and "No such file." in told(server)["b"]


@pytest.mark.parametrize(("functions", "status"), [([pay], "unknown"), ([], "ok")])
def test_an_unguarded_agent_with_tools_does_not_run_inside_a_tool(
    functions, status, open_gateway, server
):
    async def delegate(context: RunContextWrapper) -> str:
        return (await Runner.run(context.context, "Pay.")).final_output

    server.play(calls(("delegate", {}, "a")), says("Done."))
    agent = OpenAIAgents(open_gateway({"delegate": WRITE}).session(), server, [delegate]).agent
    run(agent, context=openai_agent(server, functions))
    assert statuses() == [("delegate", status)]
    assert ("Guard it too" in told(server)["a"]) == bool(functions)


@pytest.mark.parametrize("behavior", ["stop_on_first_tool", {"stop_at_tool_names": ["pay"]}])
def test_a_denial_is_never_the_final_output(behavior, open_gateway, server):
    session = open_gateway({"pay": WRITE | {"rules": [{"deny": "args.amount > 9"}]}}).session()
    server.play(*[calls(("pay", {"amount": n})) for n in (10, 9)], says("Done."))
    agent = openai_agent(server, [pay], tool_use_behavior=behavior)
    assert run(session.openai_agents(agent)).final_output == "Paid 9."
