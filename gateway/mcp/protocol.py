"""MCP's messages, as both sides of the proxy read and write them."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any

from gateway.base.jsonvalue import dump, load

Message = dict[str, Any]

# These protocol versions open with `initialize`. The stateless version has no handshake: each
# request carries the version and the client's capabilities in its `_meta`.
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"

META = "io.modelcontextprotocol/"
VERSION_KEY = f"{META}protocolVersion"
CAPABILITIES_KEY = f"{META}clientCapabilities"
CLIENT_KEY = f"{META}clientInfo"
SERVER_KEY = f"{META}serverInfo"
LOG_LEVEL_KEY = f"{META}logLevel"
SUBSCRIPTION_KEY = f"{META}subscriptionId"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

# What a server may ask of a client, and the capability that each needs.
REQUEST_CAPABILITIES = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
MAX_MESSAGE_BYTES = 32 * 1024 * 1024
_MAX_LEVELS = 400  # well within what Python can compare and write again


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.body: Message = {"error": {"code": code, "message": message}}
        if data is not None:
            self.body["error"]["data"] = data


def notification(method: str, params: Message | None = None) -> Message:
    message: Message = {"jsonrpc": "2.0", "method": method}
    return message if params is None else message | {"params": params}


def response(id: Any, body: Message) -> Message:
    """`body` has `result` or `error`."""
    return {"jsonrpc": "2.0", "id": id, **body}


def body_of(message: Message) -> Message:
    """Return a response's `result` or `error`, without its id.

    A malformed error is repaired, because a strict client would drop it and keep waiting.
    """
    if (error := message.get("error")) is None:
        return {"result": message.get("result")}
    given = member(message, "error")
    if type(given.get("code")) is not int:
        given = given | {"code": INTERNAL_ERROR}
    if type(given.get("message")) is not str:
        given = given | {"message": encode(error).decode()}
    return {"error": given}


def is_id(value: Any) -> bool:
    return type(value) in (int, str)


def member(value: Any, name: str) -> Message:
    """Return `value[name]` if both are objects, or else {}. A peer may have sent anything."""
    found = value.get(name) if type(value) is dict else None
    return found if type(found) is dict else {}


def objects(value: Any) -> list[Message]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def malformed(message: Any) -> Message | None:
    """If `message` is not a JSON-RPC message, return the error response for it."""
    id = message.get("id") if type(message) is dict else None
    if type(message) is not dict:
        fault = "A message is one JSON object. Batches are not supported."
    elif "method" not in message:
        if "result" in message or "error" in message:
            return None
        fault = "A request needs a `method`."
    elif type(message["method"]) is not str or ("id" in message and not is_id(id)):
        fault = "`method` must be text, and `id` text or a whole number."
    elif type(message.get("params") or {}) is not dict:
        fault = "`params` must be an object."
    else:
        return None
    body = RpcError(INVALID_REQUEST, fault).body
    return response(id if is_id(id) else None, body)


def unreadable(why: object) -> Message:
    return response(None, RpcError(PARSE_ERROR, f"Not a JSON message: {why}.").body)


def handshake_version(wanted: Any) -> str:
    """Return `wanted` if a handshake can agree on it, or else the newest such version."""
    return str(wanted) if wanted in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]


@functools.cache
def identity() -> Message:
    from importlib.metadata import version

    return {"name": "tool-gateway", "version": version("tool-gateway")}


def decode(line: bytes | str) -> Any:
    """Parse one message. Raises ValueError."""
    try:
        return load(line)
    except ValueError:
        # JavaScript may write half of a surrogate pair. Such a message still needs a response.
        with contextlib.suppress(RecursionError):
            if not _is_too_deep(message := json.loads(line)):
                return message
        raise ValueError(f"it is nested too deeply (the limit is {_MAX_LEVELS} levels)") from None


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_LEVELS):
        level = [
            inner
            for outer in level
            if type(outer) in (dict, list)
            for inner in (outer.values() if type(outer) is dict else outer)
        ]
    return bool(level)


def decode_lossy(line: bytes | str) -> Any:
    """Like `decode`, but put `?` for each lone surrogate, which could not be recorded."""
    try:
        return load(line)
    except ValueError:
        return load(json.dumps(decode(line), ensure_ascii=False).encode(errors="replace"))


def encode(message: Any) -> bytes:
    try:
        return dump(message, inf_nan_mode="strings")  # JSON has no NaN
    except ValueError:
        return json.dumps(json.loads(json.dumps(message), parse_constant=str)).encode()


class Lines:
    """Splits a stream into lines. A line over the limit is dropped, and None takes its place."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._start: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes | None]:
        *ends, rest = data.split(b"\n")
        if not (rest or self._size) and len(data) <= self._limit:
            return [*ends]
        lines: list[bytes | None] = []
        for line in ends:
            if self._size <= self._limit < self._size + len(line):
                lines.append(None)
            elif self._size <= self._limit:
                lines.append(b"".join((*self._start, line)) if self._start else line)
            self._start, self._size = [], 0
        if rest and self._size <= self._limit:
            self._start.append(rest)
            self._size += len(rest)
            if self._size > self._limit:
                self._start = []
                lines.append(None)
        return lines
