"""OpenAI's Responses format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gateway.adapters import openai_chat, wire
from gateway.adapters.wire import Json, Reply, Usage, member, objects, text_of
from gateway.core.types import Result
from gateway.runtime.messages import Offer, Turn

_CALLS = ("function_call", "custom_tool_call")
# The application must answer these itself; they are not calls of the gateway's tools.
_FOR_THE_CLIENT = (
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "mcp_approval_request",
    "tool_search_call",
)
_ENDS = ("response.completed", "response.incomplete", "response.failed")


def define(offer: Offer, extras: Mapping[str, Any]) -> Json:
    # Left out, `strict` lets this API make every optional argument a required one.
    head = {"strict": False, **extras, "type": "function"}
    return {**head, **wire.described(offer), "parameters": wire.object_schema(offer)}


def read(response: Json) -> Reply:
    items = [dict(item) for item in objects(response.get("output"))]
    asked = _call_items(items)
    calls = wire.identified(response, [_sent(item) for item in asked])
    for item, call in zip(asked, calls, strict=True):
        item["call_id"] = call.id
        if item["type"] == "function_call":
            item["arguments"] = wire.arguments_text(call.args)
    messages = [item for item in items if item.get("type") == "message"]
    parts = [part for message in messages for part in objects(message.get("content"))]
    refusal = "".join(text_of(part.get("refusal")) for part in parts)
    # A model may talk as it works, in messages of its own, before it gives the answer.
    answers = [message for message in messages if message.get("phase") == "final_answer"]
    text = "".join(
        text_of(part.get("text"))
        for message in answers or messages
        for part in objects(message.get("content"))
    )
    state, stop = _ending(response, items, refusal)
    turn = Turn(
        text_of(response.get("id")) or None, state, stop, calls, wire.sendable(text or refusal)
    )
    # The API refuses a reasoning item that nothing follows.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return Reply(turn, wire.sendable(items))


def _call_items(items: list[Json]) -> list[Json]:
    return [item for item in items if item.get("type") in _CALLS]


def _sent(item: Json) -> tuple[Any, Any, Any]:
    name = wire.qualified(item.get("namespace"), item.get("name"))
    return item.get("call_id"), name, item.get("arguments", item.get("input"))


def _ending(response: Json, items: list[Json], refusal: str) -> tuple[Any, str]:
    if refusal:
        return "refused", "refusal"
    status = text_of(response.get("status")) or "incomplete"
    if status != "completed":
        stop = text_of(member(response, "incomplete_details").get("reason")) or status
        unfinished = status in ("incomplete", "in_progress", "queued") and stop != "content_filter"
        return "cut_short" if unfinished else "refused", stop
    if calls := _call_items(items):
        whole = all(call.get("status", "completed") == "completed" for call in calls)
        return ("calls", status) if whole else ("cut_short", "incomplete")
    last = items[-1].get("type") if items else None
    return "final", str(last) if last in _FOR_THE_CLIENT else status


def usage(response: Json) -> list[Usage]:
    kinds = [item.get("type") for item in objects(response.get("output"))]
    return openai_chat.usage_from(
        response,
        "input_tokens",
        "output_tokens",
        web_searches=kinds.count("web_search_call"),
        storage_searches=kinds.count("file_search_call"),
    )


def answer(reply: Reply, results: Sequence[Result]) -> list[Json]:
    return [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": _output(result)}
        | ({"caller": item["caller"]} if "caller" in item else {})
        for item, result in zip(_call_items(reply.echo), results, strict=True)
    ]


def _output(result: Result) -> str | list[Json]:
    images = [{"type": "input_image", "image_url": image.url} for image in wire.images_of(result)]
    return [{"type": "input_text", "text": result.content}, *images] if images else result.content


def send(client: Any, messages: list[Any], system: Any, options: Json) -> Any:
    body = {**options, "input": messages} | ({"instructions": system} if system else {})
    return client.responses.create(**body)


def ask_for(output: type[BaseModel], options: Json) -> Json:
    shape = {"type": "json_schema", **openai_chat.strict_schema(output)}
    return {**options, "text": {**member(options, "text"), "format": shape}}


class _Assembler:
    def __init__(self) -> None:
        self.complete = False
        self._response: Json = {}
        self._items: list[Json] = []

    def add(self, event: Json) -> str:
        kind = event.get("type")
        self._response = member(event, "response") or self._response
        self.complete = self.complete or kind in _ENDS
        if kind == "response.output_item.done":
            self._items.append(member(event, "item"))
        return text_of(event.get("delta")) if kind == "response.output_text.delta" else ""

    def response(self) -> Json:
        output = self._response.get("output") or self._items
        status = {} if self.complete else {"status": "incomplete"}
        return {**self._response, **status, "object": "response", "output": output}


assembler = _Assembler
