"""The OpenAI Agents SDK: a copy of an agent, and of each agent that it can reach."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    Handoff,
    RunConfig,
    ToolApprovalItem,
    ToolSearchTool,
)
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.models import get_default_model
from agents.tool_context import ToolContext

from gateway.adapters import hosted, openai_responses
from gateway.adapters.frameworks.guard import Call, Guard, aside, narrowed
from gateway.adapters.frameworks.handler import Live
from gateway.adapters.frameworks.tools import Brought, mentioned
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import Json, count, images_of, member, plain, qualified
from gateway.approval.request import Answer
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dump_text
from gateway.policy.compiled import ToolPolicy
from gateway.tooling.signature import type_hints

_BY = "OpenAI Agents resume"


def guard_agent(guard: Guard, agent: Any, wait: bool) -> Any:
    if not isinstance(agent, Agent):
        raise TypeError(f"`openai_agents` takes an Agent, not a {type(agent).__name__}.")
    if isinstance(agent, _Guarded):
        raise TypeError("This agent is guarded already. For another session, pass the original.")
    team = _Team(guard, wait)
    members = list(_members(agent, set()))
    for one in members:
        team.refuse_hosted(one.tools)
    guard.take_on(
        [_brought(t) for one in members for t in one.tools if isinstance(t, FunctionTool)]
    )
    return team.guarded(agent)


def _members(agent: Any, seen: set[int]) -> Iterator[Agent[Any]]:
    if isinstance(agent, Agent) and not isinstance(agent, _Guarded) and id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        for other in [*agent.handoffs, *agent.tools]:
            reference = getattr(other, "_agent_ref", None)
            inner = reference() if reference else getattr(other, "_agent_instance", other)
            yield from _members(inner, seen)


def _brought(tool: FunctionTool) -> Brought:
    name, function = tool.qualified_name, getattr(tool, "__wrapped__", None)
    if function is None:
        needs = "it runs another agent" if tool._is_agent_tool else None
        return Brought(name, tool.description, None, schema=tool.params_json_schema, needs=needs)
    function = unwrapped(function)
    first = next(iter(inspect.signature(function).parameters), "")
    hint = type_hints(function, name).get(first)
    takes_context = getattr(hint, "__name__", "") in ("RunContextWrapper", "ToolContext")
    needs = "it runs another agent" if _delegates(tool) else None
    filled = (first,) if takes_context else ()
    return Brought(name, tool.description, function, filled=filled, needs=needs)


def _delegates(tool: Any) -> list[Agent[Any]]:
    """The agents that a tool's function names."""
    return [one for one in mentioned(getattr(tool, "__wrapped__", None)) if isinstance(one, Agent)]


class _GuardedList:
    """An agent's list in which every other agent is guarded, whenever it was added."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, kind: type | None = None) -> Any:
        if agent is None:
            return self
        items = vars(agent)[self._name]
        items[:] = map(agent._team.guarded, items)
        return items

    def __set__(self, agent: Any, items: Any) -> None:
        vars(agent)[self._name] = list(items)


class _Guarded:
    """Mixed into an agent's class, so that it holds for clones and for later changes too."""

    _team: _Team

    handoffs, tools = _GuardedList("handoffs"), _GuardedList("tools")

    @property
    def hooks(self) -> _Hooks:
        hooks: _Hooks = vars(self)["hooks"]
        return hooks

    @hooks.setter
    def hooks(self, own: Any) -> None:
        vars(self)["hooks"] = _Hooks(self._team, own.own if isinstance(own, _Hooks) else own)

    async def get_all_tools(self, run_context: Any) -> list[Any]:
        config = _run_config()
        tools = await super().get_all_tools(run_context)  # type: ignore[misc]
        if config is not None:
            # Otherwise a call to a hidden tool would end the run, unrecorded and uncharged.
            config.tool_not_found_behavior = "return_error_to_model"
        offered = await aside(lambda: self._team.offer(tools))
        self.hooks.expect(run_context, offered, config.model if config else None)
        return offered


def _run_config() -> RunConfig | None:
    """The SDK shows it to neither an agent nor its hooks, though it may name the model."""
    frame = inspect.currentframe()
    while frame is not None:
        in_sdk = frame.f_globals.get("__name__", "").startswith("agents.")
        if in_sdk and isinstance(config := frame.f_locals.get("run_config"), RunConfig):
            return config
        frame = frame.f_back
    return None


class _Team:
    """The guarded copies of one agent and of those that it hands work to."""

    def __init__(self, guard: Guard, wait: bool) -> None:
        self.guard, self.wait = guard, wait
        self._copies: dict[int, tuple[Any, Any]] = {}  # by the id of the original, which is kept

    def guarded(self, target: Any) -> Any:
        """Of an agent, or of a way to one. One that has a session of its own keeps it."""
        make: Callable[[Any], Any]
        if isinstance(target, Agent) and not isinstance(target, _Guarded):
            make = self._agent
        elif isinstance(target, Handoff):
            make = self._handoff
        elif isinstance(target, FunctionTool) and target._is_agent_tool:
            make = self._agent_tool
        else:
            return target
        if id(target) not in self._copies:
            made = make(target)
            self._copies[id(target)] = self._copies[id(made)] = (target, made)
        return self._copies[id(target)][1]

    def _agent(self, original: Agent[Any]) -> Any:
        kind = type(original)
        agent: Any = object.__new__(type(kind.__name__, (_Guarded, kind), {"_team": self}))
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
        agent, run = tool._agent_instance, _invoker(tool)
        if isinstance(agent, _Guarded):
            return original
        cells = getattr(run, "__closure__", None) or ()
        if types.CellType(agent) not in cells:
            raise GatewayError(
                f"The agent behind `{tool.name}` can't be guarded from outside. Guard it first: "
                "`session.openai_agents(agent).as_tool(…)`."
            )
        tool._agent_instance = self.guarded(agent)
        theirs, ours = types.CellType(agent), types.CellType(tool._agent_instance)
        closure = tuple(ours if cell == theirs else cell for cell in cells)
        run = types.FunctionType(run.__code__, run.__globals__, closure=closure)
        tool.on_invoke_tool._invoke_tool_impl = run
        guarded: FunctionTool = tool
        return guarded

    def refuse_hosted(self, tools: list[Any]) -> None:
        for tool in tools:
            if not isinstance(tool, FunctionTool | ToolSearchTool):
                label = member(vars(tool), "tool_config").get("server_label")
                hosted.check(self.guard.conversation, label, tool.name.removeprefix("hosted_"))

    def offer(self, tools: list[Any]) -> list[Any]:
        self.refuse_hosted(tools)
        allowed = self.guard.take_on([_brought(t) for t in tools if isinstance(t, FunctionTool)])
        return [
            self._tool(tool, allowed[tool.qualified_name])
            if isinstance(tool, FunctionTool)
            else tool
            for tool in tools
            if not isinstance(tool, FunctionTool) or tool.qualified_name in allowed
        ]

    def _tool(self, original: FunctionTool, policy: ToolPolicy) -> FunctionTool:
        for agent in _delegates(original):
            if not isinstance(agent, _Guarded):
                raise GatewayError(
                    f"`{original.name}` uses the agent `{agent.name}`, which would go round the "
                    "gateway. Guard it too: `agent = session.openai_agents(agent)`."
                )
        guard, brought, tool = self.guard, _brought(original), copy.copy(original)
        invoke_original = _invoker(original)

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            function = brought.function or functools.partial(_as_json, invoke_original, context)
            own = Live(functools.partial(function, **dict.fromkeys(brought.filled, context)))
            call = Call(context.tool_call_id, brought.name, arguments)
            if not self.wait and _decision(context, context.agent, context.tool_call)[0]:
                await aside(lambda: self._approve(call))
            if tool._is_agent_tool and _is_paused(context):
                call = Call("", call.name, call.args)  # it goes on, as a call of its own
            result = await guard.acall(call, own, self.wait)
            if not (images := images_of(result)):
                return result.content
            pictures = [{"type": "image", "image_url": image.url} for image in images]
            return [{"type": "text", "text": result.content}, *pictures]

        async def needs_approval(context: Any, arguments: Json, call_id: str) -> bool:
            call = Call(call_id, brought.name, arguments)
            if await aside(lambda: guard.is_open(guard.park(call))):
                return True
            own: Any = original.needs_approval
            verdict = own(context, arguments, call_id) if callable(own) else own
            return bool(await verdict if inspect.isawaitable(verdict) else verdict)

        tool.on_invoke_tool = invoke
        if not self.wait:
            tool.needs_approval = needs_approval
        if schema := narrowed(policy, tool.params_json_schema):
            tool.params_json_schema = schema
            tool.strict_json_schema &= not policy.entry.schema_
        return tool

    def _approve(self, call: Call) -> None:
        id = self.guard.park(call, ask=False)
        if id is None and (id := self.guard.park(call)):
            # From `always_approve`, which is a grant, and so does not cover every reason to ask.
            request = self.guard.request(id)
            id = id if request and request.grantable else None
        if id:
            self.guard.answer(id, Answer(True, by=_BY))


def _invoker(tool: FunctionTool) -> Any:
    """What the SDK would run, without the layer that turns its failures into text."""
    return getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool)


def _as_json(invoke: Callable[..., Any], context: Any, /, **arguments: Any) -> Any:
    return invoke(context, dump_text(arguments))


def _is_paused(context: ToolContext[Any]) -> bool:
    """Whether this call's sub-agent has stopped for an approval of its own."""
    scope = get_agent_tool_state_scope(context)
    call = context.tool_call
    return call is not None and peek_agent_tool_run_result(call, scope_id=scope) is not None


def _decision(context: Any, agent: Any, raw: Any) -> tuple[bool | None, str | None]:
    """What a person said of this call in the run's state, if anything, and why."""
    item = ToolApprovalItem(agent=agent, raw_item=raw)
    if not item.call_id:
        return None, None
    names = (item.tool_name, item.call_id)
    said = context.get_approval_status(
        *names, tool_lookup_key=item.tool_lookup_key, current_invocation=item
    )
    refused = said is False
    return said, context.get_rejection_message(*names, existing_pending=item) if refused else None


class _Hooks(AgentHooks[Any]):
    """Counts an agent's requests and replies, then calls the agent's own hooks."""

    def __init__(self, team: _Team, own: AgentHooks[Any] | None) -> None:
        self._guard, self._wait, self.own = team.guard, team.wait, own
        self._runs: dict[int, tuple[dict[str, FunctionTool], Any]] = {}
        for name in ("on_start", "on_end", "on_handoff", "on_tool_start", "on_tool_end"):
            if own is not None:
                setattr(self, name, getattr(own, name))

    def expect(self, context: Any, tools: list[Any], model: Any) -> None:
        if id(context) not in self._runs:
            weakref.finalize(context, self._runs.pop, id(context), None)
        functions = {t.qualified_name: t for t in tools if isinstance(t, FunctionTool)}
        self._runs[id(context)] = (functions, model)

    async def on_llm_start(
        self, context: Any, agent: Any, system_prompt: str | None, input_items: list[Any]
    ) -> None:
        await aside(lambda: self._before(context, agent, plain(input_items)))
        if self.own:
            await self.own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        await aside(lambda: self._after(context, agent, response))
        if self.own:
            await self.own.on_llm_end(context, agent, response)

    def _before(self, context: Any, agent: Any, items: list[Json]) -> None:
        for item in [] if self._wait else _latest_calls(items):
            call = _call(item)
            if (id := self._guard.park(call, ask=False)) and self._guard.request(id):
                said, reason = _decision(context, agent, item)
                if said is False:
                    self._guard.decline(call, reason, _BY)
        if items and items[-1].get("role") == "user":
            self._guard.begin_run()
        self._guard.before_request()

    def _after(self, context: Any, agent: Any, response: Any) -> None:
        tools, model = self._runs[id(context)]
        model = model or agent.model or get_default_model()
        name = model if isinstance(model, str) else getattr(model, "model", type(model).__name__)
        items, usage = plain(response.output), response.usage
        origin: Json = next(
            (item["provider_data"] for item in items if "provider_data" in item), {}
        )
        cached = usage.input_tokens_details
        self._guard.charge(
            str(name).removeprefix("openai/"),
            response.response_id or origin.get("response_id"),
            {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "cache_read_tokens": count(cached.cached_tokens),
                "cache_write_tokens": count(getattr(cached, "cache_write_tokens", 0)),
                "web_searches": sum(item.get("type") == "web_search_call" for item in items),
            },
        )
        hosted.note_blocks(self._guard.conversation, items)
        for item in items:
            if item.get("type") == "custom_tool_call":
                hosted.note(self._guard.conversation, item["name"], item)
        turn = openai_responses.read({"output": items, "status": "completed"}).turn
        calls = [_call(item) for item in items if item.get("type") == "function_call"]
        self._guard.hear(calls, turn.stop, turn.text)
        handoffs = {
            target.tool_name if isinstance(target, Handoff) else Handoff.default_tool_name(target)
            for target in agent.handoffs
        }
        for call in calls:
            if call.name not in tools and call.name not in handoffs:
                self._guard.refuse(call)


def _latest_calls(items: list[Json]) -> list[Json]:
    """Those of the last reply."""
    backwards = itertools.dropwhile(_is_output, reversed(items))
    reply = itertools.takewhile(lambda i: not _is_output(i) and i.get("role") != "user", backwards)
    return [item for item in reply if item.get("type") == "function_call"][::-1]


def _is_output(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")


def _call(item: Json) -> Call:
    name, group = item.get("name", ""), item.get("namespace")
    # A deferred tool is called in a namespace of its own name.
    name = qualified(None if group == name else group, name)
    return Call(item.get("call_id", ""), name, item.get("arguments"))
