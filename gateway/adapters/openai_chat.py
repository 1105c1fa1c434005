"""OpenAI's Chat Completions format, which Ollama, llama.cpp and many others speak too."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gateway.adapters import wire
from gateway.adapters.wire import Json, Reply, Usage, count, member, objects, text_of
from gateway.core.types import Result
from gateway.runtime.messages import Offer, ToolCall, Turn

# A forced tool choice ends in `stop`, and so does any call on some compatible servers.
_FINISHED = ("stop", "tool_calls", "function_call")


def define(offer: Offer, extras: Mapping[str, Any]) -> Json:
    function = {**extras, **wire.described(offer), "parameters": wire.object_schema(offer)}
    return {"type": "function", "function": function}


def read(response: Json) -> Reply:
    choice = next(iter(objects(response.get("choices"))), {})
    message = dict(member(choice, "message"))
    stop = text_of(choice.get("finish_reason")) or "incomplete"
    entries = objects(message.pop("tool_calls", None))
    if not entries and member(message, "function_call"):
        entries = [{"function": message["function_call"]}]
    message.pop("function_call", None)
    calls = wire.identified(response, [_sent(entry) for entry in entries])

    state: Any = "refused"
    if message.get("refusal"):
        stop = "refusal"
    elif stop in _FINISHED:
        state = "calls" if calls else "final"
    elif stop in ("length", "incomplete"):
        state = "cut_short"
    text = _text(message.get("content")) or text_of(message.get("refusal"))

    message.pop("annotations", None)
    if "audio" in message:
        message["audio"] = {"id": member(message, "audio").get("id")}
    message = {"content": None if calls else "", **message, "role": "assistant"}
    if calls:
        message["tool_calls"] = [_echo(*pair) for pair in zip(entries, calls, strict=True)]
    turn = Turn(text_of(response.get("id")) or None, state, stop, calls, wire.sendable(text))
    return Reply(turn, [wire.sendable(message)])


def _text(content: Any) -> str:
    parts = (text_of(part.get("text")) for part in objects(content) if part.get("type") == "text")
    return text_of(content) or "".join(parts)


def _sent(entry: Json) -> tuple[Any, Any, Any]:
    if custom := member(entry, "custom"):
        return entry.get("id"), custom.get("name"), custom.get("input")
    function = member(entry, "function")
    return entry.get("id"), function.get("name"), function.get("arguments")


def _echo(entry: Json, call: ToolCall) -> Json:
    echoed = {key: value for key, value in entry.items() if key != "index"} | {"id": call.id}
    if member(entry, "custom"):
        return echoed
    arguments = wire.arguments_text(call.args)
    function = {"name": text_of(call.name) or "unnamed", "arguments": arguments}
    return echoed | {"type": "function", "function": function}


def usage(response: Json) -> list[Usage]:
    return usage_from(response, "prompt_tokens", "completion_tokens")


def usage_from(response: Json, sent: str, received: str, **fees: int) -> list[Usage]:
    """Read the totals named `sent` and `received`. Their details are parts of the totals."""
    totals = member(response, "usage")
    if sent not in totals and received not in totals:
        return []
    inputs, outputs = member(totals, f"{sent}_details"), member(totals, f"{received}_details")
    input_tokens = count(totals.get(sent))
    # Some compatible servers count reasoning only in the grand total.
    output_tokens = max(
        count(totals.get(received)), count(totals.get("total_tokens")) - input_tokens
    )
    cached = min(count(inputs.get("cached_tokens")), input_tokens)
    counts = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read_tokens": cached,
        "cache_write_tokens": min(count(inputs.get("cache_write_tokens")), input_tokens - cached),
        "input_audio_tokens": min(count(inputs.get("audio_tokens")), input_tokens),
        "output_audio_tokens": min(count(outputs.get("audio_tokens")), output_tokens),
    }
    tier = text_of(response.get("service_tier"))
    return [Usage(counts | fees, None, {"service_tier": tier} if tier else {})]


def strict_schema(output: type[BaseModel]) -> Json:
    from openai import pydantic_function_tool

    schema = pydantic_function_tool(output)["function"]["parameters"]
    name = re.sub(r"[^A-Za-z0-9_-]", "_", output.__name__)[:64]
    return {"name": name, "schema": dict(schema), "strict": True}


def answer(reply: Reply, results: Sequence[Result]) -> list[Json]:
    messages: list[Json] = []
    pictures: list[Json] = []
    for call, result in zip(reply.turn.calls, results, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result.content})
        for number, image in enumerate(wire.images_of(result), 1):
            label = f"[Image {number}] in the result of the tool call {call.id}:"
            pictures.append({"type": "text", "text": label})
            pictures.append({"type": "image_url", "image_url": {"url": image.url}})
    # A tool's message can hold only text.
    return messages + ([{"role": "user", "content": pictures}] if pictures else [])


def send(client: Any, messages: list[Any], system: Any, options: Json) -> Any:
    opening = [{"role": "system", "content": system}] if system else []
    messages = messages if messages[:1] == opening else [*opening, *messages]
    return client.chat.completions.create(**options | {"messages": messages})


def ask_for(output: type[BaseModel], options: Json) -> Json:
    shape = {"type": "json_schema", "json_schema": strict_schema(output)}
    return {**options, "response_format": shape}


class _Assembler:
    def __init__(self) -> None:
        self._response: Json = {}
        self._message: Json = {}
        self._calls: list[Json] = []
        self._by_index: dict[int, Json] = {}
        self._finish: str | None = None
        self._pieces = wire.Pieces()

    @property
    def complete(self) -> bool:
        return self._finish is not None

    def add(self, event: Json) -> str:
        self._response |= {key: value for key, value in event.items() if value}
        text = ""
        for choice in objects(event.get("choices")):
            if count(choice.get("index")) == 0:
                self._finish = text_of(choice.get("finish_reason")) or self._finish
                delta = dict(member(choice, "delta"))
                for part in objects(delta.pop("tool_calls", None)):
                    self._merge(self._call_for(part), part)
                self._merge(self._message, delta)
                text += text_of(delta.get("content"))
        return text

    def _call_for(self, part: Json) -> Json:
        index = count(part.get("index"))
        call = self._by_index.get(index)
        # Some servers give every call the index 0, and tell them apart by id alone.
        named = member(part, "function").get("name")
        if call is None or (named and part.get("id") and part["id"] != call.get("id")):
            call = self._by_index[index] = {}
            self._calls.append(call)
        return call

    def _merge(self, target: Json, delta: Json) -> None:
        for key, piece in delta.items():
            if key in ("function", "function_call", "custom", "audio"):
                target[key] = member(target, key)
                self._merge(target[key], member(delta, key))
            elif key in ("id", "type", "role", "name"):
                target[key] = target.get(key) or piece
            elif isinstance(piece, str):
                self._pieces.add(target, key, piece)
            elif isinstance(piece, list) and isinstance(target.get(key), list):
                target[key] += piece
            else:
                target[key] = piece

    def response(self) -> Json:
        self._pieces.join()
        message = {**self._message, "tool_calls": self._calls}
        choice = {"message": message, "finish_reason": self._finish}
        return {**self._response, "object": "chat.completion", "choices": [choice]}


assembler = _Assembler
