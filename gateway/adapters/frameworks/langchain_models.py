"""LangChain's model requests and replies."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import LC_AUTO_PREFIX, AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from gateway.adapters import hosted
from gateway.adapters.billing import Recent
from gateway.adapters.frameworks.guard import Call, Guard
from gateway.adapters.meter import Metering, copy_with
from gateway.adapters.wire import count, member, objects
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError
from gateway.base.running import running_call

GUARDED = "gateway_guarded"  # in the metadata of a tool run that goes through the gateway

# The middleware and the callbacks may both see one reply.
_charged: weakref.WeakValueDictionary[object, AIMessage] = weakref.WeakValueDictionary()
_recorded: weakref.WeakValueDictionary[object, AIMessage] = weakref.WeakValueDictionary()
_metering: ContextVar[Metering | None] = ContextVar("gateway_metering", default=None)


def record_reply(guard: Guard, reply: AIMessage, model: str | None) -> list[Call]:
    """Charge and record a reply once. Returns its broken calls, which the caller must refuse."""
    about: dict[str, Any] = reply.response_metadata
    metering, who = _metering.get(), guard.session.identity
    if _charged.get(key := (who.tenant, who.user, id(reply))) is not reply:
        _charged[key] = reply
        name = about.get("model_name") or about.get("model") or model or "unknown"
        counts = _counts(dict(reply.usage_metadata or {}))
        providers_id = None if str(reply.id).startswith(LC_AUTO_PREFIX) else reply.id
        guard.charge(name, about.get("id") or providers_id, counts, metering)
    if _recorded.get((id(guard), id(reply))) is reply:
        return []
    _recorded[id(guard), id(reply)] = reply
    hosted.note_blocks(guard.session, objects(reply.content))
    broken = [call_of(call, reply) for call in reply.invalid_tool_calls]
    calls = [call_of(call, reply) for call in reply.tool_calls]
    guard.record_reply([*calls, *broken], _stop(reply), str(reply.text), metering)
    return broken


def call_of(call: Any, reply: AIMessage | None) -> Call:
    source = (reply.id, _stop(reply)) if reply else (None, None)
    return Call(call.get("id") or "", call["name"] or "", call["args"], *source)


def _stop(reply: AIMessage) -> str | None:
    about: dict[str, Any] = reply.response_metadata
    if reply.additional_kwargs.get("refusal"):
        return "refusal"
    keys = ("stop_reason", "stopReason", "finish_reason", "done_reason", "status")
    # These providers always give a stop reason. LangChain hides a broken stream.
    unsaid = "incomplete" if about.get("model_provider") in ("anthropic", "openai") else None
    return next(filter(None, map(about.get, keys)), unsaid)


def history_in(state: Any) -> list[Any]:
    found = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
    return found if isinstance(found, list) else []


@contextlib.contextmanager
def metered(guard: Guard, model: Any) -> Iterator[Any]:
    """Yield a metered copy of the model, for one request."""
    metering = Metering(guard.session)
    token = _metering.set(metering)
    try:
        yield _on_metered_clients(metering, model)
    finally:
        _metering.reset(token)


def _on_metered_clients(metering: Metering, model: Any) -> Any:
    # A class of the user's own may keep state, which a copy would lose.
    package = type(model).__module__.partition(".")[0]
    if package == "langchain_anthropic":
        return metering.with_clients(model, "_client", "_async_client")
    if package != "langchain_openai":
        return model
    chats = {"root_client": "client", "root_async_client": "async_client"}
    for root, chat in chats.items():
        # With a key that only async code can fetch, there is no sync client.
        client = getattr(model, root, None)
        if client is not None and getattr(getattr(model, chat), "_client", None) is client:
            model = metering.with_clients(model, root)
            model = copy_with(model, **{chat: getattr(model, root).chat.completions})
    return model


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


class GuardCallbacks(BaseCallbackHandler):
    """Sees every model and tool inside a graph or a tool, whichever code calls them."""

    raise_error = True

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._requests: dict[Any, dict[str, Any]] = {}  # their metadata
        self._asked = Recent()  # 1 for a tool that a model has called, until the call is guarded

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        resumed = inputs is None or isinstance(inputs, Command)
        if run.get("parent_run_id") is None and not resumed:
            self._guard.begin_run()
        # A resumed graph has its model's calls only in its state.
        for message in history_in(inputs)[-1:]:
            self._note_calls(message, run)

    def _note_calls(self, message: Any, run: dict[str, Any]) -> None:
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            self._asked.add(_tool_key(call["name"], run), 1)

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        session, options = self._guard.session, member(run, "invocation_params")
        hosted.check_request(session, options)
        hosted.note_history(session, messages[0], is_side_request=not options.get("tools"))
        self._guard.before_request()
        self._requests[run["run_id"]] = member(run, "metadata")

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        metadata = self._requests.pop(run["run_id"], {})
        for choices in response.generations:
            if choices and isinstance(reply := getattr(choices[0], "message", None), AIMessage):
                self._note_calls(reply, {"metadata": metadata})
                for call in record_reply(self._guard, reply, metadata.get("ls_model_name")):
                    run_blocking(self._guard.refuse(call, Caller()))

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        self._requests.pop(run["run_id"], None)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        name = serialized.get("name")
        if member(run, "metadata").get(GUARDED) or name in self._guard.wrapped:
            self._asked.add(_tool_key(name, run), 0)
        # Otherwise it is the program's own use of a tool and not a model's.
        elif run.get("tool_call_id") or self._asked.get(_tool_key(name, run)):
            raise GatewayError(
                f"A model's call to `{name}` would go round the gateway, so it did not run. Run "
                "it in a ToolNode, or make the tool of `session.wrap(function)`. Guard a "
                "sub-agent too: `session.langchain()`, listed last, or `session.langgraph(graph)`."
            )


def _tool_key(tool: str, run: dict[str, Any]) -> str:
    """Name a tool in one thread and at one depth, since a guarded tool may use tools itself."""
    return f"{member(run, 'metadata').get('thread_id')} {id(running_call.get(None))} {tool}"


_callbacks: ContextVar[GuardCallbacks | None] = ContextVar("gateway_callbacks", default=None)
register_configure_hook(_callbacks, inheritable=True)


@contextlib.contextmanager
def with_callbacks(guard: Guard) -> Iterator[None]:
    token = _callbacks.set(GuardCallbacks(guard))
    try:
        yield
    finally:
        _callbacks.reset(token)
