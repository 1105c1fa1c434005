"""Anthropic's Messages format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gateway.adapters import wire
from gateway.adapters.wire import Json, Reply, Usage, count, member, objects, text_of
from gateway.core.types import Result
from gateway.runtime.messages import Offer, Turn

_DEFAULT_MAX_TOKENS = 8192

_STATES: dict[str, Any] = {
    "tool_use": "calls",
    "end_turn": "final",
    "stop_sequence": "final",
    "pause_turn": "paused",
    "compaction": "paused",
    "max_tokens": "cut_short",
    "model_context_window_exceeded": "cut_short",
    "server_timeout": "cut_short",
    "incomplete": "cut_short",
}


def define(offer: Offer, extras: Mapping[str, Any]) -> Json:
    return {**extras, **wire.described(offer), "input_schema": wire.object_schema(offer)}


def read(response: Json) -> Reply:
    stop = text_of(response.get("stop_reason")) or "incomplete"
    blocks = [] if stop == "schema_enforcement_failed" else objects(response.get("content"))
    # The API sends empty text blocks and empty turns, but does not take them back.
    blocks = [dict(block) for block in blocks if block.get("type") != "text" or block.get("text")]
    uses = _tool_uses(blocks)
    calls = wire.identified(response, [_sent(use) for use in uses])
    for use, call in zip(uses, calls, strict=True):
        use.update(id=call.id, input=wire.arguments_object(call.args))
    state = _STATES.get(stop, "refused")
    text = "".join(text_of(block["text"]) for block in blocks if block.get("type") == "text")
    turn = Turn(
        text_of(response.get("id")) or None,
        "final" if state == "calls" and not calls else state,
        stop,
        calls,
        wire.sendable(text),
    )
    echo = [{"role": "assistant", "content": wire.sendable(blocks)}] if blocks else []
    return Reply(turn, echo)


def _tool_uses(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block.get("type") == "tool_use"]


def _sent(use: Json) -> tuple[Any, Any, Any]:
    name = wire.qualified(use.get("toolset_name"), use.get("name"))
    return use.get("id"), name, use.get("input")


def usage(response: Json) -> list[Usage]:
    whole = member(response, "usage")
    if not whole:
        return []
    context = {key: whole[key] for key in ("speed", "inference_geo") if text_of(whole.get(key))}
    if whole.get("service_tier") == "batch":
        context["processing"] = "batch"
    # The totals leave out compaction and advisors, and a fallback has another model's price.
    rounds = objects(whole.get("iterations")) or [whole]
    parts = [Usage(_counts(part), text_of(part.get("model")) or None, context) for part in rounds]
    if searches := count(member(whole, "server_tool_use").get("web_search_requests")):
        parts.append(Usage({"web_searches": searches}))
    return parts


def _counts(part: Json) -> dict[str, int]:
    cached = count(part.get("cache_read_input_tokens"))
    for_an_hour = count(member(part, "cache_creation").get("ephemeral_1h_input_tokens"))
    written = max(count(part.get("cache_creation_input_tokens")), for_an_hour)
    return {
        "input_tokens": count(part.get("input_tokens")) + cached + written,
        "output_tokens": count(part.get("output_tokens")),
        "cache_read_tokens": cached,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": for_an_hour,
    }


def answer(reply: Reply, results: Sequence[Result]) -> list[Json]:
    if not results:
        return []
    blocks = []
    for use, result in zip(_tool_uses(reply.echo[0]["content"]), results, strict=True):
        block = {"type": "tool_result", "tool_use_id": use["id"], "content": _content(result)}
        if not result.ok:
            block["is_error"] = True
        if "toolset_name" in use:
            block["toolset_name"] = use["toolset_name"]
        blocks.append(block)
    return [{"role": "user", "content": blocks}]


def _content(result: Result) -> str | list[Json]:
    sources = [
        {"type": "base64", "media_type": image.media_type, "data": image.data}
        if image.media_type
        else {"type": "url", "url": image.data}
        for image in wire.images_of(result)
    ]
    images = [{"type": "image", "source": source} for source in sources]
    return [{"type": "text", "text": result.content}, *images] if images else result.content


def send(client: Any, messages: list[Any], system: Any, options: Json) -> Any:
    thinking = count(member(options, "thinking").get("budget_tokens"))
    body = {"max_tokens": _DEFAULT_MAX_TOKENS + thinking, **options, "messages": messages}
    api = client.beta if "betas" in body else client
    return api.messages.create(**body | ({"system": system} if system else {}))


def ask_for(output: type[BaseModel], options: Json) -> Json:
    from anthropic import transform_schema

    shape = {"type": "json_schema", "schema": transform_schema(output)}
    return {**options, "output_config": {**member(options, "output_config"), "format": shape}}


class _Assembler:
    def __init__(self) -> None:
        self.complete = False
        self._message: Json = {"type": "message"}
        self._blocks: dict[int, Json] = {}
        self._pieces = wire.Pieces()

    def add(self, event: Json) -> str:
        index, delta = count(event.get("index")), member(event, "delta")
        match event.get("type"):
            case "message_start":
                self._message |= member(event, "message")
            case "content_block_start":
                self._blocks[index] = dict(member(event, "content_block"))
                return text_of(self._blocks[index].get("text"))
            case "content_block_delta" if index in self._blocks:
                self._extend(self._blocks[index], delta)
                return text_of(delta.get("text"))
            case "content_block_stop" if event.get("incomplete"):
                self._blocks.pop(index, None)
            case "message_delta":
                totals = member(self._message, "usage") | member(event, "usage")
                self._message |= {**delta, "usage": totals}
                self.complete = "stop_reason" in self._message
        return ""

    def _extend(self, block: Json, delta: Json) -> None:
        for key, piece in delta.items():
            if key == "citation":
                block.setdefault("citations", []).append(piece)
            elif key != "type" and isinstance(piece, str):
                self._pieces.add(block, key, piece)

    def response(self) -> Json:
        self._pieces.join()
        for block in self._blocks.values():
            if arguments := block.pop("partial_json", ""):
                block["input"] = _parsed(arguments)
        return {**self._message, "content": list(self._blocks.values())}


def _parsed(arguments: str) -> Any:
    """Keep broken arguments as text, to be refused. The SDK would make them look valid."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


assembler = _Assembler
