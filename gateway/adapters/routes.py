"""Which of a provider's HTTP routes bill for a model's work."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gateway.adapters import anthropic_messages, openai_chat, openai_responses
from gateway.adapters.wire import Wire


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


def billed(method: str, path: str) -> Route | None:
    """The route, if it is one whose cost can be bounded beforehand and read afterwards."""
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
