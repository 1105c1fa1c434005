"""Anthropic's tool runner. It gets only definitions, and the gateway answers each whole turn."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from anthropic.lib.tools import (
    BetaAsyncBuiltinFunctionTool,
    BetaAsyncFunctionTool,
    BetaBuiltinFunctionTool,
    BetaFunctionTool,
)

from gateway.adapters import anthropic_messages, meter, turns
from gateway.adapters.billing import Account
from gateway.adapters.frameworks.guard import Guard, narrowed, on_loop
from gateway.adapters.frameworks.handler import HostCall, host_calls
from gateway.adapters.frameworks.tools import ToolSpec
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import Json, objects, plain
from gateway.base.caller import Caller, run_blocking
from gateway.base.running import WithDict
from gateway.policy.evaluate import callable_tools

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


def tool_runner(guard: Guard, client: Any, tools: Any, wait: bool, options: Json) -> Any:
    if meter.sdk_of(client) != "anthropic":
        raise TypeError(f"`tool_runner` takes an Anthropic client, not a {type(client).__name__}.")
    answers = _Answers(guard, wait)
    session = guard.session
    offered = answers.offer(turns.tools(session, "anthropic") if tools is None else tools)
    messages = list(options.pop("messages"))
    metered = meter.charging(Account(session), client)
    runner = metered.beta.messages.tool_runner(tools=offered, messages=messages, **options)
    last = objects(plain(messages[-1:]))
    if not any(b.get("type") == "tool_result" for m in last for b in objects(m.get("content"))):
        guard.begin_run()

    def respond() -> Any:
        return run_blocking(answers.to(runner._get_last_message(), Caller()))

    async def arespond() -> Any:
        return await on_loop(answers.to, await runner._get_last_message())

    def remove_tools(*some: Any) -> None:
        names = [tool if isinstance(tool, str) else tool.name for tool in some]
        answers.offered.difference_update(names)
        remove(*names)

    add, remove = runner.add_tools, runner.remove_tools
    runner.remove_tools = remove_tools
    runner.add_tools = lambda *more: add(*answers.offer(more))
    runner.generate_tool_call_response = arespond if meter.is_async(client) else respond
    return runner


class _Answers:
    def __init__(self, guard: Guard, wait: bool) -> None:
        self._guard, self._wait = guard, wait
        self.offered: set[Any] = set()
        self._own: dict[str, HostCall] = {}
        self._latest: tuple[Any, Any] = (None, None)

    def offer(self, tools: Iterable[Any]) -> list[Json]:
        given = [(tool, None if isinstance(tool, dict) else _spec_of(tool)) for tool in tools]
        allowed = self._guard.adopt([spec for _, spec in given if spec])
        definitions = []
        for tool, spec in given:
            if spec is None:
                definitions.append(tool)  # the meter refuses a hosted tool that is not listed
            elif spec.name in allowed and spec.function:
                self._own[spec.name] = HostCall(spec.function)
                definition = dict(tool.to_dict())
                own = definition.get("input_schema")
                schema = own and narrowed(allowed[spec.name], own)
                definitions.append(definition | ({"input_schema": schema} if schema else {}))
        self.offered.update(definition.get("name") for definition in definitions)
        return definitions

    async def to(self, message: Any, caller: Caller) -> Any:
        """The runner asks again after `append_messages`, and the calls must not run again."""
        if message is self._latest[0]:
            return self._latest[1]
        reply = anthropic_messages.read(plain(message))
        if not reply.turn.calls:
            return None
        session = self._guard.session
        lacks = frozenset(
            name
            for tool in callable_tools(session.runtime.current_policy(), session.identity)
            if self.offered.isdisjoint((tool.name, tool.alias))
            for name in (tool.name, tool.alias)
        )
        reply = replace(reply, turn=replace(reply.turn, lacks=lacks))
        calls = turns.ReplyCalls(session, anthropic_messages, reply, caller)
        token = host_calls.set(self._own)
        try:
            await calls.answer(message, wait=self._wait, is_new=True)
        finally:
            host_calls.reset(token)
        self._latest = (message, calls.messages[-1])
        return calls.messages[-1]


def _spec_of(tool: Any) -> ToolSpec:
    if isinstance(tool, BetaFunctionTool | BetaAsyncFunctionTool):
        function = unwrapped(tool.func)
        # The SDK's MCP helpers make a function of `**kwargs` round a live connection.
        if function.__module__.startswith("anthropic."):
            needs = "it needs its MCP connection"
            return ToolSpec(
                tool.name, tool.description, function, None, tool.input_schema, (), needs
            )
        return ToolSpec(tool.name, tool.description, function)
    if isinstance(tool, BetaBuiltinFunctionTool | BetaAsyncBuiltinFunctionTool):
        definition: Any = tool.to_dict()
        schema = definition.get("input_schema") or _ANY_ARGUMENTS
        return ToolSpec(
            tool.name, definition.get("description", ""), WithDict(tool.call), None, schema
        )
    raise TypeError(
        f"The gateway can't guard a {type(tool).__name__} in the tool runner. Pass functions "
        "decorated with @beta_tool or @beta_async_tool, built-in tools, or definitions."
    )
