"""A client, and one request of its."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from gateway.base.caller import Caller
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.waiting import Abandoned

# Carries messages to the client. None says that a request has ended with no response.
Channel = Callable[[Message | None], object]

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
POLL = 0.05
_CACHEABLE = ("server/discover", "resources/read")
_MAY_ASK = ("tools/call", "resources/read", "prompts/get")  # in the newer protocol version
# Errors of the older protocol version that the newer must not send. The second asks to open a page.
_RETIRED = {protocol.RESOURCE_NOT_FOUND: protocol.INVALID_PARAMS, -32042: protocol.INTERNAL_ERROR}


class Peer:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel  # for messages that belong to no request
        self.capabilities: Message = {}
        self.log_level = "info"
        self.gone = False  # it can answer nothing more
        self.requests: dict[Any, Request] = {}
        self._questions: dict[Any, SimpleQueue[Message]] = {}
        self._ids = itertools.count(1)

    def cancel_all(self) -> None:
        self.gone = True
        for request in list(self.requests.values()):
            request.cancel()

    def take_answer(self, message: Message) -> None:
        if protocol.is_id(id := message.get("id")) and (box := self._questions.get(id)):
            box.put(protocol.body_of(message))

    def ask(self, channel: Channel, request: Message, wanted: Callable[[], bool]) -> Message:
        """Raises Abandoned once the answer is no longer wanted."""
        id = next(self._ids)
        box = self._questions[id] = SimpleQueue()
        try:
            channel({**request, "jsonrpc": "2.0", "id": id})
            while not box.empty() or (wanted() and not self.gone):
                with contextlib.suppress(Empty):
                    return box.get(timeout=POLL)
        finally:
            del self._questions[id]
        channel(protocol.notification("notifications/cancelled", {"requestId": id}))
        raise Abandoned

    def ask_each(
        self, channel: Channel, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        def wanted() -> bool:
            return not caller.cancelled and time.monotonic() < deadline

        return {key: self.ask(channel, request, wanted) for key, request in requests.items()}


class Request:
    """It gets one response, in its own protocol version's form, or none if it is cancelled."""

    __slots__ = (
        "arrived",
        "caller",
        "capabilities",
        "channel",
        "dismissed",
        "id",
        "log_level",
        "meta",
        "method",
        "params",
        "peer",
        "stateless",
    )

    def __init__(self, peer: Peer, channel: Channel, message: Message) -> None:
        self.peer, self.channel = peer, channel
        self.id, self.method = message["id"], message["method"]
        self.params = member(message, "params")
        self.meta = meta = member(self.params, "_meta")
        self.arrived = time.monotonic()
        self.caller = Caller()
        self.dismissed = False  # it repeats a call whose approval dialog was closed unanswered
        self.stateless = protocol.VERSION_KEY in meta and self.method != "initialize"
        self.capabilities = peer.capabilities
        self.log_level: str | None = peer.log_level
        if self.stateless:
            may_ask = self.method in _MAY_ASK
            self.capabilities = member(meta, protocol.CAPABILITIES_KEY) if may_ask else {}
            self.log_level = meta.get(protocol.LOG_LEVEL_KEY)

    def check_envelope(self) -> None:
        if (version := self.meta[protocol.VERSION_KEY]) != protocol.STATELESS_VERSION:
            data = {"supported": [protocol.STATELESS_VERSION], "requested": version}
            raise RpcError(protocol.UNSUPPORTED_VERSION, "Unsupported protocol version", data)
        if type(self.meta.get(protocol.CAPABILITIES_KEY)) is not dict:
            raise RpcError(protocol.INVALID_PARAMS, f"_meta needs {protocol.CAPABILITIES_KEY}.")

    def text(self, name: str) -> str:
        if type(value := self.params.get(name)) is not str:
            raise RpcError(protocol.INVALID_PARAMS, f"{self.method} needs `{name}`, as text.")
        return value

    def cancel(self) -> None:
        self.caller.cancel()

    def respond(self, body: Message) -> None:
        if self.peer.requests.get(self.id) is self:
            self.peer.requests.pop(self.id, None)
        if self.caller.cancelled:
            self.channel(None)
        else:
            self.channel({"jsonrpc": "2.0", "id": self.id, **self._in_its_terms(body)})

    def _in_its_terms(self, body: Message) -> Message:
        result = body.get("result")
        if type(result) is not dict:
            error = member(body, "error")
            if self.stateless and type(code := error.get("code")) is int and code in _RETIRED:
                return {"error": error | {"code": _RETIRED[code]}}
        elif self.stateless:
            result = {"resultType": "complete"} | result
            if self.method in _CACHEABLE or self.method.endswith("/list"):
                # An answer from a client's cache would get round the policy and the log.
                result |= {"ttlMs": 0, "cacheScope": "private"}
            return {"result": result}
        elif "resultType" in result or type(result.get("structuredContent", result)) is not dict:
            result = {key: value for key, value in result.items() if key != "resultType"}
            if type(result.get("structuredContent")) is not dict:
                result.pop("structuredContent", None)  # the older protocol version has only objects
            return {"result": result}
        return body


def is_loud_enough(message: Message, threshold: str | None) -> bool:
    level = member(message, "params").get("level")
    return threshold in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(threshold) :]


def check_capabilities(capabilities: Message, requests: Mapping[str, Message]) -> None:
    needed = {protocol.REQUEST_CAPABILITIES[request["method"]] for request in requests.values()}
    if missing := sorted(needed - capabilities.keys()):
        data: Message = {"requiredCapabilities": {name: {} for name in missing}}
        message = f"The client does not offer {' or '.join(missing)}."
        raise RpcError(protocol.MISSING_CAPABILITY, message, data)
