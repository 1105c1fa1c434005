"""What clients receive outside any call: changed lists, changed resources and logs."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gateway.base.caller import Caller
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy.context import masked, withholds
from gateway.mcp.proxy.peer import Channel, Peer, check_capabilities, meets_log_level
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import ConnectionLost
from gateway.mcp.waiting import Abandoned, Mutex
from gateway.policy.compiled import Policy

# For each notification, the name that a listener uses to ask for it.
LIST_CHANGES = {
    f"notifications/{kind}/list_changed": f"{kind}ListChanged"
    for kind in ("tools", "prompts", "resources")
}


@dataclass(eq=False)
class Listener:
    """A client that did a handshake, or one `subscriptions/listen` request."""

    channel: Channel
    lists: frozenset[str]
    peer: Peer | None = None
    subscription: Any = None
    uris: dict[str, Server] = field(default_factory=dict)

    def send(self, method: str, params: Message) -> None:
        meta = {k: v for k, v in member(params, "_meta").items() if k != protocol.SUBSCRIPTION_KEY}
        if self.peer is None:
            meta[protocol.SUBSCRIPTION_KEY] = self.subscription
        params = {key: value for key, value in params.items() if key != "_meta"}
        self.channel(protocol.notification(method, params | {"_meta": meta} if meta else params))

    def wants(self, message: Message) -> bool:
        method = message["method"]
        if method == "notifications/resources/updated":
            return str(member(message, "params").get("uri")) in self.uris
        if method == "notifications/message":
            return self.peer is not None and meets_log_level(message, self.peer.log_level)
        if method == "notifications/elicitation/complete":
            return self.peer is not None
        return LIST_CHANGES.get(str(method)) in self.lists


class Notifications:
    """The listeners of one runtime.

    `tools` returns a value that changes whenever the list of tools does. With `shared`, the clients
    are strangers to each other. What a server says outside any call could then be about another
    client, so only changes to lists and resources are passed on.
    """

    def __init__(
        self, policy: Callable[[], Policy], tools: Callable[[], object], *, shared: bool = False
    ) -> None:
        self._policy, self._tools, self._shared = policy, tools, shared
        self._listeners: list[Listener] = []
        self._subscribing, self._sending = Mutex(), threading.Lock()

    def add(self, listener: Listener, granted: Message | None = None) -> None:
        """Add a listener. Its first message says what was `granted`, and it misses no later one."""
        if not self._listeners:
            self._loop, self._last_tools = asyncio.get_running_loop(), self._tools()
        with self._sending:
            if granted is not None:
                method = "notifications/subscriptions/acknowledged"
                listener.send(method, {"notifications": granted})
            self._listeners = [*self._listeners, listener]

    async def remove(self, listener: Listener, caller: Caller) -> None:
        self._listeners = [other for other in self._listeners if other is not listener]
        await self.unsubscribe(listener, list(listener.uris), caller)

    def listener_of(self, peer: Peer) -> Listener | None:
        return next((listener for listener in self._listeners if listener.peer is peer), None)

    async def subscribe(
        self, listener: Listener, uri: str, server: Server, caller: Caller
    ) -> Message:
        async with self._subscribing.held(caller):
            listener.uris[uri] = server
            body = await server.subscribe(uri, caller, wanted=True)
            if "error" in body:
                del listener.uris[uri]
            return body

    async def unsubscribe(self, listener: Listener, uris: Iterable[str], caller: Caller) -> None:
        for uri in uris:
            with contextlib.suppress(ConnectionLost, Abandoned):
                async with self._subscribing.held(caller):
                    server = listener.uris.pop(uri, None)
                    if server and not any(uri in other.uris for other in self._listeners):
                        await server.subscribe(uri, caller, wanted=False)

    def notify(self, message: Message) -> None:
        method = message["method"]
        if self._shared and not str(method).endswith(("/list_changed", "/updated")):
            return
        policy = self._policy()
        if method == "notifications/message" and withholds(policy):
            return
        with self._sending:
            for listener in self._listeners:
                if listener.wants(message):
                    listener.send(method, member(masked(policy, message), "params"))

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        peers = [listener.peer for listener in self._listeners if listener.peer]
        if self._shared or len(peers) != 1:
            raise RpcError(protocol.METHOD_NOT_FOUND, "There is no one client to ask.")
        check_capabilities(peers[0].capabilities, requests)
        questions = {key: masked(self._policy(), request) for key, request in requests.items()}
        return await peers[0].ask(peers[0].channel, questions, deadline, caller)

    def policy_changed(self) -> None:
        if self._listeners:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._announce_tools)

    def _announce_tools(self) -> None:
        earlier, self._last_tools = self._last_tools, self._tools()
        if earlier != self._last_tools:
            self.notify(protocol.notification("notifications/tools/list_changed"))
