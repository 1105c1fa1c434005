"""What clients hear outside any call: changed lists, changed resources and logs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy.context import masked, withholds
from gateway.mcp.proxy.peer import Channel, Peer, check_capabilities, is_loud_enough
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import ConnectionLost
from gateway.mcp.waiting import Abandoned
from gateway.runtime.runtime import Runtime

# Each notification, by the name that a listener asks for it with.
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

    def tell(self, method: str, params: Message) -> None:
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
            return self.peer is not None and is_loud_enough(message, self.peer.log_level)
        if method == "notifications/elicitation/complete":
            return self.peer is not None
        return LIST_CHANGES.get(str(method)) in self.lists


class Notifications:
    def __init__(self, engine: Runtime, tools: Callable[[], object]) -> None:
        self._runtime, self._tools = engine, tools
        self._listeners: list[Listener] = []
        self._last_tools = tools()
        self._subscribing, self._telling = threading.Lock(), threading.Lock()

    def add(self, listener: Listener, granted: Message | None = None) -> None:
        """What was `granted` is the first thing that it hears, and it misses nothing after that."""
        with self._telling:
            if granted is not None:
                listener.tell(
                    "notifications/subscriptions/acknowledged", {"notifications": granted}
                )
            self._listeners = [*self._listeners, listener]

    def remove(self, listener: Listener) -> None:
        with self._telling:
            self._listeners = [one for one in self._listeners if one is not listener]
        self.unsubscribe(listener, list(listener.uris))

    def of(self, peer: Peer) -> Listener | None:
        return next((one for one in self._listeners if one.peer is peer), None)

    def subscribe(self, listener: Listener, uri: str, server: Server) -> Message:
        with self._subscribing:
            listener.uris[uri] = server
            body = run_blocking(server.subscribe(uri, Caller(), wanted=True))
            if "error" in body:
                del listener.uris[uri]
            return body

    def unsubscribe(self, listener: Listener, uris: Iterable[str]) -> None:
        for uri in uris:
            with self._subscribing, contextlib.suppress(ConnectionLost, Abandoned):
                server = listener.uris.pop(uri, None)
                if server and not any(uri in other.uris for other in self._listeners):
                    run_blocking(server.subscribe(uri, Caller(), wanted=False))

    def notify(self, message: Message) -> None:
        policy = self._runtime.policy
        if message["method"] == "notifications/message" and withholds(policy):
            return
        with self._telling:
            for listener in self._listeners:
                if listener.wants(message):
                    listener.tell(message["method"], member(masked(policy, message), "params"))

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        peers = [listener.peer for listener in self._listeners if listener.peer]
        if len(peers) != 1:
            raise RpcError(protocol.METHOD_NOT_FOUND, "There is no one client to ask.")
        check_capabilities(peers[0].capabilities, requests)
        questions = {key: masked(self._runtime.policy, one) for key, one in requests.items()}
        return peers[0].ask_each(peers[0].channel, questions, deadline, caller)

    def policy_changed(self) -> None:
        threads.start(self._announce_tools, lambda *_: None)

    def _announce_tools(self) -> None:
        earlier, self._last_tools = self._last_tools, self._tools()
        if earlier != self._last_tools:
            self.notify(protocol.notification("notifications/tools/list_changed"))
