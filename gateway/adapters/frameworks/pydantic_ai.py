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

from gateway.adapters import hosted
from gateway.adapters.frameworks.guard import Call, Guard, data_or_text, narrowed, on_loop
from gateway.adapters.frameworks.handler import Extra, HostCall
from gateway.adapters.frameworks.tools import ToolSpec, sent_name, uses
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.meter import Metering, copy_with
from gateway.adapters.wire import images_of
from gateway.approval.request import Answer
from gateway.base.caller import Caller
from gateway.base.errors import GatewayError
from gateway.policy import evaluate
from gateway.policy.compiled import ToolPolicy
from gateway.runtime import host
from gateway.runtime.messages import Receipt
from gateway.tooling.jsonform import json_form

_BY = "Pydantic AI resume"
_NEED_THE_AGENT = {"Agent", "ApprovalRequired", "CallDeferred"}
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
            await self.guard.offload(self.guard.begin_run)

    async def prepare_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        self.metering = None
        await self.guard.offload(self._check_tools, request_context)
        await on_loop(self._store_rejections, request_context.messages)
        await self.guard.offload(self.guard.before_request)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        for call in await self.guard.offload(self._after, request_context, response):
            await on_loop(self.guard.refuse, call)
        return response

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        self.sent[call.tool_call_id] = args
        try:
            return await handler(args)
        except evaluate.PolicyRefusal:
            refused = Call(call.tool_call_id, call.tool_name, args)
            raise ToolFailed((await on_loop(self.guard.refuse, refused)).result.content) from None

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any
    ) -> Any:
        if output_context.has_function:
            name = output_context.function_name or "output"
            await self.guard.offload(
                lambda: hosted.check(self.guard.session, name, so="it did not run")
            )
        return output

    def _check_tools(self, request: Any) -> None:
        session, parameters = self.guard.session, request.model_request_parameters
        for native in parameters.native_tools:
            if native.kind != "tool_search":
                hosted.check(session, getattr(native, "id", None), native.kind)
        for tool in parameters.function_tools:
            if tool.name not in self.offered and tool.tool_kind not in _DISCOVERY:
                hosted.check(session, tool.name)
        if not session.has_taken_turn:
            hosted.note_history(session, _results_in(request.messages))

    async def _store_rejections(self, messages: list[Any], caller: Caller) -> None:
        reply = _last_reply(messages)
        calls = {call.id: call for call in _calls(reply)} if reply else {}
        for part in messages[-1].parts:
            denied = isinstance(part, ToolReturnPart) and part.outcome == "denied"
            call = calls.get(part.tool_call_id) if denied else None
            if call and (id := await self.guard.find_request(call, caller)):
                answer = Answer(False, reason=str(part.content), by=_BY)
                await self.guard.decline(call, id, answer, caller)

    def _after(self, request: Any, reply: ModelResponse) -> list[Call]:
        """Charge and record a reply. Returns its calls to tools that the agent does not have."""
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
        self.guard.record_reply(calls, reply.finish_reason, reply.text or "", self.metering)
        known = {tool.name for tool in [*parameters.function_tools, *parameters.output_tools]}
        return [call for call in calls if call.name not in known | self.offered]

    async def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: dict[str, Any],
        ctx: RunContext[Any],
        extra: Extra,
        caller: Caller,
    ) -> Any:
        self.answered.add(ctx.tool_call_id)
        reply, id = _last_reply(ctx.messages), ctx.tool_call_id or ""
        runtime, read = (
            self.guard.session.runtime,
            functools.partial(self._unconverted, name, args, id),
        )
        sent = await host.evaluate(caller, runtime.store, runtime.policy.tools.get(name), read)
        source = (_reply_id(reply), reply.finish_reason) if reply else (None, None)
        call = Call(id, name, sent, *source)
        if not self.wait:
            call = await self._pause(call, reply, ctx.tool_call_approved, caller)
        own, token = HostCall(function), _calling_guard.set(self.guard)
        try:
            receipt = await self.guard.call(call, own, self.wait, caller)
        finally:
            _calling_guard.reset(token)
        return _output(receipt, own, extra)

    def _unconverted(self, name: str, args: dict[str, Any], id: str) -> Any:
        """Return what the model sent, with whatever the agent's hooks have changed since.

        Hooks get converted values, and converting those again would run a validator twice.
        """
        try:
            tool, sent, frozen = self.guard.read(name, self.sent.get(id))
        except evaluate.PolicyRefusal:
            return json_form(args)
        unconverted = {}
        for parameter, value in args.items():
            key, form = sent_name(tool.tool, parameter), json_form(value)
            if key not in frozen.json or form != frozen.json[key]:
                unconverted[key] = form
            elif key in sent:
                unconverted[key] = sent[key]
        return unconverted

    async def _pause(
        self, call: Call, reply: ModelResponse | None, approved: bool, caller: Caller
    ) -> Call:
        guard, edit = self.guard, None
        id = await guard.find_request(call, caller)
        if id is None and approved and reply:
            # With `override_args`, the request is the one for what the model sent.
            original = next((one for one in _calls(reply) if one.id == call.id), call)
            if id := await guard.find_request(original, caller):
                call, edit = original, call.args
        if id and approved:
            await guard.answer(id, Answer(True, args=edit, by=_BY), caller)
            return call
        id = id or await guard.find_request(call, caller, opens=True)
        asked, is_open = await guard.request(id, caller)
        if asked and is_open:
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

    guard: Guard
    name: str

    def validate_json(self, input: Any, **_: Any) -> dict[str, Any]:
        return self.guard.read(self.name, input)[2].typed

    validate_python = validate_json


@dataclass
class _Toolset(WrapperToolset[Any]):
    capability: GatewayCapability

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        own = {name: _spec_of(name, tool) for name, tool in tools.items() if _is_ours(tool)}
        guard = self.capability.guard
        allowed = await guard.offload(guard.adopt, list(own.values()))
        self.capability.offered = set(allowed)
        return {
            name: self._guarded(tool, own[name], allowed[name]) if name in own else tool
            for name, tool in tools.items()
            if name in allowed or name not in own
        }

    def _guarded(self, tool: Any, spec: ToolSpec, policy: ToolPolicy) -> ToolsetTool[Any]:
        capability, definition, name = self.capability, tool.tool_def, spec.name
        source = _source(tool)

        async def call(args: dict[str, Any], ctx: RunContext[Any]) -> Any:
            assert spec.function is not None
            function = functools.partial(spec.function, **dict.fromkeys(spec.filled, ctx))
            return await on_loop(capability.run, name, function, args, ctx, spec.extra)

        # The framework makes an argument of each field of a lone model. A policy sees only one.
        spread = spec.function and source.call_func.__self__.single_arg_name
        own = definition.parameters_json_schema
        schema = policy.offered_schema if spread else narrowed(policy, own) or own
        definition = replace(definition, parameters_json_schema=schema)
        if spec.function:
            tool = _calling(tool, call)
        else:
            tool = _Foreign(**{key: getattr(tool, key) for key in _FIELDS}, original=tool)
        validator: Any = _Validator(capability.guard, name)
        guarded: ToolsetTool[Any] = replace(tool, tool_def=definition, args_validator=validator)
        return guarded

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        capability = self.capability
        if isinstance(tool, _Foreign):
            original = tool.original

            async def function(**arguments: Any) -> Any:
                typed = original.args_validator.validate_python(arguments)
                return await self.wrapped.call_tool(name, typed, ctx, original)

            return await on_loop(capability.run, name, function, tool_args, ctx, None)
        # Call through the agent's own wrappers, so that the gateway checks their changes too.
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
        return copy_with(model, models=[_on_metered_client(metering, one) for one in model.models])
    if isinstance(model, WrapperModel):
        inner = _on_metered_client(metering, model.wrapped)
        return model if inner is model.wrapped else copy_with(model, wrapped=inner)
    own = getattr(model, "_provider", None)
    provider = metering.with_clients(own, "_client")
    return model if provider is own else copy_with(model, _provider=provider)


def _is_ours(tool: ToolsetTool[Any]) -> bool:
    return tool.tool_def.kind != "external" and tool.tool_def.tool_kind not in _DISCOVERY


def _source(tool: Any) -> Any:
    return _source(tool.source_tool) if hasattr(tool, "source_tool") else tool


def _calling(tool: Any, call: Callable[..., Any]) -> Any:
    if hasattr(tool, "source_tool"):
        return replace(tool, source_tool=_calling(tool.source_tool, call))
    return replace(tool, call_func=call)


def _spec_of(name: str, tool: ToolsetTool[Any]) -> ToolSpec:
    source, description = _source(tool), tool.tool_def.description or ""
    plan = (
        getattr(source.call_func, "__self__", None) if type(source) is FunctionToolsetTool else None
    )
    if plan is None:
        return ToolSpec(name, description, None, schema=source.tool_def.parameters_json_schema)
    function = unwrapped(plan.function)
    typed = plan.parameter_fields or plan.single_arg_name or not plan.json_schema.get("properties")
    used = set(uses(function, "pydantic_ai"))
    needed = min(used & _NEED_THE_AGENT, default=None)
    return ToolSpec(
        name,
        description,
        function,
        schema=None if typed else plan.json_schema,
        filled=tuple(inspect.signature(function).parameters)[:1] if plan.takes_ctx else (),
        needs=needed and f"it needs the running agent, for `{needed}`",
        extra="metadata" if "ToolReturn" in used else None,
    )


def _output(receipt: Receipt, own: HostCall, extra: Extra) -> Any:
    result = receipt.result
    if not result.ok:
        raise ToolFailed(result.content)
    if result.value is None:
        return data_or_text(receipt)
    others = None
    if extra:
        result, others = result._replace(value=result.value[0]), result.value[1]
    if isinstance(own.returned, ToolReturn):
        others = {"metadata": own.returned.metadata, "tools": own.returned.tools}
    output = data_or_text(receipt._replace(result=result))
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
