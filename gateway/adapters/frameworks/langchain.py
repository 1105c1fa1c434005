"""LangChain's agents, through a middleware, and LangGraph's graphs, through their ToolNodes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import interrupt

from gateway.adapters import hosted
from gateway.adapters.frameworks.guard import Call, Guard, narrowed, on_loop
from gateway.adapters.frameworks.handler import as_list
from gateway.adapters.frameworks.langchain_models import (
    GuardCallbacks,
    call_of,
    history_in,
    metered,
    record_reply,
    with_callbacks,
)
from gateway.adapters.frameworks.langchain_tools import GuardedTool, message, spec_of
from gateway.adapters.wire import member, objects
from gateway.approval.request import Answer, FailedAnswer, Request
from gateway.base.caller import Caller, run_blocking

_BY = "LangGraph resume"
_COMBINATIONS = (
    (RunnableBindingBase, ("bound",)),
    (RunnableWithFallbacks, ("runnable", "fallbacks")),
    (RunnableSequence, ("first", "middle", "last")),
)


class GatewayMiddleware(AgentMiddleware[Any, Any]):
    def __init__(self, guard: Guard, wait: bool) -> None:
        self._guard, self._wait = guard, wait

    def before_agent(self, state: Any, runtime: Any) -> None:
        self._guard.begin_run()

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        await self._guard.offload(self._guard.begin_run)

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._ask_model(request, handler, Caller()))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await on_loop(self._ask_model, request, handler)

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return run_blocking(self._pause_and_invoke(request, handler, Caller()))

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        return await on_loop(self._pause_and_invoke, request, handler)

    async def _ask_model(self, request: Any, handler: Any, caller: Caller) -> Any:
        guard = self._guard
        with metered(guard, request.model) as model:
            sent = await guard.run_store_work(lambda: self._narrowed(request, model), caller)
            response = await _handled(handler, sent, caller)
            for call in await guard.run_store_work(lambda: self._record(model, response), caller):
                await guard.refuse(call, caller)
        return response

    async def _pause_and_invoke(self, request: Any, handler: Any, caller: Caller) -> Any:
        await self.pause([request.tool_call], [request.tool], request.state, caller)
        return await self.invoke(request, handler, caller)

    async def invoke(self, request: Any, handler: Any, caller: Caller) -> Any:
        call = _call(request.tool_call, request.state)
        if request.tool is None:
            return message(call, (await self._guard.refuse(call, caller)).result)
        # If the tool is guarded already, an agent in the graph has a session of its own.
        if not isinstance(request.tool, GuardedTool):
            request = request.override(
                tool=GuardedTool.of(request.tool, self._guard, call, self._wait)
            )
        with with_callbacks(self._guard):
            return await _handled(handler, request, caller)

    async def pause(
        self, tool_calls: Sequence[Any], tools: Sequence[Any], state: Any, caller: Caller
    ) -> None:
        """Interrupt once for all the calls of a task, before any of them runs.

        LangGraph hands out answers by position, so with more interrupts in one task a call could
        get the answer that was meant for another.
        """
        if self._wait:
            return
        guard = self._guard
        await guard.run_store_work(lambda: guard.adopt([spec_of(t) for t in tools if t]), caller)
        calls = [_call(one, state) for one, tool in zip(tool_calls, tools, strict=True) if tool]
        found = [await guard.find_request(call, caller) for call in calls]
        if not any(found):
            found = [await guard.find_request(call, caller, opens=True) for call in calls]
        if not (ids := list(dict.fromkeys(filter(None, found)))):
            return
        requests = [await guard.request(id, caller) for id in ids]
        question = _question([request for request, _ in requests if request])
        if any(is_open for _, is_open in requests):
            for id, answer in zip(ids, _answers(interrupt(question), len(ids)), strict=True):
                await guard.answer(id, answer, caller)
        else:  # answered elsewhere: use up the resume value, or a tool's own interrupt would get it
            with contextlib.suppress(GraphInterrupt):
                interrupt(question)

    def _narrowed(self, request: Any, model: Any) -> Any:
        guard = self._guard
        hosted.note_history(guard.session, request.messages)
        guard.before_request()
        definitions = [tool for tool in request.tools if isinstance(tool, dict)]
        hosted.check_request(guard.session, request.model_settings | {"tools": definitions})
        own = [tool for tool in request.tools if isinstance(tool, BaseTool)]
        allowed = guard.adopt([spec_of(tool) for tool in own])
        offered = []
        for tool in own:
            if (policy := allowed.get(tool.name)) and (policy.bind or policy.entry.schema_):
                schema = narrowed(policy, convert_to_openai_function(tool)["parameters"])
                offered.append(tool.model_copy(update={"args_schema": schema}))
            elif policy:
                offered.append(tool)
        return request.override(model=model, tools=[*offered, *definitions])

    def _record(self, model: Any, response: Any) -> list[Call]:
        names = (getattr(model, key, None) for key in ("model_name", "model", "model_id"))
        name = next((name for name in names if isinstance(name, str)), None)
        replies = [reply for reply in response.result if isinstance(reply, AIMessage)]
        return [call for reply in replies for call in record_reply(self._guard, reply, name)]


async def _handled(handler: Any, request: Any, caller: Caller) -> Any:
    caller.raise_if_interrupted()
    return await handler(request) if caller.is_async else handler(request)


def _call(tool_call: Any, state: Any) -> Call:
    replies = (
        one
        for one in reversed(history_in(state))
        if isinstance(one, AIMessage) and any(c["id"] == tool_call["id"] for c in one.tool_calls)
    )
    return call_of(tool_call, next(replies, None))


def _question(requests: Sequence[Request]) -> dict[str, Any]:
    """Ask in the form that HumanInTheLoopMiddleware uses, which front ends know."""
    decisions = ["approve", "edit", "reject"]
    return {
        "action_requests": [
            {"id": one.id, "name": one.tool, "args": one.args, "description": one.reason}
            for one in requests
        ],
        "review_configs": [
            {"action_name": one.tool, "allowed_decisions": decisions} for one in requests
        ],
    }


def _answers(resumed: Any, count: int) -> list[Answer]:
    decisions = objects(resumed.get("decisions")) if isinstance(resumed, dict) else []
    return [_answer(one) for one in (decisions if len(decisions) == count else [resumed] * count)]


def _answer(decision: Any) -> Answer:
    if isinstance(decision, bool):
        return Answer(decision, by=_BY)
    if isinstance(decision, Answer):
        return replace(decision, by=decision.by or _BY)
    kind = decision.get("type") if isinstance(decision, dict) else None
    edit = member(decision, "edited_action").get("args")
    if kind == "approve" or (kind == "edit" and isinstance(edit, dict)):
        return Answer(True, args=edit if kind == "edit" else None, by=_BY)
    if kind == "reject":
        return Answer(False, reason=decision.get("message"), by=_BY)
    problem = (
        f"The graph was resumed with {decision!r}, which approves nothing. Pass True, False "
        'or {"decisions": […]} with one decision for each request.'
    )
    return FailedAnswer(False, reason=problem, by=_BY)


def guard_graph(guard: Guard, graph: Any, wait: bool) -> Any:
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"`langgraph` takes a compiled graph, not a {type(graph).__name__}. "
            "Pass `builder.compile()`."
        )
    tools = [tool for node in _tool_nodes(graph) for tool in node.tools_by_name.values()]
    guard.adopt([spec_of(tool) for tool in tools])
    guarded = _guarded(graph, GatewayMiddleware(guard, wait))
    return guarded.with_config(callbacks=[GuardCallbacks(guard)])


def _tool_nodes(runnable: Any) -> Iterator[ToolNode]:
    if isinstance(runnable, ToolNode):
        yield runnable
    elif isinstance(runnable, Pregel):
        for node in runnable.nodes.values():
            yield from _tool_nodes(node.bound)
    for inner in _inside(runnable).values():
        for part in as_list(inner):
            yield from _tool_nodes(part)


def _inside(runnable: Any) -> dict[str, Any]:
    """Return the fields that hold a combination's runnables. Each is one runnable or a list."""
    names = next((names for kind, names in _COMBINATIONS if isinstance(runnable, kind)), ())
    return {name: getattr(runnable, name) for name in names}


def _guarded(runnable: Any, middleware: GatewayMiddleware) -> Any:
    """Return a guarded copy, since the graph may serve other sessions too."""
    if isinstance(runnable, ToolNode):
        return _guarded_node(runnable, middleware)
    if not any(_tool_nodes(runnable)):
        return runnable
    if fields := _inside(runnable):
        for name, inner in fields.items():
            each = [_guarded(part, middleware) for part in as_list(inner)]
            fields[name] = each if isinstance(inner, list | tuple) else each[0]
        return runnable.model_copy(update=fields)
    nodes = dict(runnable.nodes)
    for name, node in nodes.items():
        if any(_tool_nodes(node.bound)):
            bound = _guarded(node.bound, middleware)
            subgraphs = [bound] if isinstance(bound, Pregel) else node.subgraphs
            nodes[name] = node.copy({"bound": bound, "subgraphs": subgraphs})
    return runnable.copy({"nodes": nodes})


def _guarded_node(original: ToolNode, middleware: GatewayMiddleware) -> ToolNode:
    node: Any = copy.copy(original)
    outer: Any = original._wrap_tool_call
    aouter: Any = original._awrap_tool_call

    def wrap(request: Any, handler: Any) -> Any:
        def inner(request: Any) -> Any:
            return run_blocking(middleware.invoke(request, handler, Caller()))

        return outer(request, inner) if outer else inner(request)

    async def awrap(request: Any, handler: Any) -> Any:
        def inner(request: Any) -> Any:
            return on_loop(middleware.invoke, request, handler)

        return await (aouter(request, inner) if aouter else inner(request))

    node._wrap_tool_call, pausing = wrap, _Pausing(node, middleware)
    node.func, node.afunc = pausing.run, pausing.arun
    node._awrap_tool_call = awrap if aouter or not outer else None
    guarded: ToolNode = node
    return guarded


class _Pausing:
    """Runs a ToolNode once its calls have their answers."""

    def __init__(self, node: Any, middleware: GatewayMiddleware) -> None:
        self._node, self._middleware = node, middleware

    def run(self, input: Any, config: RunnableConfig, **injected: Any) -> Any:
        run_blocking(self._pause(input, config, Caller()))
        return self._tools()._func(input, config, **injected)

    async def arun(self, input: Any, config: RunnableConfig, **injected: Any) -> Any:
        await on_loop(self._pause, input, config)
        return await self._tools()._afunc(input, config, **injected)

    def _tools(self) -> Any:
        # LangGraph looks for subgraphs in the attributes that `run` names, and would loop.
        return self._node

    async def _pause(self, input: Any, config: RunnableConfig, caller: Caller) -> None:
        calls = self._node._parse_input(input)[0]
        tools = [self._node.tools_by_name.get(call["name"]) for call in calls]
        await self._middleware.pause(calls, tools, self._node._extract_state(input, config), caller)
