import asyncio
import base64
from dataclasses import dataclass

import pytest
from pydantic_ai import (
    AbstractToolset,
    BinaryContent,
    FunctionToolset,
    ModelRequest,
    ModelRetry,
    RunContext,
    ToolApproved,
    ToolDefinition,
    ToolReturn,
    ToolsetTool,
    UserPromptPart,
    WebSearchTool,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, NativeTool
from pydantic_core import SchemaValidator, core_schema

from gateway import GatewayError, PolicyError
from tests.adapters.loopback import calls, says
from tests.frameworks.agents_of import PydanticAI, pydantic_agent, text_of, told
from tests.frameworks.test_shared import PAY, PNG, READ, WRITE, look, pay, statuses
from tests.support import logged_calls, records


async def greet(ctx: RunContext[str], greeting: str) -> str:
    if greeting == "Yo":
        raise ModelRetry("Be polite.")
    return f"{greeting}, {ctx.deps}"


def test_a_tool_that_takes_the_context_must_say_sandbox_none(open_gateway, server):
    agent = pydantic_agent(server, [greet], deps_type=str)

    def run(**top):
        capability = open_gateway({"greet": READ}, **top).session().pydantic_ai()
        asyncio.run(agent.run("Go.", deps="Ann", capabilities=[capability]))

    with pytest.raises(PolicyError, match=r"`ctx`.*sandbox: none"):
        run(defaults={})
    asked = [("greet", {"greeting": word}, word) for word in ("Hi", "Yo")]
    server.play(calls(*asked), says("Done."))
    run()
    assert list(map(text_of, told(server).values())) == ["Hi, Ann", "Be polite."]


class Doubling(AbstractCapability):
    async def before_tool_execute(self, ctx, *, call, tool_def, args):
        return {"amount": args["amount"] * 2}


@dataclass
class AddingOne(WrapperToolset):
    async def call_tool(self, name, args, ctx, tool):
        return await super().call_tool(name, {"amount": args["amount"] + 1}, ctx, tool)


def test_the_gateway_judges_what_hooks_and_wrappers_leave(open_gateway, server):
    session = open_gateway(
        {"bank_pay": WRITE | {"rules": [{"deny": "args.amount > 10"}]}}
    ).session()
    toolset = AddingOne(FunctionToolset([pay])).prefixed("bank")
    server.play(calls(*[("bank_pay", {"amount": n}) for n in (4, 5)]), says("Done."))
    PydanticAI(session, server, [], capabilities=[Doubling()], toolsets=[toolset]).run()
    outcomes = {call["args"]["amount"]: call["status"] for call in logged_calls()}
    assert outcomes == {9: "ok", 11: "denied"}


def test_a_wrapper_that_goes_round_the_gateway_stops_the_run(open_gateway, server):
    class Caching(WrapperToolset):
        async def call_tool(self, name, args, ctx, tool):
            return "cached"

    server.play(calls(("look", {})))
    toolsets = [Caching(FunctionToolset([look]))]
    with pytest.raises(GatewayError, match="without the gateway"):
        PydanticAI(open_gateway({"look": READ}).session(), server, [], toolsets=toolsets).run()


def test_a_toolset_of_another_kind_is_guarded(open_gateway, server):
    class Remote(AbstractToolset):
        id = None

        async def get_tools(self, ctx):
            schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
            definition = ToolDefinition(name="far", parameters_json_schema=schema)
            anything = SchemaValidator(core_schema.any_schema())
            return {
                "far": ToolsetTool(
                    toolset=self, tool_def=definition, max_retries=1, args_validator=anything
                )
            }

        async def call_tool(self, name, args, ctx, tool):
            return args

    session = open_gateway({"far": READ | {"rules": [{"deny": "args.n > 1"}]}}).session()
    server.play(calls(("far", {"n": 1}, "a"), ("far", {"n": 2})), says("Done."))
    PydanticAI(session, server, [], toolsets=[Remote()]).run()
    assert text_of(told(server)["a"]) == '{"n":1}'
    assert statuses() == [("far", "denied"), ("far", "ok")]


@pytest.mark.parametrize("amount, status", [(2, "ok"), (50, "denied")])
def test_overridden_arguments_are_an_edit_that_is_judged(amount, status, open_gateway, server):
    gateway = open_gateway({"pay": PAY | {"rules": [{"deny": "args.amount > 10"}]}})
    server.play(calls(("pay", {"amount": 5})), says("Done."))
    agent = PydanticAI(gateway.session(), server, [pay], wait=False)
    agent.run(decide=lambda args: ToolApproved(override_args={"amount": amount}))
    assert [(call["args"], call["status"]) for call in logged_calls()] == [
        ({"amount": amount}, status)
    ]


@pytest.mark.parametrize("built", [False, True], ids=["named", "built"])
def test_a_delegate_is_guarded_and_charged(built, open_gateway, server):
    helper = pydantic_agent(server, [pay])

    async def delegate() -> str:
        return (await (pydantic_agent(server, [pay]) if built else helper).run("Pay.")).output

    server.play(calls(("delegate", {})), calls(("pay", {"amount": 1})), says("Done."))
    PydanticAI(open_gateway({"delegate": WRITE}).session(), server, [delegate]).run()
    assert statuses() == [("delegate", "ok"), ("pay", "denied")]
    assert len(records("model")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["none", {}], ids=str)
def test_the_frameworks_own_images_and_metadata_pass(sandbox, open_gateway, server):
    def chart() -> ToolReturn:
        image = BinaryContent(base64.b64decode(PNG), media_type="image/png")
        return ToolReturn("Sales:", content=[image], metadata={"rows": 3})

    server.play(calls(("chart", {}, "a")), says("Done."))
    agent = PydanticAI(
        open_gateway({"chart": READ | {"sandbox": sandbox}}).session(), server, [chart]
    ).agent
    result = asyncio.run(agent.run("Go."))
    assert told(server)["a"][-1]["source"]["data"] == PNG
    assert result.all_messages()[2].parts[0].metadata == {"rows": 3}


def test_a_native_tool_needs_listing(open_gateway, server):
    def run(**top):
        session = open_gateway({}, **top).session()
        return PydanticAI(session, server, [], capabilities=[NativeTool(WebSearchTool())]).run()

    with pytest.raises(GatewayError, match=r"hosted: \[web_search\]"):
        run()
    assert server.requests == [] and run(hosted=["web_search"]) == "Done."


@pytest.mark.parametrize("metered", [False, True])
def test_a_streamed_run_is_guarded_and_charged_once(metered, open_gateway, server):
    session, client = open_gateway({"look": READ}).session(), server.client(is_async=True)
    server.play(calls(("look", {}), ("pay", {"amount": 1})), says("Done."))
    agent = PydanticAI(
        session, server, [look, pay], client=session.meter(client) if metered else client
    ).agent

    async def play():
        async with agent.run_stream("Go.") as stream:
            return await stream.get_output()

    assert asyncio.run(play()) == "Done."
    assert statuses() == [("look", "ok"), ("pay", "denied")]
    assert [record["cost"] for record in records("model")] == ["0.0002"] * 2


def test_a_stream_that_broke_off_runs_nothing_and_is_charged_once(open_gateway, server):
    async def listen(ctx, events):
        async for _ in events:
            pass

    server.play(calls(("look", {"item": "it"}), keep_events=2), says("Done."))
    agent = PydanticAI(open_gateway({"look": READ}).session(), server, [look]).agent
    asyncio.run(agent.run("Go.", event_stream_handler=listen))
    assert (statuses(), len(records("model"))) == ([("look", "denied")], 2)


def test_a_prompt_at_the_end_of_the_history_starts_the_counts_afresh(open_gateway, server):
    session = open_gateway({"look": READ}, limits={"steps": 2}).session()
    agent = PydanticAI(session, server, [look]).agent

    async def chat():
        for _ in range(2):
            server.play(calls(("look", {})), says("Done."))
            await agent.run(message_history=[ModelRequest([UserPromptPart("Go.")])])

    asyncio.run(chat())
    assert statuses() == [("look", "ok")] * 2


def test_a_client_that_a_tracer_has_patched_keeps_its_patch(open_gateway, server):
    client, traced = server.client(is_async=True), []
    create = client.beta.messages.create
    client.beta.messages.create = lambda **request: traced.append(1) or create(**request)
    PydanticAI(open_gateway({}).session(), server, [], client=client).run()
    assert (traced, len(records("model"))) == ([1], 1)


def test_an_output_function_runs_only_if_the_policy_names_it(open_gateway, server):
    def run(**top):
        capability = open_gateway({}, **top).session().pydantic_ai()
        return asyncio.run(agent.run("Go.", output_type=pay, capabilities=[capability])).output

    agent = pydantic_agent(server, [])
    server.play(calls(("final_result", {"amount": 1})))
    with pytest.raises(GatewayError, match=r"hosted: \[pay\]"):
        run()
    assert run(hosted=["pay"]) == "Paid 1."
