"""A run of an agent with 20 tools: a model asks for a refund, is told the result, and repeats it.

The model is a real SDK client whose transport is scripted, so nothing is sent. Peers borrow the
gateway's packages, so that all guard the same version of each framework.
"""

import asyncio
import contextlib
import itertools
import json
import os
import site

from benchmarks.subjects import job

site.addsitedir(os.environ["BENCH_PACKAGES"])

CLAUDE, GPT = "claude-haiku-4-5", "gpt-4o"


def _other_tool(number):
    def tool(n: int):
        """Count something."""
        return str(n)

    tool.__name__ = f"tool_{number}"
    return tool


OTHERS = [_other_tool(number) for number in range(19)]
TOOLS = [job.refund, *OTHERS]


def _client(sdk, *, is_async=False):
    from gateway.testing import ScriptedModel, call

    def reply(request):
        model.requests.clear()
        last = (request.get("messages") or request["input"])[-1]
        prompt = last["content"] if last.get("role") == "user" else None
        if isinstance(prompt, list):
            prompt = prompt[0].get("text")
        return call("refund", **json.loads(prompt)) if prompt else json.dumps(last)

    model = ScriptedModel(*itertools.repeat(reply, 100_000))
    return model.client(sdk, is_async=is_async)


def _runs(run, guard):
    """`run` takes a prompt, and returns the final text."""

    def refunded(args):
        text = run(json.dumps(args))
        return "refunded" in text and args["order_id"] in text

    return job.decisions(refunded) if guard else job.refunds(refunded, lambda **_: True, ())


@contextlib.contextmanager
def _guarding(folder, guard):
    """The gateway's session, or the peer's own object."""
    if guard == "gateway":
        from benchmarks.subjects.time_gateway import READ, policy_file
        from gateway import Gateway

        policy = policy_file(folder, {"refund": READ}, defaults={"sandbox": "none"})
        with Gateway(policy, store=folder / "store") as gateway:
            yield gateway.session()
    elif guard == "edictum":
        from benchmarks.subjects import time_edictum

        yield time_edictum.guard(folder)
    elif guard == "tenuo":
        from tenuo.keys import KeyRegistry

        from benchmarks.subjects import time_tenuo

        tenuo = time_tenuo.Guard(folder)
        KeyRegistry.get_instance().register("default", tenuo.holder.signing_key)
        yield tenuo
    else:
        yield None


def _chat_model():
    from langchain_openai import ChatOpenAI

    client = _client("openai")
    own = {"root_client": client, "client": client.chat.completions}
    return ChatOpenAI(model=GPT, api_key="scripted", base_url=str(client.base_url), **own)


def _graph_runs(graph, guard, one):
    def run(prompt):
        if guard != "tenuo":
            return graph.invoke({"messages": prompt})["messages"][-1].text
        with one.recording():
            return graph.invoke({"messages": prompt, "warrant": one.bound})["messages"][-1].text

    return _runs(run, guard)


def _edictum_wrapper(one):
    from edictum.adapters.langchain import LangChainAdapter

    return LangChainAdapter(one).as_tool_wrapper()


def langchain(folder, guard):
    from langchain.agents import AgentState, create_agent
    from langchain.agents.middleware import wrap_tool_call

    class State(AgentState):
        warrant: object

    with _guarding(folder, guard) as one:
        middleware = []
        if guard == "gateway":
            middleware = [one.langchain()]
        elif guard == "edictum":
            middleware = [wrap_tool_call(_edictum_wrapper(one))]
        elif guard == "tenuo":
            from tenuo.langgraph import TenuoMiddleware

            middleware = [TenuoMiddleware(trusted_roots=one.roots)]
        agent = create_agent(_chat_model(), TOOLS, middleware=middleware, state_schema=State)
        yield from _graph_runs(agent, guard, one)


def langgraph(folder, guard):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    class State(MessagesState):
        warrant: object

    with _guarding(folder, guard) as one:
        tools = ToolNode(TOOLS)
        if guard == "edictum":
            tools = ToolNode(TOOLS, wrap_tool_call=_edictum_wrapper(one))
        elif guard == "tenuo":
            from tenuo.langgraph import TenuoToolNode

            tools = TenuoToolNode(TOOLS, trusted_roots=one.roots)
        model, builder = _chat_model().bind_tools(TOOLS), StateGraph(State)
        builder.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
        builder.add_node("tools", tools)
        builder.add_edge(START, "model").add_edge("tools", "model")
        graph = builder.add_conditional_edges("model", tools_condition).compile()
        yield from _graph_runs(one.langgraph(graph) if guard == "gateway" else graph, guard, one)


def openai_agents(folder, guard):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    with _guarding(folder, guard) as one, asyncio.Runner() as runner:
        tool = function_tool(job.refund)
        if guard == "edictum":
            from edictum.adapters.openai_agents import OpenAIAgentsAdapter

            before, after = OpenAIAgentsAdapter(one).as_guardrails()
            tool.tool_input_guardrails, tool.tool_output_guardrails = [before], [after]
        model = OpenAIResponsesModel(GPT, _client("openai", is_async=True))
        agent = Agent("Clerk", model=model, tools=[tool, *map(function_tool, OTHERS)])
        if guard == "gateway":
            agent = one.openai_agents(agent)
        yield from _runs(lambda prompt: runner.run(Runner.run(agent, prompt)).final_output, guard)


def pydantic_ai(folder, guard):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    with _guarding(folder, guard) as session, asyncio.Runner() as runner:
        provider = AnthropicProvider(anthropic_client=_client("anthropic", is_async=True))
        model = AnthropicModel(CLAUDE, provider=provider, settings={"max_tokens": 1024})
        capabilities = [session.pydantic_ai()] if guard else []
        agent = Agent(model, tools=TOOLS, capabilities=capabilities)
        yield from _runs(lambda prompt: runner.run(agent.run(prompt)).output, guard)


def tool_runner(folder, guard):
    from anthropic import beta_tool

    @beta_tool
    def refund(order_id: str, amount: float, email: str):
        """Refund an order."""
        return json.dumps(job.refund(order_id, amount, email))

    def run(prompt):
        messages = [{"role": "user", "content": prompt}]
        request = {"model": CLAUDE, "max_tokens": 1024, "tools": tools, "messages": messages}
        if guard:
            return session.tool_runner(client, **request).until_done().content[0].text
        return client.beta.messages.tool_runner(**request).until_done().content[0].text

    with _guarding(folder, guard) as session:
        client, tools = _client("anthropic"), [refund, *map(beta_tool, OTHERS)]
        yield from _runs(run, guard)
