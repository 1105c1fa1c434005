"""The OpenAI Agents SDK's model requests and replies."""

from __future__ import annotations

import itertools
import weakref
from contextvars import ContextVar
from typing import Any

from agents import (
    AgentHooks,
    FunctionTool,
    Handoff,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    ToolApprovalItem,
)
from agents.models import get_default_model
from agents.run_internal import run_loop, turn_preparation

from gateway.adapters import hosted, openai_responses
from gateway.adapters.frameworks.guard import Call, Guard, on_loop
from gateway.adapters.frameworks.handler import host_calls
from gateway.adapters.meter import Metering
from gateway.adapters.wire import Json, count, plain, qualified
from gateway.approval.request import Answer
from gateway.base.caller import Caller
from gateway.base.errors import GatewayError

BY = "OpenAI Agents resume"
_ANSWERED = "_gateway_answered"  # on a context, which a later run may be given again
_metering: ContextVar[Metering | None] = ContextVar("gateway_metering", default=None)


def unguarded(tool: str, agent: Any) -> GatewayError:
    return GatewayError(
        f"`{tool}` uses the agent `{agent.name}`, which would go round the gateway. Guard it too: "
        "`agent = session.openai_agents(agent)`."
    )


def _get_model(agent: Any, run_config: Any) -> Any:
    """Meter the model at the one place where the SDK picks it from the agent or the run."""
    model, hooks = turn_preparation.get_model(agent, run_config), agent.hooks
    if not isinstance(hooks, Hooks):
        if (agent.tools or agent.mcp_servers) and (running := host_calls.get(None)):
            raise unguarded(next(iter(running)), agent)
        return model
    metering = Metering(hooks.guard.session)
    _metering.set(metering)
    # Any other class may keep state, such as a connection, which a copy would lose.
    plain_kind = type(model) in (OpenAIChatCompletionsModel, OpenAIResponsesModel)
    return metering.with_clients(model, "_client") if plain_kind else model


vars(run_loop)["get_model"] = _get_model


def decision(context: Any, agent: Any, raw: Any) -> tuple[bool | None, str | None]:
    """Return a person's answer to this call from the run's state, and any reason."""
    item = ToolApprovalItem(agent=agent, raw_item=raw)
    if not item.call_id:
        return None, None
    names = (item.tool_name, item.call_id)
    said = context.get_approval_status(
        *names, tool_lookup_key=item.tool_lookup_key, current_invocation=item
    )
    refused = said is False
    return said, context.get_rejection_message(*names, existing_pending=item) if refused else None


class Hooks(AgentHooks[Any]):
    """Counts an agent's requests and replies, then calls the agent's own hooks."""

    def __init__(self, guard: Guard, wait: bool, own: AgentHooks[Any] | None) -> None:
        self.guard, self._wait, self.own = guard, wait, own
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
        items = plain(input_items)
        if not self._wait:
            await on_loop(self._store_rejections, context, agent, items)
        await self.guard.offload(self._before, context, items)
        if self.own:
            await self.own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        for call in await self.guard.offload(self._after, context, agent, response):
            await on_loop(self.guard.refuse, call)
        if self.own:
            await self.own.on_llm_end(context, agent, response)

    async def _store_rejections(
        self, context: Any, agent: Any, items: list[Json], caller: Caller
    ) -> None:
        for item in _latest_calls(items):
            id = await self.guard.find_request(call := _call(item), caller)
            if id and (await self.guard.request(id, caller))[0]:
                said, reason = decision(context, agent, item)
                if said is False:
                    await self.guard.decline(call, id, Answer(False, reason=reason, by=BY), caller)

    def _before(self, context: Any, items: list[Json]) -> None:
        # Filters may end any request with a user's message, so that alone is no new prompt.
        is_first = vars(context).pop(_ANSWERED, False) or context.usage.requests == 0
        if is_first and items and not _is_output(items[-1]):
            self.guard.begin_run()
        hosted.note_history(self.guard.session, items)
        self.guard.before_request()

    def _after(self, context: Any, agent: Any, response: Any) -> list[Call]:
        """Charge and record a reply. Returns its calls to tools that the agent does not have."""
        tools, model = self._runs[id(context)]
        model = model or agent.model or get_default_model()
        name = model if isinstance(model, str) else getattr(model, "model", type(model).__name__)
        items, usage = plain(response.output), response.usage
        source: Json = next(
            (item["provider_data"] for item in items if "provider_data" in item), {}
        )
        cached = usage.input_tokens_details
        self.guard.charge(
            str(name).removeprefix("openai/"),
            response.response_id or source.get("response_id"),
            {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "cache_read_tokens": count(cached.cached_tokens),
                "cache_write_tokens": count(getattr(cached, "cache_write_tokens", 0)),
                "web_searches": sum(item.get("type") == "web_search_call" for item in items),
            },
            _metering.get(),
        )
        hosted.note_blocks(self.guard.session, items)
        for item in items:
            if item.get("type") == "custom_tool_call":
                hosted.note(self.guard.session, item["name"], item)
        turn = openai_responses.read({"output": items, "status": "completed"}).turn
        calls = [_call(item) for item in items if item.get("type") == "function_call"]
        self.guard.record_reply(calls, turn.stop, turn.text, _metering.get())
        vars(context)[_ANSWERED] = not calls
        handoffs = {
            target.tool_name if isinstance(target, Handoff) else Handoff.default_tool_name(target)
            for target in agent.handoffs
        }
        return [call for call in calls if call.name not in tools and call.name not in handoffs]


def _latest_calls(items: list[Json]) -> list[Json]:
    """Return the calls of the last reply."""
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
