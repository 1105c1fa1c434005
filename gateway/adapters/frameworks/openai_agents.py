"""The OpenAI Agents SDK: a copy of an agent, and of each agent that it can reach."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    RunConfig,
    ToolSearchTool,
)
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.mcp.util import MCPUtil
from agents.run_internal import turn_resolution
from agents.tool_context import ToolContext

from gateway.adapters import hosted
from gateway.adapters.billing import Recent
from gateway.adapters.frameworks.guard import Call, Guard, narrowed, on_loop
from gateway.adapters.frameworks.handler import HostCall
from gateway.adapters.frameworks.openai_agents_models import BY, Hooks, decision, unguarded
from gateway.adapters.frameworks.tools import ToolSpec, referenced_values
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import Json, images_of, member
from gateway.approval.request import Answer
from gateway.base.caller import Caller
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dump_text
from gateway.policy.compiled import ToolPolicy
from gateway.tooling.signature import type_hints


def guard_agent(guard: Guard, agent: Any, wait: bool) -> Any:
    if not isinstance(agent, Agent):
        raise TypeError(f"`openai_agents` takes an Agent, not a {type(agent).__name__}.")
    if isinstance(agent, _Guarded):
        raise TypeError("This agent is guarded already. For another session, pass the original.")
    copies = _AgentCopies(guard, wait)
    members = list(_members(agent, set()))
    for one in members:
        copies.refuse_hosted(one.tools)
    guard.adopt([_spec_of(t) for one in members for t in one.tools if isinstance(t, FunctionTool)])
    return copies.guarded(agent)


def _members(agent: Any, seen: set[int]) -> Iterator[Agent[Any]]:
    if isinstance(agent, Agent) and not isinstance(agent, _Guarded) and id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        for other in [*agent.handoffs, *agent.tools]:
            reference = getattr(other, "_agent_ref", None)
            inner = reference() if reference else getattr(other, "_agent_instance", other)
            yield from _members(inner, seen)


def _spec_of(tool: FunctionTool) -> ToolSpec:
    name, function = tool.qualified_name, getattr(tool, "__wrapped__", None)
    if function is None:
        needs = "it runs another agent" if tool._is_agent_tool else None
        return ToolSpec(name, tool.description, None, schema=tool.params_json_schema, needs=needs)
    function = unwrapped(function)
    first = next(iter(inspect.signature(function).parameters), "")
    hint = type_hints(function, name).get(first)
    takes_context = getattr(hint, "__name__", "") in ("RunContextWrapper", "ToolContext")
    needs = "it runs another agent" if _delegates(tool) else None
    filled = (first,) if takes_context else ()
    return ToolSpec(name, tool.description, function, filled=filled, needs=needs)


def _delegates(tool: Any) -> list[Agent[Any]]:
    """Return the agents that a tool's function names."""
    return [
        one
        for one in referenced_values(getattr(tool, "__wrapped__", None))
        if isinstance(one, Agent)
    ]


class _GuardedList:
    """An agent's list in which every other agent is guarded, whenever it was added."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, kind: type | None = None) -> Any:
        if agent is None:
            return self
        items = vars(agent)[self._name]
        items[:] = map(agent._copies.guarded, items)
        return items

    def __set__(self, agent: Any, items: Any) -> None:
        vars(agent)[self._name] = list(items)


class _Guarded:
    """Mixed into an agent's class, so that clones and later changes are guarded too."""

    _copies: _AgentCopies

    handoffs, tools = _GuardedList("handoffs"), _GuardedList("tools")

    @property
    def hooks(self) -> Hooks:
        hooks: Hooks = vars(self)["hooks"]
        return hooks

    @hooks.setter
    def hooks(self, own: Any) -> None:
        own = own.own if isinstance(own, Hooks) else own
        vars(self)["hooks"] = Hooks(self._copies.guard, self._copies.wait, own)

    async def get_all_tools(self, run_context: Any) -> list[Any]:
        config = _run_config()
        tools = await super().get_all_tools(run_context)  # type: ignore[misc]
        if config is not None:
            # Otherwise a call to a hidden tool would end the run, unrecorded and uncharged.
            config.tool_not_found_behavior = "return_error_to_model"
        offered = await self._copies.guard.offload(self._copies.offer, tools)
        self.hooks.expect(run_context, offered, config.model if config else None)
        return offered


def _run_config() -> RunConfig | None:
    """Find the run's configuration, which the SDK shows to neither an agent nor its hooks."""
    frame = inspect.currentframe()
    while frame is not None:
        in_sdk = frame.f_globals.get("__name__", "").startswith("agents.")
        if in_sdk and isinstance(config := frame.f_locals.get("run_config"), RunConfig):
            return config
        frame = frame.f_back
    return None


class _AgentCopies:
    """The guarded copies of one agent and of the agents that it hands work to."""

    def __init__(self, guard: Guard, wait: bool) -> None:
        self.guard, self.wait = guard, wait
        self.failed = Recent()  # by the id of the call
        self._made: dict[int, tuple[Any, Any]] = {}  # by the id of the original, which is kept

    def guarded(self, target: Any) -> Any:
        """Guard an agent, a handoff or an agent tool. A guarded agent keeps its own session."""
        make: Callable[[Any], Any]
        if isinstance(target, Agent) and not isinstance(target, _Guarded):
            make = self._agent
        elif isinstance(target, Handoff):
            make = self._handoff
        elif isinstance(target, FunctionTool) and target._is_agent_tool:
            make = self._agent_tool
        else:
            return target
        if id(target) not in self._made:
            made = make(target)
            self._made[id(target)] = self._made[id(made)] = (target, made)
        return self._made[id(target)][1]

    def _agent(self, original: Agent[Any]) -> Any:
        kind = type(original)
        agent: Any = object.__new__(type(kind.__name__, (_Guarded, kind), {"_copies": self}))
        vars(agent).update(vars(original), tools=list(original.tools))
        agent.handoffs, agent.hooks = original.handoffs, original.hooks
        return agent

    def _handoff(self, original: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: Any, arguments: str) -> Any:
            return self.guarded(await original.on_invoke_handoff(context, arguments))

        handoff = copy.copy(original)
        handoff.on_invoke_handoff = invoke
        if original._agent_ref and (target := original._agent_ref()):
            handoff._agent_ref = weakref.ref(self.guarded(target))
        return handoff

    def _agent_tool(self, original: FunctionTool) -> FunctionTool:
        """`as_tool` keeps its agent in a closure."""
        tool: Any = copy.copy(original)
        agent = tool._agent_instance
        if isinstance(agent, _Guarded):
            return original
        tool._agent_instance = self.guarded(agent)
        run = _with_replaced(_invoker(tool), agent, tool._agent_instance)
        if run is None:
            raise GatewayError(
                f"The agent behind `{tool.name}` can't be guarded from outside. Guard it first: "
                "`session.openai_agents(agent).as_tool(…)`."
            )
        tool.on_invoke_tool._invoke_tool_impl = run
        guarded: FunctionTool = tool
        return guarded

    def refuse_hosted(self, tools: list[Any]) -> None:
        for tool in tools:
            if not isinstance(tool, FunctionTool | ToolSearchTool):
                label = member(vars(tool), "tool_config").get("server_label")
                hosted.check(self.guard.session, label, tool.name.removeprefix("hosted_"))

    def offer(self, tools: list[Any]) -> list[Any]:
        self.refuse_hosted(tools)
        own = {id(tool): _spec_of(tool) for tool in tools if isinstance(tool, FunctionTool)}
        allowed = self.guard.adopt(list(own.values()))
        return [
            self._tool(tool, own[id(tool)], allowed[tool.qualified_name])
            if isinstance(tool, FunctionTool)
            else tool
            for tool in tools
            if not isinstance(tool, FunctionTool) or tool.qualified_name in allowed
        ]

    def _tool(self, original: FunctionTool, spec: ToolSpec, policy: ToolPolicy) -> FunctionTool:
        for agent in _delegates(original):
            if not isinstance(agent, _Guarded):
                raise unguarded(original.name, agent)
        guard, tool = self.guard, copy.copy(original)
        invoke_original = _with_replaced(_invoker(original), MCPUtil, _MCPUtil) or _invoker(
            original
        )

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            function = spec.function or functools.partial(_as_json, invoke_original, context)
            own = HostCall(functools.partial(function, **dict.fromkeys(spec.filled, context)))
            call = Call(context.tool_call_id, spec.name, arguments)
            if not self.wait and decision(context, context.agent, context.tool_call)[0]:
                await on_loop(self._approve, call)
            if tool._is_agent_tool and _is_paused(context):
                call = Call("", call.name, call.args)  # the sub-agent resumes as a new call
            result = (await on_loop(guard.call, call, own, self.wait)).result
            self.failed.add(context.tool_call_id, not result.ok)
            if not (images := images_of(result)):
                return result.content
            pictures = [{"type": "image", "image_url": image.url} for image in images]
            return [{"type": "text", "text": result.content}, *pictures]

        async def needs_approval(context: Any, arguments: Json, call_id: str) -> bool:
            call = Call(call_id, spec.name, arguments)
            if await on_loop(self._must_pause, call):
                return True
            own: Any = original.needs_approval
            verdict = own(context, arguments, call_id) if callable(own) else own
            return bool(await verdict if inspect.isawaitable(verdict) else verdict)

        tool.on_invoke_tool = invoke
        # A denial fits no schema, and the SDK would end the run over it.
        tool.output_json_schema = tool._output_type_adapter = None
        if not self.wait:
            tool.needs_approval = needs_approval
        if schema := narrowed(policy, tool.params_json_schema):
            tool.params_json_schema = schema
            tool.strict_json_schema &= not policy.entry.schema_
        return tool

    async def _must_pause(self, call: Call, caller: Caller) -> bool:
        id = await self.guard.find_request(call, caller, opens=True)
        return (await self.guard.request(id, caller))[1]

    async def _approve(self, call: Call, caller: Caller) -> None:
        id = await self.guard.find_request(call, caller)
        if id is None and (id := await self.guard.find_request(call, caller, opens=True)):
            # From `always_approve`, which is a grant, and so does not cover every reason to ask.
            request, _ = await self.guard.request(id, caller)
            id = id if request and request.grantable else None
        if id:
            await self.guard.answer(id, Answer(True, by=BY), caller)


_sdk_final_output = turn_resolution.check_for_final_output_from_tools


async def _final_output(agent: Any, results: list[Any], context: Any) -> Any:
    """Under `stop_on_first_tool` and the like, a denial would pass for the run's answer."""
    ids = (result.run_item.call_id for result in results if result.run_item)
    failed = isinstance(agent, _Guarded) and any(map(agent._copies.failed.get, ids))
    return await _sdk_final_output(agent, [] if failed else results, context)


vars(turn_resolution)["check_for_final_output_from_tools"] = _final_output


def _invoker(tool: FunctionTool) -> Any:
    """Return what the SDK would run, without the layer that turns its failures into text."""
    return getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool)


def _with_replaced(function: Any, old: Any, new: Any) -> Any:
    """Copy a closure with `new` in the place of `old`. None if the closure does not hold `old`."""
    cells, theirs = getattr(function, "__closure__", None) or (), types.CellType(old)
    if theirs not in cells:
        return None
    closure = tuple(types.CellType(new) if cell == theirs else cell for cell in cells)
    return types.FunctionType(function.__code__, function.__globals__, closure=closure)


class _MCPUtil(MCPUtil):
    """The SDK drops a result's error flag, and shows the whole result only to this method."""

    @classmethod
    async def _extract_custom_data(cls, **call: Any) -> dict[str, Any] | None:
        if (result := call["result"]).is_error:
            raise RuntimeError("\n".join(b.text for b in result.content if b.type == "text"))
        return await super()._extract_custom_data(**call)


async def _as_json(invoke: Callable[..., Any], context: Any, /, **arguments: Any) -> Any:
    return await invoke(context, dump_text(arguments))


def _is_paused(context: ToolContext[Any]) -> bool:
    """Whether this call's sub-agent has stopped for an approval of its own."""
    scope = get_agent_tool_state_scope(context)
    call = context.tool_call
    return call is not None and peek_agent_tool_run_result(call, scope_id=scope) is not None
