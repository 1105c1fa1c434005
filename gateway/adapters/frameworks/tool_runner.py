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
from gateway.adapters.frameworks.guard import Guard, narrowed
from gateway.adapters.frameworks.handler import Live, live
from gateway.adapters.frameworks.tools import Brought
from gateway.adapters.frameworks.wrap import unwrapped
from gateway.adapters.wire import Json, objects, plain
from gateway.base.caller import Caller
from gateway.base.errors import Pending
from gateway.base.running import WithDict
from gateway.policy.evaluate import callable_tools
from gateway.runtime.threads import in_thread

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


def tool_runner(guard: Guard, client: Any, tools: Any, wait: bool, options: Json) -> Any:
    if meter.sdk_of(client) != "anthropic":
        raise TypeError(f"`tool_runner` takes an Anthropic client, not a {type(client).__name__}.")
    answers = _Answers(guard, wait)
    session = guard.session
    offered = answers.offer(turns.tools(session, "anthropic") if tools is None else tools)
    messages = list(options.pop("messages"))
    metered = meter.meter(session, client)
    runner = metered.beta.messages.tool_runner(tools=offered, messages=messages, **options)
    last = objects(plain(messages[-1:]))
    if not any(b.get("type") == "tool_result" for m in last for b in objects(m.get("content"))):
        guard.begin_run()

    def respond() -> Any:
        return answers.to(runner._get_last_message(), Caller())

    async def arespond() -> Any:
        message = await runner._get_last_message()
        return await in_thread(lambda caller: answers.to(message, caller))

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
        self._own: dict[str, Live] = {}
        self._latest: tuple[Any, Any] = (None, None)

    def offer(self, tools: Iterable[Any]) -> list[Json]:
        given = [(tool, None if isinstance(tool, dict) else _brought(tool)) for tool in tools]
        allowed = self._guard.take_on([brought for _, brought in given if brought])
        definitions = []
        for tool, brought in given:
            if brought is None:
                definitions.append(tool)  # the meter refuses a hosted tool that is not listed
            elif brought.name in allowed and brought.function:
                self._own[brought.name] = Live(brought.function)
                definition = dict(tool.to_dict())
                own = definition.get("input_schema")
                schema = own and narrowed(allowed[brought.name], own)
                definitions.append(definition | ({"input_schema": schema} if schema else {}))
        self.offered.update(definition.get("name") for definition in definitions)
        return definitions

    def to(self, message: Any, caller: Caller) -> Any:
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
        token = live.set(self._own)
        try:
            messages, _ = turns.answer(
                session, anthropic_messages, reply, caller, wait=self._wait, fresh=True
            )
        except Pending as pending:
            pending.response = message
            raise
        finally:
            live.reset(token)
        self._latest = (message, messages[-1])
        return messages[-1]


def _brought(tool: Any) -> Brought:
    if isinstance(tool, BetaFunctionTool | BetaAsyncFunctionTool):
        function = unwrapped(tool.func)
        # The SDK's MCP helpers make a function of `**kwargs` round a live connection.
        if function.__module__.startswith("anthropic."):
            needs = "it needs its MCP connection"
            return Brought(
                tool.name, tool.description, function, None, tool.input_schema, (), needs
            )
        return Brought(tool.name, tool.description, function)
    if isinstance(tool, BetaBuiltinFunctionTool | BetaAsyncBuiltinFunctionTool):
        definition: Any = tool.to_dict()
        schema = definition.get("input_schema") or _ANY_ARGUMENTS
        return Brought(
            tool.name, definition.get("description", ""), WithDict(tool.call), None, schema
        )
    raise TypeError(
        f"The gateway can't guard a {type(tool).__name__} in the tool runner. Pass functions "
        "decorated with @beta_tool or @beta_async_tool, built-in tools, or definitions."
    )
