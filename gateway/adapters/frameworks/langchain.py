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

from gateway.adapters import history, hosted
from gateway.adapters.frameworks.guard import Call, Guard, aside, is_narrowed, narrowed
from gateway.adapters.frameworks.handler import parts
from gateway.adapters.frameworks.langchain_models import (
    Watcher,
    call_of,
    hear,
    history_in,
    metered,
    watching,
)
from gateway.adapters.frameworks.langchain_tools import StandIn, brought, message
from gateway.adapters.wire import member, objects
from gateway.approval.request import Answer, Request
from gateway.base.diagnostics import log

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
        await aside(self._guard.begin_run)

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        with metered(self._guard, request.model) as model:
            return self._heard(request, handler(self._narrowed(request.override(model=model))))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        with metered(self._guard, request.model) as model:
            narrow = await aside(lambda: self._narrowed(request.override(model=model)))
            response = await handler(narrow)
            return await aside(lambda: self._heard(request, response))

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        self.pause([request.tool_call], [request.tool], request.state)
        return self.invoke(request, handler)

    async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
        await aside(lambda: self.pause([request.tool_call], [request.tool], request.state))
        return await self.ainvoke(request, handler)

    def invoke(self, request: Any, handler: Any) -> Any:
        call = _call(request.tool_call, request.state)
        if request.tool is None:
            return message(call, self._guard.refuse(call))
        with watching(self._guard):
            return handler(self._with_stand_in(request, call))

    async def ainvoke(self, request: Any, handler: Any) -> Any:
        if request.tool is None:
            return await aside(lambda: self.invoke(request, handler))
        call = _call(request.tool_call, request.state)
        with watching(self._guard):
            return await handler(self._with_stand_in(request, call))

    def pause(self, tool_calls: Sequence[Any], tools: Sequence[Any], state: Any) -> None:
        """Interrupt once for all the calls of a task, before any of them runs.

        LangGraph hands out answers by position, so with more interrupts in one task a call could
        get the answer that was meant for another.
        """
        if self._wait:
            return
        guard = self._guard
        guard.take_on([brought(tool) for tool in tools if tool is not None])
        calls = [_call(one, state) for one, tool in zip(tool_calls, tools, strict=True) if tool]
        ids = [id for call in calls if (id := guard.park(call, ask=False))]
        ids = list(dict.fromkeys(ids or filter(None, map(guard.park, calls))))
        if not ids:
            return
        question = _question([request for id in ids if (request := guard.request(id))])
        if any(map(guard.is_open, ids)):
            for id, answer in zip(ids, _answers(interrupt(question), len(ids)), strict=True):
                guard.answer(id, answer)
        else:  # answered elsewhere; a tool's own interrupt must not get this one's answer
            with contextlib.suppress(GraphInterrupt):
                interrupt(question)

    def _with_stand_in(self, request: Any, call: Call) -> Any:
        if isinstance(request.tool, StandIn):
            return request  # an agent in the graph has a session of its own
        return request.override(tool=StandIn.of(request.tool, self._guard, call, self._wait))

    def _narrowed(self, request: Any) -> Any:
        guard = self._guard
        history.note(guard.session, request.messages)
        guard.before_request()
        definitions = [tool for tool in request.tools if isinstance(tool, dict)]
        hosted.check_request(guard.session, request.model_settings | {"tools": definitions})
        own = [tool for tool in request.tools if isinstance(tool, BaseTool)]
        allowed = guard.take_on([brought(tool) for tool in own])
        offered = []
        for tool in own:
            if (policy := allowed.get(tool.name)) and is_narrowed(policy):
                schema = narrowed(policy, convert_to_openai_function(tool)["parameters"])
                offered.append(tool.model_copy(update={"args_schema": schema}))
            elif policy:
                offered.append(tool)
        return request.override(tools=[*offered, *definitions])

    def _heard(self, request: Any, response: Any) -> Any:
        names = (getattr(request.model, key, None) for key in ("model_name", "model", "model_id"))
        model = next((name for name in names if isinstance(name, str)), None)
        for reply in response.result:
            if isinstance(reply, AIMessage):
                hear(self._guard, reply, model)
        return response


def _call(tool_call: Any, state: Any) -> Call:
    replies = (
        one
        for one in reversed(history_in(state))
        if isinstance(one, AIMessage) and any(c["id"] == tool_call["id"] for c in one.tool_calls)
    )
    return call_of(tool_call, next(replies, None))


def _question(requests: Sequence[Request]) -> dict[str, Any]:
    """In the form of HumanInTheLoopMiddleware, which front ends know."""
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
    log(
        "error",
        f"The graph was resumed with {decision!r:.60}, which approves nothing. Pass True, False "
        'or {"decisions": […]} with one decision for each request.',
    )
    return Answer(False, reason="The answer could not be used.", by=_BY)


def guard_graph(guard: Guard, graph: Any, wait: bool) -> Any:
    if not isinstance(graph, Pregel):
        raise TypeError(
            f"`langgraph` takes a compiled graph, not a {type(graph).__name__}. "
            "Pass `builder.compile()`."
        )
    tools = [tool for node in _tool_nodes(graph) for tool in node.tools_by_name.values()]
    guard.take_on([brought(tool) for tool in tools])
    guarded = _guarded(graph, GatewayMiddleware(guard, wait))
    return guarded.with_config(callbacks=[Watcher(guard)])


def _tool_nodes(runnable: Any) -> Iterator[ToolNode]:
    if isinstance(runnable, ToolNode):
        yield runnable
    elif isinstance(runnable, Pregel):
        for node in runnable.nodes.values():
            yield from _tool_nodes(node.bound)
    for inner in _inside(runnable).values():
        for part in parts(inner):
            yield from _tool_nodes(part)


def _inside(runnable: Any) -> dict[str, Any]:
    """The fields in which a combination of runnables holds them, one or a list in each."""
    names = next((names for kind, names in _COMBINATIONS if isinstance(runnable, kind)), ())
    return {name: getattr(runnable, name) for name in names}


def _guarded(runnable: Any, middleware: GatewayMiddleware) -> Any:
    """A copy, since the graph may serve other sessions too."""
    if isinstance(runnable, ToolNode):
        return _guarded_node(runnable, middleware)
    if not any(_tool_nodes(runnable)):
        return runnable
    if fields := _inside(runnable):
        for name, inner in fields.items():
            each = [_guarded(part, middleware) for part in parts(inner)]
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
        if outer is None:
            return middleware.invoke(request, handler)
        return outer(request, lambda changed: middleware.invoke(changed, handler))

    async def awrap(request: Any, handler: Any) -> Any:
        if aouter is None:
            return await middleware.ainvoke(request, handler)
        return await aouter(request, lambda changed: middleware.ainvoke(changed, handler))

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
        self._pause(input, config)
        return self._tools()._func(input, config, **injected)

    async def arun(self, input: Any, config: RunnableConfig, **injected: Any) -> Any:
        await aside(lambda: self._pause(input, config))
        return await self._tools()._afunc(input, config, **injected)

    def _tools(self) -> Any:
        # LangGraph looks for subgraphs in the attributes that `run` names, and would go round.
        return self._node

    def _pause(self, input: Any, config: RunnableConfig) -> None:
        calls = self._node._parse_input(input)[0]
        tools = [self._node.tools_by_name.get(call["name"]) for call in calls]
        self._middleware.pause(calls, tools, self._node._extract_state(input, config))
