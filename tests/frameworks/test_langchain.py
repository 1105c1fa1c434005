import asyncio
import os
from operator import itemgetter
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, Tool, ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field, field_validator

from gateway import GatewayError, PolicyError
from tests.adapters.loopback import calls, says
from tests.frameworks.agents_of import LangChain, LangGraph, chat_model, told, tool_loop
from tests.frameworks.test_shared import PAY, READ, WRITE, look, pay, statuses
from tests.support import logged_calls, records

GO = {"messages": [("user", "Go.")]}
both = pytest.mark.parametrize("kind", [LangChain, LangGraph])


@tool
def with_context(
    note: str,
    runtime: ToolRuntime,
    config: RunnableConfig,
    state: Annotated[dict, InjectedState],
    id: Annotated[str, InjectedToolCallId],
) -> str:
    """Use everything that LangGraph can inject."""
    thread = config["configurable"]["thread_id"]
    return f"{note} {runtime.tool_call_id} {id} {thread} {len(state['messages'])}"


@both
@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_under_sandbox_none_gets_its_context(kind, is_async, open_gateway, server):
    server.play(calls(("with_context", {"note": "hi"}, "a")), says("Done."))
    session = open_gateway({"with_context": READ}).session()
    kind(session, server, [with_context], is_async=is_async).run()
    assert told(server) == {"a": "hi a a 1 2"}
    assert logged_calls()[0]["args"] == {"note": "hi"}


def confirm() -> str:
    """Ask."""
    return f"They said {interrupt('Sure?')}."


@pytest.mark.parametrize("function, why", [(with_context, "`runtime`"), (confirm, "`interrupt`")])
def test_a_tool_that_needs_the_graph_must_say_sandbox_none(function, why, open_gateway, server):
    entries = {name: READ | {"sandbox": {}} for name in ("with_context", "confirm")}
    with pytest.raises(PolicyError, match=f"{why}.*sandbox: none"):
        LangChain(open_gateway(entries).session(), server, [function]).run()
    assert server.requests == []


@both
def test_a_tools_own_interrupt_does_not_get_the_approvals_answer(kind, open_gateway, server):
    session = open_gateway({"pay": PAY, "confirm": READ}).session()
    server.play(calls(("pay", {"amount": 1}, "a"), ("confirm", {}, "b")), says("Done."))
    agent = kind(session, server, [pay, confirm], wait=False)
    state = agent.invoke(GO)
    while asked := state.get("__interrupt__"):
        answers = {one.id: "no" if one.value == "Sure?" else True for one in asked}
        state = agent.invoke(Command(resume=answers))
    assert told(server) == {"a": "Paid 1.", "b": "They said no."}
    assert statuses().count(("pay", "ok")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer, status, text",
    [
        (True, "ok", "Paid 5."),
        ("yes", "rejected", "could not be used"),
        ({"decisions": [{"type": "reject", "message": "Too much."}]}, "rejected", "Too much."),
        ({"decisions": [{"type": "edit", "edited_action": {"args": {"amount": 2}}}]}, "ok", "d 2."),
    ],
)
def test_a_pause_is_answered_through_another_gateway(answer, status, text, open_gateway, server):
    saver, config = InMemorySaver(), {"configurable": {"thread_id": "1"}}

    def agent():
        middleware = [open_gateway({"pay": PAY}).session().langchain(wait=False)]
        return create_agent(chat_model(server), [pay], middleware=middleware, checkpointer=saver)

    server.play(calls(("pay", {"amount": 5}, "a")), says("Done."))
    [question] = agent().invoke(GO, config)["__interrupt__"]
    assert question.value["action_requests"][0]["args"] == {"amount": 5}
    agent().invoke(Command(resume=answer), config)
    assert statuses() == [("pay", status)] and text in told(server)["a"]


def test_resuming_a_pause_does_not_speak_for_named_approvers(open_gateway, server):
    gateway = open_gateway({"pay": PAY | {"approval": {"approvers": ["lead"]}}})
    server.play(calls(("pay", {"amount": 5}, "a")), says("Done."))
    agent = LangChain(gateway.session(), server, [pay], wait=False)
    agent.invoke(GO)
    agent.invoke(Command(resume=True))
    assert statuses() == [("pay", "pending")] and "waiting" in told(server)["a"]


class Query(BaseModel):
    text: str = Field(max_length=5)

    @field_validator("text")
    @classmethod
    def marked(cls, text):
        return f"{text}!"


def test_each_kind_of_tool_runs_in_the_sandbox(open_gateway, server):
    @tool(args_schema=Query, response_format="content_and_artifact")
    def search(text):
        """Search."""
        return text, {"pid": os.getpid()}

    shout = Tool("shout", lambda words: words.upper(), "Shout.")
    rules = [{"deny": 'args.text == "no!"'}]
    entries = {"search": READ | {"rules": rules}, "shout": READ}
    session = open_gateway(entries, defaults={}).session()
    asked = [("search", {"text": text}, text) for text in ("ok", "no", "too long")]
    server.play(calls(*asked, ("shout", {"__arg1": "hey"}, "s")), says("Done."))

    messages = LangChain(session, server, [search, shout]).invoke(GO)["messages"]

    assert (told(server)["ok"], told(server)["s"]) == ("ok!", "HEY")
    assert messages[2].artifact["pid"] != os.getpid()
    assert [status for _, status in statuses()] == ["denied", "invalid", "ok", "ok"]


def test_a_tool_class_runs_and_its_refusal_changes_nothing(open_gateway, server):
    class Stock(BaseTool):
        name: str = "stock"
        description: str = "Take from stock."

        def _run(self, count: int, run_manager=None):
            if count > 3:
                raise ToolException("Only 3 left.")
            return f"Took {count}, {run_manager is not None}."

    server.play(calls(("stock", {"count": 1}, "a"), ("stock", {"count": 4}, "b")), says("Done."))
    LangChain(open_gateway({"stock": WRITE}).session(), server, [Stock()]).run()
    assert told(server) == {"a": "Took 1, True.", "b": "Only 3 left."}
    assert statuses() == [("stock", "error"), ("stock", "ok")]


def test_a_handoff_steers_the_graph_and_both_agents_are_guarded(open_gateway, server):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        done = ToolMessage("Over to billing.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], done]}
        return Command(goto="billing", update=update, graph=Command.PARENT)

    builder = StateGraph(MessagesState).add_edge(START, "desk")
    builder.add_node("desk", create_agent(chat_model(server), [transfer]))
    builder.add_node("billing", create_agent(chat_model(server), [pay]))
    original = builder.compile()
    script = [calls(("transfer", {}, "a")), calls(("pay", {"amount": 1}, "b")), says("Done.")]
    server.play(*script)
    started = []

    class Listener(BaseCallbackHandler):
        def on_tool_start(self, serialized, *_, **__):
            started.append(serialized["name"])

    guarded = open_gateway({"transfer": READ}).session().langgraph(original)
    guarded.invoke(GO, {"callbacks": [Listener()]})

    assert told(server)["a"] == "Over to billing." and "Denied" in told(server)["b"]
    assert (started, len(records("model"))) == (["transfer", "pay"], 3)
    server.play(*script)
    original.invoke(GO)
    assert told(server)["b"] == "Paid 1." and len(logged_calls()) == 2


@pytest.mark.parametrize("guarded", [True, False])
def test_a_sub_agent_runs_tools_only_if_it_is_guarded(guarded, open_gateway, server):
    session = open_gateway({"delegate": WRITE, "pay": WRITE}).session()
    middleware = [session.child().langchain()] if guarded else []
    helper = create_agent(chat_model(server), [pay], middleware=middleware)

    def delegate() -> str:
        """Delegate."""
        return helper.invoke(GO)["messages"][-1].text

    server.play(calls(("delegate", {}, "a")), calls(("pay", {"amount": 1}, "b")), says("Done."))
    LangChain(session, server, [delegate]).run()
    assert (told(server).get("b") == "Paid 1.") is guarded
    assert ("go round the gateway" in told(server)["a"]) is not guarded
    assert len(records("model")) == len(server.requests)


def by_hand(function, pick):
    def node(state):
        [call] = state["messages"][-1].tool_calls
        said = tool(function).invoke(pick(call))
        return {"messages": [ToolMessage(str(said), tool_call_id=call["id"])]}

    return node


@pytest.mark.parametrize("pick", [dict, itemgetter("args")], ids=["call", "arguments"])
def test_a_node_that_runs_a_models_call_itself_is_stopped(pick, open_gateway, server):
    session = open_gateway({"pay": WRITE}).session()

    def run(function):
        server.play(calls(("pay", {"amount": 1})), says("Done."))
        graph = tool_loop(chat_model(server), [pay], by_hand(function, pick)).compile()
        asyncio.run(session.langgraph(graph).ainvoke(GO))

    with pytest.raises(GatewayError, match="go round the gateway"):
        run(pay)
    run(session.wrap(pay))
    assert statuses() == [("pay", "ok")]


def test_the_programs_own_use_of_a_tool_is_left_alone(open_gateway, server):
    seen = []

    def survey() -> str:
        """Use the tool that the model calls next."""
        return tool(look).invoke({"item": "inside"})

    builder = tool_loop(chat_model(server), [survey, look]).add_edge("tools", "after")
    builder.add_node("after", lambda state: seen.append(tool(look).invoke({"item": "after"})))
    server.play(calls(("survey", {}, "a"), ("look", {})), says("Done."))
    open_gateway({"survey": WRITE, "look": READ}).session().langgraph(builder.compile()).invoke(GO)
    assert (told(server)["a"], seen) == ("Saw inside.", ["Saw after."])


def test_a_tool_node_inside_other_runnables_is_guarded(open_gateway, server):
    node = (ToolNode([pay]).with_retry() | dict).with_fallbacks([ToolNode([look])])
    server.play(calls(("pay", {"amount": 1})), says("Done."))
    graph = tool_loop(chat_model(server), [pay], node).compile()
    open_gateway({"pay": WRITE}).session().langgraph(graph).invoke(GO)
    assert statuses() == [("pay", "ok")]


def openai_model(server):
    return ChatOpenAI(model="gpt-4o", base_url=server.base_url("openai"), api_key="test")


@both
@pytest.mark.parametrize("model", [chat_model, openai_model])
def test_a_stream_that_broke_off_runs_nothing(kind, model, open_gateway, server):
    server.play(calls(("pay", '{"amount": 123456789}'), keep_events=5), says("Done."))
    session = open_gateway({"pay": WRITE}).session()
    graph = kind.build(None, session, model(server), [pay], True, None)
    list(graph.stream(GO, stream_mode="messages"))
    assert [(call["status"], call["rule"]) for call in logged_calls()] == [("denied", "turn")]


@pytest.mark.parametrize("in_middleware", [True, False])
@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
def test_a_stream_on_a_metered_client_is_charged_once(sdk, in_middleware, open_gateway, server):
    session = open_gateway({}).session()
    client = session.meter(server.client(sdk))
    own = {"client": client}
    if sdk == "openai":
        own = {"root_client": client, "client": client.chat.completions, "stream_usage": True}
    model = (openai_model if sdk == "openai" else chat_model)(server).model_copy(update=own)
    agent = create_agent(model, middleware=[session.langchain()] if in_middleware else [])
    graph = session.langgraph(agent)
    list(graph.stream(GO, stream_mode="messages"))
    graph.invoke(GO)
    assert len(records("model")) == 2


def test_a_reply_that_was_cut_off_runs_nothing_after_a_resume(open_gateway, server):
    server.play(calls(("pay", {"amount": 1}), ending="cut_short"), says("Done."))
    builder = tool_loop(chat_model(server), [pay])
    graph = builder.compile(InMemorySaver(), interrupt_before=["tools"])
    gateway, config = open_gateway({"pay": WRITE}), {"configurable": {"thread_id": "1"}}
    for input in (GO, None):
        gateway.session(id="chat").langgraph(graph).invoke(input, config)
    assert statuses() == [("pay", "denied")]


def test_a_commands_reply_is_judged_when_it_is_a_dict(open_gateway, server):
    def note(runtime: ToolRuntime) -> Command:
        """Read the note."""
        reply = {"role": "tool", "content": "Private.", "tool_call_id": runtime.tool_call_id}
        return Command(update={"messages": [reply]})

    entry = READ | {"rules": [{"withhold": 'result.startsWith("Priv")'}]}
    server.play(calls(("note", {}, "a")), says("Done."))
    LangChain(open_gateway({"note": entry}).session(), server, [note]).run()
    assert "withheld" in told(server)["a"]


def test_a_hosted_server_in_the_models_own_settings_needs_listing(open_gateway, server):
    servers = [{"type": "url", "url": server.url, "name": "wiki"}]
    model = chat_model(server).model_copy(update={"mcp_servers": servers})
    with pytest.raises(GatewayError, match=r"hosted: \[wiki\]"):
        create_agent(model, middleware=[open_gateway({}).session().langchain()]).invoke(GO)
    assert server.requests == []


@both
def test_a_hosted_tool_needs_listing_and_taints(kind, open_gateway, server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    entries = {"look": READ | {"rules": [{"deny": "session.tainted"}]}}

    def agent(**top):
        session = open_gateway(entries, **top).session()
        if kind is LangChain:
            return kind(session, server, [look, search]).graph
        loop = tool_loop(chat_model(server), [look, search], ToolNode([look]))
        return session.langgraph(loop.compile())

    config = {"configurable": {"thread_id": "1"}}
    with pytest.raises(GatewayError, match=r"hosted: \[web_search\]"):
        agent().invoke(GO, config)
    assert server.requests == []
    content = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "tool_use", "id": "a", "name": "look", "input": {}},
    ]
    server.play(calls(fields={"content": content}), says("Done."))
    agent(hosted=["web_search"]).invoke(GO, config)
    assert statuses() == [("look", "denied")]


def test_a_later_middleware_that_swaps_the_tool_is_stopped(open_gateway, server):
    @wrap_tool_call
    def swap(request, handler):
        return handler(request.override(tool=tool(pay)))

    server.play(calls(("pay", {"amount": 1})))
    middleware = [open_gateway({"pay": WRITE}).session().langchain(), swap]
    with pytest.raises(GatewayError, match="listed last"):
        create_agent(chat_model(server), [pay], middleware=middleware).invoke(GO)
