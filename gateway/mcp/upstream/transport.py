"""What a transport does for a connection, and what a proxy's client does for a server."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.base.caller import Caller
from gateway.base.failure import Failure
from gateway.base.running import Blocked
from gateway.mcp.protocol import Message

# Given each request or notification from the server and, where the transport knows it, the id of
# the request that it belongs to. It must not wait for the server.
Deliver = Callable[[Message, int | None], object]


class ConnectionLost(Exception):
    """No reply will come. The message is a phrase that says why."""

    def __init__(self, why: str, failure: Failure | None = None) -> None:
        super().__init__(why)
        self.failure = failure  # if there is more to go on than a crash


class Abandoned(Exception):
    """The deadline passed, or the caller left."""


class Unanswered(Abandoned):
    """The same, while the server was doing nothing but wait for the client's input."""


def never_sent(why: str) -> ConnectionLost:
    """The server did not get the request, so the pipeline may try again whatever its effect."""
    return ConnectionLost(why, Failure(("builtins.ConnectionError",), why, nothing_changed=True))


class Transport(Protocol):
    local: bool  # the gateway started the server, and can end it
    isolation: str
    lost: bool

    def exchange(
        self, request: Message, deadline: float, caller: Caller, schema: Any = None
    ) -> Message:
        """Send a request once, and return its response. Raises ConnectionLost or Abandoned."""

    def send(self, message: Message) -> None:
        """A notification or a response. It may not arrive."""

    def shook_hands(self, version: str) -> None: ...

    def refusals(self, text: str) -> Sequence[Blocked]:
        """What the sandbox has refused since it was last asked, or as `text` shows."""

    def close(self) -> bool:
        """Whether all of the server's work has certainly ended."""


class Downstream(Protocol):
    """The proxy's clients, for what a server says outside any call."""

    def notify(self, message: Message) -> None: ...

    def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        """Each answer has `result` or `error`. Raises Abandoned."""


class CallClient(Downstream, Protocol):
    """The client that made the call in hand."""

    extras: Message  # the request's parameters that are not the call's name or arguments
    meta: Message
    capabilities: Message
    log_level: str | None


visitor: ContextVar[CallClient | None] = ContextVar("visitor", default=None)


@dataclass(frozen=True)
class Proxying:
    """What the proxy knows before its servers start."""

    command: Sequence[str] = ()  # a server named on the command line
    version: str | None = None  # of its only client
    capabilities: Message | None = None
    shared: bool = False  # its clients must not hear of each other's calls
