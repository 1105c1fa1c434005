"""The interfaces on both sides of a connection: its transport, and the proxy's clients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from gateway.base.caller import Caller
from gateway.base.failure import Failure
from gateway.base.running import Blocked
from gateway.mcp.protocol import Message
from gateway.mcp.waiting import Promise

# Receives each request or notification from the server, and must not wait for the server.
# The second argument is the id of the request that the message belongs to, if that is known.
Deliver = Callable[[Message, int | None], object]


class ConnectionLost(Exception):
    """No response will come. The message is a phrase that says why."""

    def __init__(self, why: str, failure: Failure | None = None) -> None:
        super().__init__(why)
        self.failure = failure  # None if the server crashed


def interrupted(why: str, *, sent: bool) -> ConnectionLost:
    """Return a transient failure. A request that was not sent is safe to retry, even a write."""
    failure = Failure(("builtins.ConnectionError",), why, nothing_changed=not sent)
    return ConnectionLost(why, failure)


class PendingResponse(Promise[Message | ConnectionLost]):
    __slots__ = ("discard",)

    discard: Callable[[], object]  # frees what the transport keeps for the request


class Transport(Protocol):
    local: bool  # the gateway started the server, and can end it
    isolation: str
    lost: bool

    async def request(
        self, request: Message, deadline: float, caller: Caller, schema: Any
    ) -> PendingResponse:
        """Send a request once. Raises ConnectionLost."""

    async def send(self, message: Message, caller: Caller) -> None:
        """Try to send a notification or a response, even if the caller has cancelled."""

    def initialized(self, version: str) -> None:
        """Take note that the handshake has agreed on this protocol version."""

    def refusals(self, text: str) -> Sequence[Blocked]:
        """Return what the sandbox has refused since the last call, or what `text` shows."""

    def close(self) -> bool:
        """Block until closed. Return whether all of the server's work has certainly ended."""


class Downstream(Protocol):
    """The receiver of what a server sends to the proxy's clients."""

    def notify(self, message: Message) -> None:
        """Pass on a notification without waiting. Any thread may call this."""

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        """Pass on requests. Each answer has `result` or `error`. Raises Abandoned or RpcError."""


class CallClient(Downstream, Protocol):
    """The client that made one call."""

    extras: Message  # the request's parameters, other than the call's name and arguments
    meta: Message
    capabilities: Message
    log_level: str | None


# The proxy sets this, so that a runner can reach the client without the runtime knowing of MCP.
current_client: ContextVar[CallClient | None] = ContextVar("current_client", default=None)
