"""A scripted reply as each provider would send it, whole or as a stream."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]


class Said(NamedTuple):
    id: str
    model: str
    text: str
    calls: list[tuple[str, str, Json]]  # id, tool and arguments
    input_tokens: int
    output_tokens: int


class Endpoint(NamedTuple):
    whole: Callable[[Said], Json]
    events: Callable[[Json], Iterator[Json]]


def _message(said: Said) -> Json:
    blocks: list[Json] = [{"type": "text", "text": said.text}] if said.text else []
    blocks += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in said.calls]
    return {
        "id": f"msg_{said.id}",
        "type": "message",
        "role": "assistant",
        "model": said.model,
        "content": blocks,
        "stop_reason": "tool_use" if said.calls else "end_turn",
        "usage": {"input_tokens": said.input_tokens, "output_tokens": said.output_tokens},
    }


def _message_events(message: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"]}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _completion(said: Said) -> Json:
    message: Json = {"role": "assistant", "content": said.text or None}
    if said.calls:
        message["tool_calls"] = [
            {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for id, name, args in said.calls
        ]
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "tool_calls" if said.calls else "stop",
    }
    usage = {"prompt_tokens": said.input_tokens, "completion_tokens": said.output_tokens}
    about = {"id": f"chatcmpl-{said.id}", "object": "chat.completion", "created": 0}
    totals = usage | {"total_tokens": sum(usage.values())}
    return about | {"model": said.model, "choices": [choice], "usage": totals}


def _completion_events(completion: Json) -> Iterator[Json]:
    (choice,) = completion["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [one | {"index": at} for at, one in enumerate(delta["tool_calls"])]
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield chunk | {"choices": [], "usage": completion["usage"]}


def _response(said: Said) -> Json:
    part = {"type": "output_text", "text": said.text, "annotations": []}
    message = {"type": "message", "id": f"msg_{said.id}", "role": "assistant", "content": [part]}
    items: list[Json] = [message] if said.text else []
    for id, name, args in said.calls:
        asked = {"call_id": id, "name": name, "arguments": json.dumps(args)}
        items.append({"type": "function_call", "id": f"fc_{id}", **asked})
    usage = {"input_tokens": said.input_tokens, "output_tokens": said.output_tokens}
    return {
        "id": f"resp_{said.id}",
        "object": "response",
        "created_at": 0,
        "model": said.model,
        "status": "completed",
        "output": [item | {"status": "completed"} for item in items],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _response_events(response: Json) -> Iterator[Json]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index}
        empty = item | {"content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "item": empty, **place}
        for part in item.get("content", ()):
            within = {"item_id": item["id"], "content_index": 0, **place}
            yield {"type": "response.content_part.added", "part": part | {"text": ""}, **within}
            yield {"type": "response.output_text.delta", "delta": part["text"], **within}
        yield {"type": "response.output_item.done", "item": item, **place}
    yield {"type": "response.completed", "response": response}


# By the last part of each one's path.
ENDPOINTS = {
    "messages": Endpoint(_message, _message_events),
    "completions": Endpoint(_completion, _completion_events),
    "responses": Endpoint(_response, _response_events),
}
