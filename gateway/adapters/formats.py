"""The provider formats, by name and by the look of a response."""

from __future__ import annotations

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
    """A response's format, and the response as plain data."""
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
