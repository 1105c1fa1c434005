"""A client of the proxy, and its requests."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Caller, Event
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.waiting import Abandoned, Promise, wait_for_any

# Sends a message to the client without waiting. None means that a request ends with no response.
Channel = Callable[[Message | None], object]

# A server can write faster than a client reads. Beyond this backlog, notifications are dropped.
MAX_BACKLOG_BYTES = 4 * 1024 * 1024
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_CACHEABLE = ("server/discover", "resources/read")
_MAY_ASK = ("tools/call", "resources/read", "prompts/get")  # in the stateless protocol
# Error codes that the stateless protocol must not send. The second asks the client to open a page.
_RETIRED = {protocol.RESOURCE_NOT_FOUND: protocol.INVALID_PARAMS, -32042: protocol.INTERNAL_ERROR}


class Peer:
    """One client."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel  # for messages that belong to no request
        self.capabilities: Message = {}
        self.log_level = "info"
        self.gone = Event()  # the client can send nothing more
        self.requests: dict[Any, Request] = {}
        self._questions: dict[Any, Promise[Message]] = {}
        self._ids = itertools.count(1)

    def cancel_all(self) -> None:
        self.gone.set()
        for request in list(self.requests.values()):
            request.caller.cancel()

    def take_answer(self, message: Message) -> None:
        if protocol.is_id(id := message.get("id")) and (answer := self._questions.get(id)):
            answer.resolve(protocol.body_of(message))

    async def ask(
        self, channel: Channel, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        """Send requests to the client, one after another. Raises Abandoned."""
        answers = {}
        for key, request in requests.items():
            id = next(self._ids)
            answer = self._questions[id] = Promise()
            try:
                channel({**request, "jsonrpc": "2.0", "id": id})
                await wait_for_any(caller, (answer, self.gone), deadline)
            finally:
                del self._questions[id]
            if not answer.is_set:
                channel(protocol.notification("notifications/cancelled", {"requestId": id}))
                raise Abandoned
            answers[key] = answer.value
        return answers


class Request:
    """A client's request. It gets one response in its protocol version, or none if cancelled."""

    __slots__ = (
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
        self.caller = AsyncCaller()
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

    def respond(self, body: Message) -> None:
        if self.peer.requests.get(self.id) is self:
            self.peer.requests.pop(self.id, None)
        if self.caller.cancelled:
            self.channel(None)
        else:
            self.channel({"jsonrpc": "2.0", "id": self.id, **self._translated(body)})

    def _translated(self, body: Message) -> Message:
        """Return a response's body in the form that this request's protocol version needs."""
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
                result.pop("structuredContent", None)  # the handshake versions allow only objects
            return {"result": result}
        return body


def meets_log_level(message: Message, threshold: str | None) -> bool:
    level = member(message, "params").get("level")
    return threshold in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(threshold) :]


def check_capabilities(capabilities: Message, requests: Mapping[str, Message]) -> None:
    needed = {protocol.REQUEST_CAPABILITIES[request["method"]] for request in requests.values()}
    if missing := sorted(needed - capabilities.keys()):
        data: Message = {"requiredCapabilities": {name: {} for name in missing}}
        message = f"The client does not offer {' or '.join(missing)}."
        raise RpcError(protocol.MISSING_CAPABILITY, message, data)
