"""LangChain's tools, and the guarded tool that a ToolNode invokes in their place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForToolRun, CallbackManagerForToolRun
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools.base import _is_injected_arg_type, get_all_basemodel_annotations
from langgraph.types import Command
from pydantic import BaseModel

from gateway.adapters.frameworks.guard import Call, Guard, on_loop
from gateway.adapters.frameworks.handler import ByPosition, HostCall, as_list, reply_in
from gateway.adapters.frameworks.langchain_models import GUARDED
from gateway.adapters.frameworks.tools import ToolSpec, uses
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import images_of
from gateway.base.caller import Caller, run_blocking
from gateway.core.types import Result
from gateway.tooling.signature import type_hints

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun", "_parse_input", "_to_args_and_kwargs")
_ONE_TEXT = {"type": "object", "properties": {"__arg1": {"type": "string"}}, "required": ["__arg1"]}
_INFERRED = "langchain_core.utils.pydantic"  # where schemas made from a signature come from
_CALLBACKS = ("callbacks", "run_manager")


def spec_of(tool: BaseTool) -> ToolSpec:
    function, declared = _function(tool), tool.args_schema
    hints, parameters = _hints(function), inspect.signature(function).parameters
    filled = [
        name
        for name, parameter in parameters.items()
        if hints.get(name) is RunnableConfig
        or _is_injected_arg_type(hints.get(name))
        or (name in _CALLBACKS and parameter.default is parameter.empty)
    ]
    model, schema = None, None
    if isinstance(declared, dict):
        schema = declared
    elif declared is None:
        schema = _ONE_TEXT if isinstance(tool, Tool) else None
        model = None if schema else _model(tool, tool.tool_call_schema)
    elif declared.__module__ != _INFERRED or parameters.keys() & _CALLBACKS:
        model = _model(tool, declared)
        fields = get_all_basemodel_annotations(model).items()
        filled += [n for n, hint in fields if n not in filled and _is_injected_arg_type(hint)]
    needed = next(uses(function, "langgraph"), None)
    return ToolSpec(
        tool.name,
        tool.description,
        ByPosition(function) if isinstance(tool, Tool) else function,
        model,
        schema,
        tuple(filled),
        needed and f"it needs the running graph, for `{needed}`",
        "artifact" if tool.response_format == "content_and_artifact" else None,
    )


def _function(tool: BaseTool, *, prefer_async: bool = False) -> Callable[..., Any]:
    kind: Any = type(tool)
    base = next(one for one in (StructuredTool, Tool, BaseTool) if isinstance(tool, one))
    for name in _ENTRY_POINTS:
        if getattr(kind, name) is not getattr(base, name):
            raise TypeError(
                f"The class of `{tool.name}` overrides `{name}`, so the gateway can't tell which "
                "arguments would run. Call it from a function, and give the agent that."
            )
    if isinstance(tool, StructuredTool | Tool) and kind._run is base._run:
        choices = [tool.func, tool.coroutine]
    else:
        overrides_async = kind._arun is not base._arun
        choices = [tool._run, tool._arun if overrides_async else None]
    return unwrapped(next(filter(None, choices[:: -1 if prefer_async else 1])))


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return type_hints(function, "")
    except TypeError:
        return {}  # then LangChain injects nothing either


def _model(tool: BaseTool, declared: Any) -> type[BaseModel]:
    if not issubclass(declared, BaseModel):
        raise TypeError(f"The `args_schema` of `{tool.name}` must be a model of pydantic 2.")
    model: type[BaseModel] = declared
    return model


def message(call: Call, result: Result, artifact: Any = None) -> ToolMessage:
    content: Any = result.content
    if images := images_of(result):
        content = [{"type": "text", "text": content}] + [
            {"type": "image", "base64": image.data, "mime_type": image.media_type}
            if image.media_type
            else {"type": "image", "url": image.data}
            for image in images
        ]
    status = "success" if result.ok else "error"
    return ToolMessage(
        content, tool_call_id=call.id, name=call.name, status=status, artifact=artifact
    )


class GuardedTool(BaseTool):
    """Takes what a ToolNode would give the tool, so that injection and callbacks work as ever."""

    original: BaseTool
    func: Any  # a ToolNode reads what to inject from its annotations
    guard: Guard
    call: Call
    wait: bool

    @classmethod
    def of(cls, tool: BaseTool, guard: Guard, call: Call, wait: bool) -> GuardedTool:
        return cls(
            name=tool.name,
            description=tool.description,
            callbacks=tool.callbacks,
            tags=tool.tags,
            metadata={**(tool.metadata or {}), GUARDED: True},
            original=tool,
            func=getattr(tool, "func", None) or getattr(tool, "coroutine", None),
            guard=guard,
            call=call,
            wait=wait,
        )

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.original.get_input_schema(config)

    def _filter_injected_args(self, tool_input: dict[str, Any]) -> dict[str, Any]:
        return self.original._filter_injected_args(tool_input)

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        return (tool_input,), {}

    def _run(
        self, given: Any, config: RunnableConfig, run_manager: CallbackManagerForToolRun
    ) -> Any:
        return run_blocking(self._call(given, config, run_manager, Caller()))

    async def _arun(
        self, given: Any, config: RunnableConfig, run_manager: AsyncCallbackManagerForToolRun
    ) -> Any:
        return await on_loop(self._call, given, config, run_manager)

    async def _call(
        self, given: dict[str, Any], config: RunnableConfig, manager: Any, caller: Caller
    ) -> Any:
        tool = spec_of(self.original)
        await self.guard.run_store_work(lambda: self.guard.adopt([tool]), caller)
        function = _function(self.original, prefer_async=caller.is_async)
        if caller.is_async and not inspect.iscoroutinefunction(function):
            manager = manager.get_sync()
        hints, parameters = _hints(function), inspect.signature(function).parameters
        context = {name: given[name] for name in tool.filled if name in given}
        for name in parameters:
            hint = hints.get(name)
            if hint is RunnableConfig:
                context[name] = config
            elif name in _CALLBACKS:
                context[name] = manager if name == "run_manager" else manager.get_child()
            elif "InjectedToolCallId" in repr(getattr(hint, "__metadata__", "")):
                context[name] = self.call.id
        function = functools.partial(function, **context)
        sent = {name: value for name, value in given.items() if name not in tool.filled}
        own = HostCall(ByPosition(function) if isinstance(self.original, Tool) else function)
        receipt = await self.guard.call(replace(self.call, args=sent), own, self.wait, caller)
        return self._output(own, receipt.result)

    def _output(self, own: HostCall, result: Result) -> Any:
        if not result.ok or result.value is None:
            return message(self.call, result)
        returned, artifact = own.returned, None
        if self.original.response_format == "content_and_artifact":
            artifact = (returned or result.value)[1]
            result = result._replace(value=result.value[0])
        elif isinstance(returned, ToolMessage):
            artifact = returned.artifact
        answer = message(self.call, result, artifact)
        if not any(isinstance(part, Command) for part in as_list(returned)):
            return answer
        # A command steers the graph, so it is passed on, with the gateway's text for the model.
        for part in as_list(returned):
            if (said := reply_in(part)) and said["tool_call_id"] == self.call.id:
                said["content"] = answer.content
        return returned
