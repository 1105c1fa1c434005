"""Pydantic AI, through a capability."""

from __future__ import annotations

import base64
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    ImageUrl,
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    RunContext,
    ToolFailed,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from gateway.adapters import history, hosted
from gateway.adapters.frameworks.guard import Call, Guard, aside, data_or_text, narrowed
from gateway.adapters.frameworks.handler import Extra, Live
from gateway.adapters.frameworks.metering import Metering, changed
from gateway.adapters.frameworks.tools import Brought, sent_name, uses
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import images_of
from gateway.approval.request import Answer
from gateway.base.errors import GatewayError
from gateway.core.types import Result
from gateway.policy import evaluate
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import ToolPolicy
from gateway.runtime.memory import SessionMemory
from gateway.tooling.jsonform import json_form

_BY = "Pydantic AI resume"
_LIVE = {"Agent", "ApprovalRequired", "CallDeferred"}
_DISCOVERY = ("tool-search", "capability-load")  # these only show the model more tools
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
)
_calling_guard: ContextVar[Guard] = ContextVar("gateway_calling_guard")


@dataclass(repr=False, eq=False)
class GatewayCapability(AbstractCapability[Any]):
    guard: Guard
    wait: bool
    offered: set[str] = field(default_factory=set, init=False)
    sent: dict[str | None, Any] = field(default_factory=dict, init=False)  # arguments, by call id
    answered: set[str | None] = field(default_factory=set, init=False)
    metering: Metering | None = field(default=None, init=False)  # of the request under way

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> GatewayCapability:
        return GatewayCapability(self.guard, self.wait)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Toolset(toolset, self)

    def get_wrapper_model(self, model: Model) -> Model:
        self.metering = self.metering or Metering(self.guard.session)
        metered: Model = _on_metered_client(self.metering, model)
        return metered

    async def before_run(self, ctx: RunContext[Any]) -> None:
        # A chat front end sends its prompt as the end of the history.
        last = [part for message in ctx.messages[-1:] for part in message.parts]
        if ctx.prompt is not None or any(isinstance(part, UserPromptPart) for part in last):
            await aside(self.guard.begin_run)

    async def prepare_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        self.metering = None
        await aside(lambda: self._before(request_context))
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        await aside(lambda: self._after(request_context, response))
        return response

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        self.sent[call.tool_call_id] = args
        try:
            return await handler(args)
        except evaluate.Refusal:
            refused = Call(call.tool_call_id, call.tool_name, args)
            raise ToolFailed((await aside(lambda: self.guard.refuse(refused))).content) from None

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any
    ) -> Any:
        if output_context.has_function:
            name = output_context.function_name or "output"
            await aside(lambda: hosted.check(self.guard.session, name, so="it did not run"))
        return output

    def _before(self, request: Any) -> None:
        session, parameters = self.guard.session, request.model_request_parameters
        for native in parameters.native_tools:
            if native.kind != "tool_search":
                hosted.check(session, getattr(native, "id", None), native.kind)
        for tool in parameters.function_tools:
            if tool.name not in self.offered and tool.tool_kind not in _DISCOVERY:
                hosted.check(session, tool.name)
        if not session.under_way:
            history.note(session, _results_in(request.messages))
        reply = _last_reply(request.messages)
        calls = {call.id: call for call in _calls(reply)} if reply else {}
        for part in request.messages[-1].parts:
            denied = isinstance(part, ToolReturnPart) and part.outcome == "denied"
            if denied and part.tool_call_id in calls:
                self.guard.decline(calls[part.tool_call_id], str(part.content), _BY)
        self.guard.before_request()

    def _after(self, request: Any, reply: ModelResponse) -> None:
        counts = {key: getattr(reply.usage, key) for key in _COUNTS}
        model = reply.model_name or request.model.model_name
        self.guard.charge(model, reply.provider_response_id, counts, self.metering)
        parameters, calls = request.model_request_parameters, _calls(reply)
        unchecked = {tool.name for tool in parameters.function_tools} - self.offered
        for part in reply.parts:
            native = isinstance(part, NativeToolCallPart | NativeToolReturnPart)
            name, kind = getattr(part, "tool_name", ""), getattr(part, "tool_kind", None)
            if (native or name in unchecked) and kind not in _DISCOVERY:
                hosted.note(self.guard.session, name, getattr(part, "content", ""))
        self.guard.hear(calls, reply.finish_reason, reply.text or "", self.metering)
        known = {tool.name for tool in [*parameters.function_tools, *parameters.output_tools]}
        for call in calls:
            if call.name not in known and call.name not in self.offered:
                self.guard.refuse(call)

    def read(self, name: str, args: Any) -> tuple[ToolPolicy, dict[str, Any], Frozen]:
        """The tool, and its arguments as sent and as converted. Raises Refusal. No rule runs."""
        runtime, who = self.guard.session.runtime, self.guard.session.identity
        policy, memory = runtime.policy, SessionMemory(runtime.store, runtime.name, who.root)
        tool, sent = evaluate.find_tool(policy, who, name), evaluate.parse_arguments(policy, args)
        return tool, sent, evaluate.freeze(tool, sent, evaluate.bind(policy, who, memory, tool))

    async def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: dict[str, Any],
        ctx: RunContext[Any],
        extra: Extra = None,
    ) -> Any:
        self.answered.add(ctx.tool_call_id)
        reply, id = _last_reply(ctx.messages), ctx.tool_call_id or ""
        sent = await aside(lambda: self._unconverted(name, args, id))
        origin = (_reply_id(reply), reply.finish_reason) if reply else (None, None)
        call = Call(id, name, sent, *origin)
        if not self.wait:
            call = await aside(lambda: self._pause(call, reply, ctx.tool_call_approved))
        own, token = Live(function), _calling_guard.set(self.guard)
        try:
            result = await self.guard.acall(call, own, self.wait)
        finally:
            _calling_guard.reset(token)
        return _output(result, own, extra)

    def _unconverted(self, name: str, args: dict[str, Any], id: str) -> Any:
        """What the model sent, with whatever the agent's hooks have changed since.

        Hooks get converted values, and converting those again would run a validator twice.
        """
        try:
            tool, sent, frozen = self.read(name, self.sent.get(id))
        except evaluate.Refusal:
            return json_form(args)
        unconverted = {}
        for parameter, value in args.items():
            key, form = sent_name(tool.tool, parameter), json_form(value)
            if key not in frozen.json or form != frozen.json[key]:
                unconverted[key] = form
            elif key in sent:
                unconverted[key] = sent[key]
        return unconverted

    def _pause(self, call: Call, reply: ModelResponse | None, approved: bool) -> Call:
        guard, edit = self.guard, None
        id = guard.park(call, ask=False)
        if id is None and approved and reply:
            # With `override_args`, the request is the one for what the model sent.
            original = next((one for one in _calls(reply) if one.id == call.id), call)
            if id := guard.park(original, ask=False):
                call, edit = original, call.args
        if id and approved:
            guard.answer(id, Answer(True, args=edit, by=_BY))
        elif (id := id or guard.park(call)) and guard.is_open(id) and (asked := guard.request(id)):
            raise ApprovalRequired({"id": id, "args": asked.args, "reason": asked.reason})
        return call


def _guarding_delegates(start: Callable[..., Any]) -> Callable[..., Any]:
    """Every run starts at `Agent.iter`. One inside a guarded tool is guarded like its caller."""

    @functools.wraps(start)
    def guarded(agent: Agent[Any, Any], *arguments: Any, **options: Any) -> Any:
        if guard := _calling_guard.get(None):
            given = options.get("capabilities") or ()
            own = [*agent._effective_root_capability().capabilities, *given]
            if not any(isinstance(one, GatewayCapability) for one in own):
                # A pause can't pass out through the tool that runs the agent.
                options["capabilities"] = [*given, GatewayCapability(guard, wait=True)]
        return start(agent, *arguments, **options)

    return guarded


Agent.iter = _guarding_delegates(Agent.iter)  # type: ignore[method-assign]


@dataclass
class _Validator:
    """Gives an agent's hooks the arguments as the gateway reads them, bound ones included."""

    capability: GatewayCapability
    name: str

    def validate_json(self, input: Any, **_: Any) -> dict[str, Any]:
        return self.capability.read(self.name, input)[2].typed

    validate_python = validate_json


@dataclass
class _Toolset(WrapperToolset[Any]):
    capability: GatewayCapability

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        own = {name: _brought(name, tool) for name, tool in tools.items() if _is_ours(tool)}
        allowed = await aside(lambda: self.capability.guard.take_on(list(own.values())))
        self.capability.offered = set(allowed)
        return {
            name: self._guarded(tool, own[name], allowed[name]) if name in own else tool
            for name, tool in tools.items()
            if name in allowed or name not in own
        }

    def _guarded(self, tool: Any, brought: Brought, policy: ToolPolicy) -> ToolsetTool[Any]:
        capability, definition, name = self.capability, tool.tool_def, brought.name
        source = _source(tool)

        async def call(args: dict[str, Any], ctx: RunContext[Any]) -> Any:
            assert brought.function is not None
            function = functools.partial(brought.function, **dict.fromkeys(brought.filled, ctx))
            return await capability.run(name, function, args, ctx, brought.extra)

        # The framework spreads a lone model's fields, but a policy names one argument everywhere.
        spread = brought.function and source.call_func.__self__.single_arg_name
        own = definition.parameters_json_schema
        schema = policy.offered_schema if spread else narrowed(policy, own) or own
        definition = replace(definition, parameters_json_schema=schema)
        if brought.function:
            tool = _calling(tool, call)
        else:
            tool = _Foreign(**{key: getattr(tool, key) for key in _FIELDS}, original=tool)
        validator: Any = _Validator(capability, name)
        guarded: ToolsetTool[Any] = replace(tool, tool_def=definition, args_validator=validator)
        return guarded

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        capability = self.capability
        if isinstance(tool, _Foreign):
            original = tool.original

            def function(**arguments: Any) -> Any:
                typed = original.args_validator.validate_python(arguments)
                return self.wrapped.call_tool(name, typed, ctx, original)

            return await capability.run(name, function, tool_args, ctx)
        # Through the agent's own wrappers, so that the gateway judges what they leave.
        capability.answered.discard(ctx.tool_call_id)
        result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if _is_ours(tool) and ctx.tool_call_id not in capability.answered:
            raise GatewayError(
                f"A toolset answered `{name}` without the gateway. A wrapper toolset must pass on "
                "the `tool` that it is given."
            )
        return result


_FIELDS = ("toolset", "tool_def", "max_retries", "args_validator", "args_validator_func")


@dataclass(kw_only=True)
class _Foreign(ToolsetTool[Any]):
    """A tool that only its toolset can run, such as an MCP server's."""

    original: ToolsetTool[Any]


def _on_metered_client(metering: Metering, model: Any) -> Any:
    # A class of the user's own may keep state, which a copy would lose.
    if not type(model).__module__.startswith("pydantic_ai."):
        return model
    if isinstance(model, FallbackModel):
        return changed(model, models=[_on_metered_client(metering, one) for one in model.models])
    if isinstance(model, WrapperModel):
        inner = _on_metered_client(metering, model.wrapped)
        return model if inner is model.wrapped else changed(model, wrapped=inner)
    own = getattr(model, "_provider", None)
    provider = metering.holder(own, "_client")
    return model if provider is own else changed(model, _provider=provider)


def _is_ours(tool: ToolsetTool[Any]) -> bool:
    return tool.tool_def.kind != "external" and tool.tool_def.tool_kind not in _DISCOVERY


def _source(tool: Any) -> Any:
    return _source(tool.source_tool) if hasattr(tool, "source_tool") else tool


def _calling(tool: Any, call: Callable[..., Any]) -> Any:
    if hasattr(tool, "source_tool"):
        return replace(tool, source_tool=_calling(tool.source_tool, call))
    return replace(tool, call_func=call)


def _brought(name: str, tool: ToolsetTool[Any]) -> Brought:
    source, description = _source(tool), tool.tool_def.description or ""
    plan = (
        getattr(source.call_func, "__self__", None) if type(source) is FunctionToolsetTool else None
    )
    if plan is None:
        return Brought(name, description, None, schema=source.tool_def.parameters_json_schema)
    function = unwrapped(plan.function)
    typed = plan.parameter_fields or plan.single_arg_name or not plan.json_schema.get("properties")
    used = set(uses(function, "pydantic_ai"))
    live = min(used & _LIVE, default=None)
    return Brought(
        name,
        description,
        function,
        schema=None if typed else plan.json_schema,
        filled=tuple(inspect.signature(function).parameters)[:1] if plan.takes_ctx else (),
        needs=live and f"it needs the running agent, for `{live}`",
        extra="metadata" if "ToolReturn" in used else None,
    )


def _output(result: Result, own: Live, extra: Extra) -> Any:
    if not result.ok:
        raise ToolFailed(result.content)
    if result.value is None:
        return data_or_text(result)
    others = None
    if extra:
        result, others = result._replace(value=result.value[0]), result.value[1]
    if isinstance(own.returned, ToolReturn):
        others = {"metadata": own.returned.metadata, "tools": own.returned.tools}
    output = data_or_text(result)
    if images := images_of(result):
        output = [result.content] + [
            BinaryContent(base64.b64decode(image.data), media_type=image.media_type)
            if image.media_type
            else ImageUrl(image.data)
            for image in images
        ]
    return ToolReturn(output, **others) if others else output


def _last_reply(messages: list[Any]) -> ModelResponse | None:
    return next((one for one in reversed(messages) if isinstance(one, ModelResponse)), None)


def _results_in(messages: list[Any]) -> list[dict[str, str]]:
    return [
        {"role": "tool", "content": str(part.content)}
        for message in messages
        for part in message.parts
        if isinstance(part, ToolReturnPart | NativeToolReturnPart)
    ]


def _reply_id(reply: ModelResponse) -> str:
    return f"{reply.provider_response_id} {reply.timestamp.isoformat()}"


def _calls(reply: ModelResponse) -> list[Call]:
    id = _reply_id(reply)
    return [Call(part.tool_call_id, part.tool_name, part.args, id) for part in reply.tool_calls]
