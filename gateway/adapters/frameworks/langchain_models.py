"""LangChain's model requests and replies."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from gateway.adapters import hosted
from gateway.adapters.frameworks.guard import Call, Guard
from gateway.adapters.wire import count, member, objects
from gateway.base.errors import GatewayError

GUARDED = "gateway_guarded"  # in the metadata of a tool run that goes through the gateway

# The middleware and a watcher may both see one reply.
_charged: weakref.WeakValueDictionary[int, AIMessage] = weakref.WeakValueDictionary()
_heard: weakref.WeakValueDictionary[tuple[int, int], AIMessage] = weakref.WeakValueDictionary()


def hear(guard: Guard, reply: AIMessage, model: str | None) -> None:
    """`model` is the name that was asked for."""
    about: dict[str, Any] = reply.response_metadata
    if _charged.get(id(reply)) is not reply:
        _charged[id(reply)] = reply
        name = about.get("model_name") or about.get("model") or model or "unknown"
        guard.charge(name, about.get("id") or reply.id, _counts(dict(reply.usage_metadata or {})))
    if _heard.get((id(guard), id(reply))) is reply:
        return
    _heard[id(guard), id(reply)] = reply
    hosted.note_blocks(guard.conversation, objects(reply.content))
    broken = [call_of(call, reply) for call in reply.invalid_tool_calls]
    calls = [call_of(call, reply) for call in reply.tool_calls]
    keys = ("stop_reason", "finish_reason", "done_reason", "status")
    guard.hear([*calls, *broken], next(filter(None, map(about.get, keys)), None), str(reply.text))
    for call in broken:
        guard.refuse(call)


def call_of(call: Any, reply: AIMessage | None) -> Call:
    return Call(call.get("id") or "", call["name"] or "", call["args"], reply.id if reply else None)


def _counts(usage: dict[str, Any]) -> dict[str, int]:
    read = member(usage, "input_token_details")
    for_an_hour = count(read.get("ephemeral_1h_input_tokens"))
    by_life = for_an_hour + count(read.get("ephemeral_5m_input_tokens"))
    return {
        "input_tokens": count(usage.get("input_tokens")),
        "output_tokens": count(usage.get("output_tokens")),
        "cache_read_tokens": count(read.get("cache_read")),
        "cache_write_tokens": max(count(read.get("cache_creation")), by_life),
        "cache_write_1h_tokens": for_an_hour,
    }


class Watcher(BaseCallbackHandler):
    """Sees every model and tool inside a graph or a tool, whichever code calls them."""

    raise_error = True

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._models: dict[Any, str | None] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        resumed = inputs is None or isinstance(inputs, Command)
        if run.get("parent_run_id") is None and not resumed:
            self._guard.begin_run()

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        hosted.check_request(self._guard.conversation, run.get("invocation_params") or {})
        self._guard.before_request()
        self._models[run["run_id"]] = member(run, "metadata").get("ls_model_name")

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        model = self._models.pop(run["run_id"], None)
        for choices in response.generations:
            if choices and isinstance(reply := getattr(choices[0], "message", None), AIMessage):
                hear(self._guard, reply, model)

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        self._models.pop(run["run_id"], None)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        # With no call id, it is the program's own use of a tool and not a model's.
        if run.get("tool_call_id") and not member(run, "metadata").get(GUARDED):
            raise GatewayError(
                f"A model's call to `{serialized.get('name')}` would go round the gateway, so it "
                "did not run. Run it in a ToolNode, and guard its sub-agent or graph too: "
                "`session.langchain()`, listed last, or `session.langgraph(graph)`."
            )


_watcher: ContextVar[Watcher | None] = ContextVar("gateway_watcher", default=None)
register_configure_hook(_watcher, inheritable=True)


@contextlib.contextmanager
def watching(guard: Guard) -> Iterator[None]:
    token = _watcher.set(Watcher(guard))
    try:
        yield
    finally:
        _watcher.reset(token)
