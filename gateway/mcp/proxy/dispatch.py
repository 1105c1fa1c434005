"""The proxy's side of the protocol, whatever carries the messages."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import results
from gateway.mcp.proxy.calls import Calls, internal_error
from gateway.mcp.proxy.context import Work
from gateway.mcp.proxy.notifications import LIST_CHANGES, Listener, Notifications
from gateway.mcp.proxy.peer import LOG_LEVELS, Channel, Peer, Request
from gateway.mcp.upstream import catalog
from gateway.mcp.upstream.catalog import COMPLETE, GET, READ
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import ConnectionLost
from gateway.mcp.waiting import Abandoned
from gateway.policy import evaluate
from gateway.runtime.session import RuntimeSession

MAX_OPEN_REQUESTS = 1024
SETTLE_PATIENCE = 5
_DECIDED = frozenset({"tools/call", READ, GET, COMPLETE})

_Handler = Callable[[Request], Message]


class Proxy:
    """One session for all its clients, so that none can shed its caps by reconnecting."""

    def __init__(
        self,
        conversation: RuntimeSession,
        patience: float,
        calls: Calls | None = None,
        news: Notifications | None = None,
    ) -> None:
        """Several proxies of one engine must share their `news`."""
        self._conversation, self._runtime = conversation, conversation.runtime
        self.busy: list[None] = []  # one for each piece of work that has not ended
        assert self._runtime.upstreams is not None
        self._upstreams = self._runtime.upstreams
        self._calls = calls or Calls(conversation, patience, self._upstreams.store_option)
        self._news = news or Notifications(self._runtime, lambda: self._definitions(stateless=True))
        self._upstreams.clients = self._news
        self._identity = protocol.identity() | {"title": self._runtime.name}
        shared: dict[str, _Handler] = dict.fromkeys(catalog.LISTS, self._list_catalog)
        shared["tools/list"] = self._list_tools
        self._stateless_handlers = shared | {
            "server/discover": self._discover,
            "subscriptions/listen": self._listen,
        }
        self._session_handlers = shared | {
            "ping": lambda request: {"result": {}},
            "logging/setLevel": self._set_log_level,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
        }

    def receive(self, peer: Peer, channel: Channel, message: Any) -> Work | None:
        """Never waits. Call it in the order of arrival, and run what it returns on any thread."""
        if fault := malformed(message):
            channel(fault)
        elif "method" not in message:
            peer.take_answer(message)
        elif "id" not in message:
            return self._take_notification(peer, message)
        elif message["id"] in peer.requests:
            # Under that id, the client would take this for the response to the earlier request.
            text = f"The request {shorten(repr(message['id']), 80)} is still open. Use a new id."
            channel(protocol.response(None, RpcError(protocol.INVALID_REQUEST, text).body))
        else:
            request = Request(peer, channel, message)
            try:
                return self._accept(request)
            except RpcError as error:
                request.respond(error.body)
            except Exception as error:  # or nobody would read the next message
                request.respond(internal_error(error))
        return None

    def start(self, work: Work) -> None:
        """Run work on a thread of its own."""
        self.busy.append(None)
        threads.start(work, lambda *_: self.busy.pop())

    def wind_down(self) -> None:
        """Cancel the calls that are running, and give them time to be recorded."""
        self._calls.cancel_all()
        give_up = time.monotonic() + SETTLE_PATIENCE
        while self.busy and time.monotonic() < give_up:
            time.sleep(0.01)

    def forget(self, peer: Peer) -> None:
        peer.cancel_all()
        if listener := self._news.of(peer):
            self._news.remove(listener)

    def input_schema(self, name: Any) -> Any:
        tool = self._runtime.policy.by_any_name.get(name) if type(name) is str else None
        return tool and tool.offered_schema

    def _accept(self, request: Request) -> Work | None:
        if len(request.peer.requests) >= MAX_OPEN_REQUESTS:
            message = f"{MAX_OPEN_REQUESTS:,} requests are open. Wait for some to end."
            raise RpcError(protocol.INVALID_REQUEST, message)
        if request.stateless:
            request.check_envelope()
        request.peer.requests[request.id] = request
        if request.method in _DECIDED:
            return self._calls.accept(request)
        if request.method == "initialize":
            request.respond(self._initialize(request))
            return None
        handlers = self._stateless_handlers if request.stateless else self._session_handlers
        if (handler := handlers.get(request.method)) is None:
            raise RpcError(
                protocol.METHOD_NOT_FOUND, f"Method not found: {shorten(request.method, 80)}"
            )
        return lambda: request.respond(self._handle(handler, request))

    def _handle(self, handler: _Handler, request: Request) -> Message:
        try:
            return handler(request)
        except RpcError as error:
            return error.body
        except (ConnectionLost, Abandoned) as error:
            why = self._masked(str(error)) or "its server did not answer in time"
            return RpcError(protocol.INTERNAL_ERROR, f"{request.method} failed: {why}.").body
        except Exception as error:
            return internal_error(error)

    def _take_notification(self, peer: Peer, message: Message) -> Work | None:
        method = message["method"]
        if method == "notifications/cancelled":
            id = member(message, "params").get("requestId")
            if protocol.is_id(id) and (request := peer.requests.get(id)):
                request.cancel()
        elif method == "notifications/initialized" and self._news.of(peer) is None:
            self._news.add(Listener(peer.channel, frozenset(LIST_CHANGES.values()), peer))
        # A server that asked for roots as it started had nobody to ask.
        tells_of_roots = method in ("notifications/initialized", "notifications/roots/list_changed")
        if tells_of_roots and "roots" in peer.capabilities:
            return self._announce_roots
        return None

    def _announce_roots(self) -> None:
        for server in self._servers:
            run_blocking(server.roots_changed(Caller()))

    def _initialize(self, request: Request) -> Message:
        request.peer.capabilities = member(request.params, "capabilities")
        versions, wanted = protocol.HANDSHAKE_VERSIONS, request.params.get("protocolVersion")
        version = wanted if wanted in versions else versions[-1]
        return {
            "result": {"protocolVersion": version, "serverInfo": self._identity, **self._about()}
        }

    def _discover(self, request: Request) -> Message:
        about = self._about() | {"_meta": {protocol.SERVER_KEY: self._identity}}
        return {"result": {"supportedVersions": [protocol.STATELESS_VERSION], **about}}

    def _about(self) -> Message:
        shelf, listed = self._upstreams.catalog, self._callable()
        capabilities: Message = {"tools": {"listChanged": True}}
        if READ in listed and (servers := shelf.having("resources")):
            subscribe = any(
                member(one.capabilities, "resources").get("subscribe") for one in servers
            )
            capabilities["resources"] = {"listChanged": True, "subscribe": subscribe}
        if GET in listed and shelf.having("prompts"):
            capabilities["prompts"] = {"listChanged": True}
        if COMPLETE in listed and shelf.having("completions"):
            capabilities["completions"] = {}
        if shelf.having("logging"):
            capabilities["logging"] = {}
        instructions = self._masked(self._upstreams.instructions)
        return {"capabilities": capabilities} | (
            {"instructions": instructions} if instructions else {}
        )

    def _list_tools(self, request: Request) -> Message:
        self._runtime.current()
        for server in self._servers:
            run_blocking(server.refresh(Caller()))
        self._runtime.warn_of_absent_tools()
        return {"result": {"tools": self._definitions(stateless=request.stateless)}}

    def _definitions(self, *, stateless: bool) -> list[Message]:
        policy = self._runtime.policy
        return [
            results.definition(policy, tool, stateless=stateless)
            for tool in evaluate.callable_tools(policy, self._conversation.identity)
            if tool.name not in catalog.DEFINITIONS
        ]

    def _list_catalog(self, request: Request) -> Message:
        """Only what could be read is listed."""
        self._runtime.current()
        key = catalog.LISTS[request.method][0]
        tool, argument = (GET, "name") if key == "prompts" else (READ, "uri")
        items = []
        if tool in self._callable():
            items = [
                item
                for item in run_blocking(
                    self._upstreams.catalog.items(request.method, request.caller)
                )
                if key == "resourceTemplates"
                or self._conversation.check(tool, {argument: item.get(argument)}).verdict != "deny"
            ]
        items = self._masked(items)
        # Unlike a tool's definition, these words are not pinned.
        if items and not self._runtime.policy.tools[tool].trusted:
            self._conversation.taint(f"the result of `{request.method}`", dump_text(items))
        return {"result": {key: items}}

    def _set_log_level(self, request: Request) -> Message:
        if (level := request.text("level")) not in LOG_LEVELS:
            raise RpcError(protocol.INVALID_PARAMS, f"`level` is one of {', '.join(LOG_LEVELS)}.")
        request.peer.log_level = level
        for server in self._upstreams.catalog.having("logging"):
            run_blocking(server.set_log_level(level, Caller()))
        return {"result": {}}

    def _subscribe(self, request: Request) -> Message:
        if (listener := self._news.of(request.peer)) is None:
            raise RpcError(protocol.INVALID_REQUEST, "Finish the handshake first.")
        body: Message = self._masked(self._watch(listener, request.text("uri"), request))
        return body

    def _unsubscribe(self, request: Request) -> Message:
        if listener := self._news.of(request.peer):
            self._news.unsubscribe(listener, [request.text("uri")])
        return {"result": {}}

    def _watch(self, listener: Listener, uri: str, request: Request) -> Message:
        decision = self._conversation.check(READ, {"uri": uri})
        if decision.verdict != "allow":  # the address reaches the server, and nobody is asked
            reason = f"Only a resource that can be read unasked is watched. {decision.reason or ''}"
            raise RpcError(results.NOT_DELIVERED, reason.strip())
        server = run_blocking(self._upstreams.catalog.resource_owner(uri, request.caller))
        return self._news.subscribe(listener, uri, server)

    def _listen(self, request: Request) -> Message:
        wanted = member(request.params, "notifications")
        lists = frozenset(name for name in LIST_CHANGES.values() if wanted.get(name) is True)
        listener = Listener(request.channel, lists, subscription=request.id)
        try:
            uris = wanted.get("resourceSubscriptions")
            for uri in uris if type(uris) is list else ():
                with contextlib.suppress(RpcError):
                    self._watch(listener, str(uri), request)
            granted: Message = dict.fromkeys(sorted(lists), True)
            if listener.uris:
                granted["resourceSubscriptions"] = list(listener.uris)
            self._news.add(listener, granted)
            ended = threading.Event()
            with request.caller.on_cancel(ended.set):
                while not (request.peer.gone or ended.wait(0.2)):
                    pass
        finally:
            self._news.remove(listener)
        return {"result": {"_meta": {protocol.SUBSCRIPTION_KEY: request.id}}}

    @property
    def _servers(self) -> Sequence[Server]:
        return self._upstreams.catalog.servers

    def _callable(self) -> set[str]:
        tools = evaluate.callable_tools(self._runtime.policy, self._conversation.identity)
        return {tool.name for tool in tools}

    def _masked(self, value: Any) -> Any:
        return self._runtime.policy.masker.for_model(value)


def malformed(message: Any) -> Message | None:
    """The response to something that is not a JSON-RPC message."""
    id = message.get("id") if type(message) is dict else None
    if type(message) is not dict:
        fault = "A message is one JSON object. Batches are not supported."
    elif "method" not in message:
        if "result" in message or "error" in message:
            return None
        fault = "A request needs a `method`."
    elif type(message["method"]) is not str or ("id" in message and not protocol.is_id(id)):
        fault = "`method` must be text, and `id` text or a whole number."
    elif type(message.get("params") or {}) is not dict:
        fault = "`params` must be an object."
    else:
        return None
    body = RpcError(protocol.INVALID_REQUEST, fault).body
    return protocol.response(id if protocol.is_id(id) else None, body)


def unreadable(why: object) -> Message:
    return protocol.response(
        None, RpcError(protocol.PARSE_ERROR, f"Not a JSON message: {why}.").body
    )
