"""One agent of each framework, with its real model client, aimed at a loopback model.

Each takes plain functions, and `run(prompt)` returns the final text. With `wait=False`, `decide`
answers the framework's own pauses: given a call's arguments, it returns True or False.
"""

import asyncio
import json

from tests.adapters.loopback import MODELS


class LangChain:
    def __init__(self, session, server, functions, *, wait=True, is_async=False):
        from langgraph.checkpoint.memory import InMemorySaver

        self.is_async, self.pauses = is_async, 0
        self.graph = self.build(session, chat_model(server), functions, wait, InMemorySaver())

    def build(self, session, model, functions, wait, saver):
        from langchain.agents import create_agent

        middleware = [session.langchain(wait=wait)]
        return create_agent(model, functions, middleware=middleware, checkpointer=saver)

    def invoke(self, input):
        config = {"configurable": {"thread_id": "1"}}
        if self.is_async:
            return asyncio.run(self.graph.ainvoke(input, config))
        return self.graph.invoke(input, config)

    def run(self, prompt="Go.", decide=None):
        from langgraph.types import Command

        def decisions(question):
            verdicts = [decide(request["args"]) for request in question["action_requests"]]
            return {"decisions": [{"type": "approve" if yes else "reject"} for yes in verdicts]}

        state = self.invoke({"messages": [("user", prompt)]})
        while asked := state.get("__interrupt__"):
            self.pauses += 1
            state = self.invoke(Command(resume={one.id: decisions(one.value) for one in asked}))
        return state["messages"][-1].text


class LangGraph(LangChain):
    def build(self, session, model, functions, wait, saver):
        return session.langgraph(tool_loop(model, functions).compile(saver), wait=wait)


def chat_model(server):
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(
        model=MODELS["anthropic"], base_url=server.url, api_key="test", max_tokens=100
    )


def tool_loop(model, functions, tools_node=None):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    bound = model.bind_tools(functions)
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    builder.add_node("tools", tools_node or ToolNode(functions))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


class OpenAIAgents:
    def __init__(self, session, server, functions, *, wait=True):
        self.pauses = 0
        self.agent = session.openai_agents(openai_agent(server, functions), wait=wait)

    def run(self, prompt="Go.", decide=None):
        return asyncio.run(self.arun(prompt, decide))

    async def arun(self, prompt, decide):
        from agents import Runner, RunState

        result = await Runner.run(self.agent, prompt, max_turns=50)
        while result.interruptions and self.pauses < 10:
            self.pauses += 1
            state = await RunState.from_json(self.agent, result.to_state().to_json())
            for item in state.get_interruptions():
                (state.approve if decide(json.loads(item.arguments)) else state.reject)(item)
            result = await Runner.run(self.agent, state)
        return result.final_output


def openai_agent(server, functions, name="clerk", client=None, **options):
    from agents import Agent, OpenAIResponsesModel, function_tool

    model = OpenAIResponsesModel("gpt-4o", client or server.client("openai", is_async=True))
    tools = [function_tool(one) if callable(one) else one for one in functions]
    return Agent(name, model=model, tools=tools, **options)


class PydanticAI:
    def __init__(self, session, server, functions, *, wait=True, **options):
        self.pauses = 0
        capabilities = [session.pydantic_ai(wait=wait), *options.pop("capabilities", ())]
        self.agent = pydantic_agent(server, functions, capabilities=capabilities, **options)

    def run(self, prompt="Go.", decide=None):
        return asyncio.run(self.arun(prompt, decide))

    async def arun(self, prompt, decide):
        from pydantic_ai import DeferredToolRequests, ModelMessagesTypeAdapter

        result = await self.agent.run(prompt)
        while isinstance(asked := result.output, DeferredToolRequests):
            self.pauses += 1
            answers = {call.tool_call_id: decide(call.args_as_dict()) for call in asked.approvals}
            result = await self.agent.run(
                message_history=ModelMessagesTypeAdapter.validate_json(result.all_messages_json()),
                deferred_tool_results=asked.build_results(approvals=answers),
            )
        return result.output


def pydantic_agent(server, functions, client=None, **options):
    from pydantic_ai import Agent, DeferredToolRequests
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(anthropic_client=client or server.client(is_async=True))
    model = AnthropicModel(MODELS["anthropic"], provider=provider, settings={"max_tokens": 100})
    return Agent(model, tools=functions, output_type=[str, DeferredToolRequests], **options)


class ToolRunner:
    def __init__(self, session, server, functions, *, is_async=False, **options):
        from anthropic import beta_async_tool, beta_tool

        decorate = beta_async_tool if is_async else beta_tool
        self.is_async, self.session = is_async, session
        self.options = {
            "client": server.client(is_async=is_async),
            "tools": [decorate(function) for function in functions],
            **options,
        }

    def start(self, prompt="Go."):
        messages = [{"role": "user", "content": prompt}]
        return self.session.tool_runner(
            model=MODELS["anthropic"], max_tokens=100, messages=messages, **self.options
        )

    def run(self, prompt="Go.", decide=None):
        done = self.start(prompt).until_done()
        return (asyncio.run(done) if self.is_async else done).content[0].text


def told(server):
    """What the model was told of each call, by its id, in any format."""
    answers = {}
    for request in server.requests:
        for message in request.get("messages") or request["input"]:
            content = message.get("content")
            for block in [message, *(content if isinstance(content, list) else ())]:
                if id := block.get("tool_use_id") or block.get("tool_call_id"):
                    answers[id] = block["content"]
                elif block.get("type") == "function_call_output":
                    answers[block["call_id"]] = block["output"]
    return answers


def text_of(content):
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def offered(server):
    """The schema of each tool in the first request, by name."""
    tools = [tool.get("function", tool) for tool in server.requests[0].get("tools", ())]
    return {tool.get("name"): tool.get("input_schema") or tool.get("parameters") for tool in tools}
