"""A model that says what it is told to, behind a real SDK client that sends nothing."""

from __future__ import annotations

import importlib
import json
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gateway.base.text import suggest

_SDKS = {"anthropic": "Anthropic", "openai": "OpenAI"}


class ToolCall(NamedTuple):
    name: str
    args: dict[str, Any]


Reply = str | ToolCall | Sequence[str | ToolCall]


def call(tool: str, /, **args: Any) -> ToolCall:
    """Make a reply, or a part of a reply, that asks for this tool."""
    return ToolCall(tool, args)


class ScriptedModel:
    """Each request gets the next reply: text, a `call`, a list of those, or a function that is
    given the request's body and returns one. `requests` holds every body that it was sent.
    """

    def __init__(
        self,
        *replies: Reply | Callable[[dict[str, Any]], Reply],
        input_tokens: int = 100,
        output_tokens: int = 20,
    ) -> None:
        self._replies, self._usage = deque(replies), (input_tokens, output_tokens)
        self.requests: list[dict[str, Any]] = []

    @property
    def finished(self) -> bool:
        """Whether every reply has been given."""
        return not self._replies

    def client(self, sdk: str = "anthropic", *, is_async: bool = False) -> Any:
        """Make a client for Anthropic's Messages, or OpenAI's Chat Completions and Responses."""
        import httpx2

        if sdk not in _SDKS:
            raise ValueError(f"`{sdk}` is not an SDK. {suggest(sdk, _SDKS)}")
        http = httpx2.AsyncClient if is_async else httpx2.Client
        kind = getattr(importlib.import_module(sdk), ("Async" if is_async else "") + _SDKS[sdk])
        return kind(
            api_key="scripted",
            base_url="http://127.0.0.1:9",  # never contacted; it overrides the environment's
            max_retries=0,
            http_client=http(transport=httpx2.MockTransport(self._answer), trust_env=False),
        )

    def _answer(self, request: Any) -> Any:
        import httpx2

        from gateway.testing.wire import ENDPOINTS, Said

        def refusal(message: str) -> Any:
            error = {"type": "invalid_request_error", "message": message}
            return httpx2.Response(400, json={"type": "error", "error": error})

        endpoint = ENDPOINTS.get(request.url.path.rpartition("/")[2])
        if endpoint is None:
            return refusal(f"The scripted model does not serve {request.url.path}.")
        body = json.loads(request.read())
        self.requests.append(body)
        if not self._replies:
            return refusal(f"The script has no reply for request {len(self.requests)}.")
        reply = self._replies.popleft()
        reply = reply(body) if callable(reply) else reply
        parts = [reply] if isinstance(reply, str | ToolCall) else reply
        # Each id is new, or the gateway would hand back an earlier run's results.
        id = uuid.uuid4().hex
        asked = [part for part in parts if isinstance(part, ToolCall)]
        calls = [(f"call_{id[:8]}_{number}", *one) for number, one in enumerate(asked)]
        text = "".join(part for part in parts if isinstance(part, str))
        whole = endpoint.whole(Said(id, body.get("model"), text, calls, *self._usage))
        if not body.get("stream"):
            return httpx2.Response(200, json=whole)
        events = (
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}"
            for event in endpoint.events(whole)
        )
        stream = "".join(f"{event}\n\n" for event in events)
        return httpx2.Response(200, text=stream, headers={"content-type": "text/event-stream"})
