"""The provider formats, found by name, by the look of a response, or by an HTTP route."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from gateway.adapters import anthropic_messages, openai_chat, openai_responses
from gateway.adapters.wire import Json, Wire, member, plain, text_of
from gateway.base.errors import GatewayError
from gateway.base.text import shorten, suggest, visible

FORMATS: dict[str, Wire] = {
    "anthropic": anthropic_messages,
    "openai": openai_chat,
    "openai-responses": openai_responses,
}


class NotAReply(GatewayError, TypeError):
    """What was sent or handed in is not a model's response."""

    def __init__(self, found: str) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return (
            "Expected a whole Anthropic message, OpenAI chat completion or OpenAI response, or "
            f"its dict, but got {self.found}. Await an async request; of a stream, take the "
            "final message."
        )


def named(format: str) -> Wire:
    if format not in FORMATS:
        raise ValueError(f"`{format}` is not a format. {suggest(str(format), FORMATS)}")
    return FORMATS[format]


def recognise(response: Any) -> tuple[Wire, Json]:
    """Return a response's format, and the response as plain data."""
    data = plain(response)
    if not isinstance(data, dict):
        found = f"a {type(response).__name__}"
    elif data.get("object") == "chat.completion.chunk":
        found = "one chunk of a stream"
    elif isinstance(data.get("choices"), list) and data["choices"]:
        return openai_chat, data
    elif isinstance(data.get("output"), list):
        return openai_responses, data
    elif isinstance(data.get("content"), list) and "tool_calls" not in data:
        return anthropic_messages, data
    elif "error" in data:
        why = text_of(member(data, "error").get("message")) or str(data["error"])
        found = f"the error `{visible(shorten(why, 300))}`"
    else:
        found = f"an object with the fields {shorten(str(list(data)), 200)}"
    raise NotAReply(found)


@dataclass(frozen=True)
class Route:
    wire: Wire
    limit_key: str | None = None  # the field that bounds a reply, if the meter may set it
    converses: bool = True  # its reply is a turn of a conversation
    writes: bool = True  # its reply has output tokens


_FREE = re.compile(
    r"/(count_tokens|count-tokens:rawPredict|count-tokens|input_tokens|moderations|cancel|token)$"
    r"|/(files|uploads|skills|conversations|vector_stores|containers|organizations?)(/[^/]+){0,3}$"
    r"|/chat/completions/[^/]+$"
)
# Bedrock and Vertex AI name the model in the path.
_CLOUD = re.compile(
    r"/model/(.+)/invoke(?:-with-response-stream)?$|/models/([^/]+):(?:raw|streamRaw)Predict$"
)
_BILLED = {
    "/v1/messages": Route(anthropic_messages, "max_tokens"),
    "/chat/completions": Route(openai_chat, "max_tokens"),
    "/responses": Route(openai_responses, "max_output_tokens"),
    "/responses/compact": Route(openai_responses, converses=False),
    "/completions": Route(openai_chat, "max_tokens", converses=False),
    "/embeddings": Route(openai_chat, converses=False, writes=False),
}


def billed_route(method: str, path: str) -> Route | None:
    """Return the route, if its cost can be bounded beforehand and read afterwards."""
    if method != "POST" or path.endswith("count-tokens:rawPredict"):
        return None
    if _CLOUD.search(path):
        return _BILLED["/v1/messages"]
    return next((route for end, route in _BILLED.items() if path.rstrip("/").endswith(end)), None)


def is_free(method: str, path: str) -> bool:
    """Only what is known to be free counts, so a route added tomorrow can't slip past a cap."""
    return method != "POST" or bool(_FREE.search(path))


def model_in(path: str) -> str:
    found = _CLOUD.search(path)
    return found[1] or found[2] if found else ""
