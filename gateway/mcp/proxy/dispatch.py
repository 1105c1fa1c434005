"""Dispatches a client's messages, whatever transport carries them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Caller
from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import results
from gateway.mcp.proxy.calls import Calls, error_body
from gateway.mcp.proxy.notifications import LIST_CHANGES, Listener, Notifications
from gateway.mcp.proxy.peer import LOG_LEVELS, Channel, Peer, Request
from gateway.mcp.upstream import catalog
from gateway.mcp.upstream.catalog import COMPLETE, GET, READ
from gateway.mcp.upstream.transport import ConnectionLost
from gateway.mcp.waiting import Abandoned
from gateway.policy import evaluate

MAX_OPEN_REQUESTS = 1024
SETTLE_TIMEOUT = 5
_DECIDED = frozenset({"tools/call", READ, GET, COMPLETE})

_Handler = Callable[[Request], Awaitable[Message]]


class Proxy:
    """All of a proxy's clients share one session, so reconnecting resets no budget."""

    def __init__(self, calls: Calls, notifications: Notifications | None = None) -> None:
        """Several proxies of one runtime must share their `notifications`."""
        self._calls, self._session, self._runtime = calls, calls.session, calls.session.runtime
        self._tasks: dict[asyncio.Task[None], AsyncCaller] = {}
        assert self._runtime.upstreams is not None
        self._upstreams = self._runtime.upstreams
        self._upstreams.clients = self._notifications = notifications or Notifications(
            lambda: self._runtime.policy, partial(self._definitions, stateless=True)
        )
        self._identity = protocol.identity() | {"title": self._runtime.name}
        shared: dict[str, _Handler] = dict.fromkeys(catalog.LISTS, self._list_catalog)
        shared["tools/list"] = self._list_tools
        self._stateless_handlers = shared | {
            "server/discover": self._discover,
            "subscriptions/listen": self._listen,
        }
        self._session_handlers = shared | {
            "ping": self._ping,
            "logging/setLevel": self._set_log_level,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
        }

    def receive(self, peer: Peer, channel: Channel, message: Any) -> asyncio.Task[None] | None:
        """Take one message, without waiting. Return the task that was started for a request.

        Tasks start in the order of their messages, so a client's writes keep that order.
        """
        if fault := protocol.malformed(message):
            channel(fault)
        elif "method" not in message:
            peer.take_answer(message)
        elif "id" not in message:
            self._take_notification(peer, message)
        elif message["id"] in peer.requests:
            # With that id, the client would take this for the response to the earlier request.
            text = f"The request {shorten(repr(message['id']), 80)} is still open. Use a new id."
            channel(protocol.response(None, RpcError(protocol.INVALID_REQUEST, text).body))
        else:
            request = Request(peer, channel, message)
            try:
                if work := self._accept(request):
                    return self._start(work, request.caller)
            except Exception as error:
                request.respond(error_body(error))
        return None

    async def idle(self, timeout: float | None = None) -> None:
        """Wait until the work that has been started so far has ended."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def wind_down(self) -> None:
        """Cancel the calls that are running, and give them time to be recorded."""
        for caller in list(self._tasks.values()):
            caller.cancel()
        await self.idle(SETTLE_TIMEOUT)

    def forget(self, peer: Peer) -> None:
        """Cancel the requests and the subscriptions of a client that has left."""
        peer.cancel_all()
        if listener := self._notifications.listener_of(peer):
            self._remove_listener(listener)

    def input_schema(self, name: Any) -> Any:
        tool = self._runtime.policy.by_any_name.get(name) if type(name) is str else None
        return tool and tool.offered_schema

    def _start(self, work: Coroutine[Any, Any, None], caller: AsyncCaller) -> asyncio.Task[None]:
        task = caller.loop.create_task(work)
        self._tasks[task] = caller
        task.add_done_callback(self._tasks.pop)
        return task

    def _accept(self, request: Request) -> Coroutine[Any, Any, None] | None:
        if len(request.peer.requests) >= MAX_OPEN_REQUESTS:
            message = f"{MAX_OPEN_REQUESTS:,} requests are open. Wait for some to end."
            raise RpcError(protocol.INVALID_REQUEST, message)
        if request.stateless:
            request.check_envelope()
        request.peer.requests[request.id] = request
        if request.method in _DECIDED:
            return self._calls.accept(request)
        if request.method == "initialize":  # at once, because the next message depends on it
            request.respond(self._initialize(request))
            return None
        handlers = self._stateless_handlers if request.stateless else self._session_handlers
        if (handler := handlers.get(request.method)) is None:
            message = f"Method not found: {shorten(request.method, 80)}"
            raise RpcError(protocol.METHOD_NOT_FOUND, message)
        return self._handle(handler, request)

    async def _handle(self, handler: _Handler, request: Request) -> None:
        try:
            body = await handler(request)
        except (ConnectionLost, Abandoned) as error:
            why = self._masked(str(error)) or "its server did not answer in time"
            body = RpcError(protocol.INTERNAL_ERROR, f"{request.method} failed: {why}.").body
        except Exception as error:
            body = error_body(error)
        request.respond(body)

    def _take_notification(self, peer: Peer, message: Message) -> None:
        method = message["method"]
        if method == "notifications/cancelled":
            id = member(message, "params").get("requestId")
            if protocol.is_id(id) and (request := peer.requests.get(id)):
                request.caller.cancel()
        elif method == "notifications/initialized" and not self._notifications.listener_of(peer):
            self._notifications.add(Listener(peer.channel, frozenset(LIST_CHANGES.values()), peer))
        # A server that asked for roots when it started had no client to ask.
        tells_of_roots = method in ("notifications/initialized", "notifications/roots/list_changed")
        if tells_of_roots and "roots" in peer.capabilities:
            caller = AsyncCaller()
            self._start(self._announce_roots(caller), caller)

    async def _announce_roots(self, caller: Caller) -> None:
        for server in self._upstreams.catalog.servers:
            await server.roots_changed(caller)

    def _remove_listener(self, listener: Listener) -> None:
        caller = AsyncCaller()
        self._start(self._notifications.remove(listener, caller), caller)

    def _initialize(self, request: Request) -> Message:
        request.peer.capabilities = member(request.params, "capabilities")
        version = protocol.handshake_version(request.params.get("protocolVersion"))
        about = {"protocolVersion": version, "serverInfo": self._identity, **self._about()}
        return {"result": about}

    async def _discover(self, request: Request) -> Message:
        about = self._about() | {"_meta": {protocol.SERVER_KEY: self._identity}}
        return {"result": {"supportedVersions": [protocol.STATELESS_VERSION], **about}}

    async def _ping(self, request: Request) -> Message:
        return {"result": {}}

    def _about(self) -> Message:
        having, listed = self._upstreams.catalog.having, self._callable()
        capabilities: Message = {"tools": {"listChanged": True}}
        if READ in listed and (servers := having("resources")):
            subscribe = any(
                member(server.capabilities, "resources").get("subscribe") for server in servers
            )
            capabilities["resources"] = {"listChanged": True, "subscribe": subscribe}
        if GET in listed and having("prompts"):
            capabilities["prompts"] = {"listChanged": True}
        if COMPLETE in listed and having("completions"):
            capabilities["completions"] = {}
        if having("logging"):
            capabilities["logging"] = {}
        instructions = self._masked(self._upstreams.instructions)
        return {"capabilities": capabilities} | (
            {"instructions": instructions} if instructions else {}
        )

    async def _list_tools(self, request: Request) -> Message:
        await request.caller.offload(self._runtime.current_policy)
        await self._upstreams.refresh(request.caller)
        self._runtime.loader.warn_once(self._runtime.policy.absent.values())
        return {"result": {"tools": self._definitions(stateless=request.stateless)}}

    def _definitions(self, *, stateless: bool) -> list[Message]:
        policy = self._runtime.policy
        return [
            results.definition(policy, tool, stateless=stateless)
            for tool in evaluate.callable_tools(policy, self._session.identity)
            if tool.name not in catalog.DEFINITIONS
        ]

    async def _list_catalog(self, request: Request) -> Message:
        """List the resources, templates or prompts, without those that the policy would deny."""
        caller, session = request.caller, self._session
        policy = await caller.offload(self._runtime.current_policy)
        key = catalog.LISTS[request.method][0]
        tool, argument = (GET, "name") if key == "prompts" else (READ, "uri")

        def allowed(items: list[Message]) -> list[Message]:
            shown: list[Message] = self._masked(
                [
                    item
                    for item in items
                    if key == "resourceTemplates"
                    or session.check(tool, {argument: item.get(argument)}).verdict != "deny"
                ]
            )
            # Unlike a tool's definition, this text is not pinned.
            if shown and not policy.tools[tool].trusted:
                session.taint(f"the result of `{request.method}`", dump_text(shown))
            return shown

        if tool not in self._callable():
            return {"result": {key: []}}
        items = await self._upstreams.catalog.items(request.method, caller)
        return {"result": {key: await caller.offload(partial(allowed, items))}}

    async def _set_log_level(self, request: Request) -> Message:
        if (level := request.text("level")) not in LOG_LEVELS:
            raise RpcError(protocol.INVALID_PARAMS, f"`level` is one of {', '.join(LOG_LEVELS)}.")
        request.peer.log_level = level
        for server in self._upstreams.catalog.having("logging"):
            await server.set_log_level(level, request.caller)
        return {"result": {}}

    async def _subscribe(self, request: Request) -> Message:
        if (listener := self._notifications.listener_of(request.peer)) is None:
            raise RpcError(protocol.INVALID_REQUEST, "Finish the handshake first.")
        body = await self._watch(listener, request.text("uri"), request.caller)
        return dict(self._masked(body))

    async def _unsubscribe(self, request: Request) -> Message:
        if listener := self._notifications.listener_of(request.peer):
            await self._notifications.unsubscribe(listener, [request.text("uri")], request.caller)
        return {"result": {}}

    async def _watch(self, listener: Listener, uri: str, caller: Caller) -> Message:
        decision = await self._session.acheck(READ, {"uri": uri}, caller)
        if decision.verdict != "allow":  # the URI reaches the server, and no person is asked
            reason = f"Only a resource that can be read unasked is watched. {decision.reason or ''}"
            raise RpcError(results.NOT_DELIVERED, reason.strip())
        server = await self._upstreams.catalog.resource_owner(uri, caller)
        return await self._notifications.subscribe(listener, uri, server, caller)

    async def _listen(self, request: Request) -> Message:
        wanted = member(request.params, "notifications")
        lists = frozenset(name for name in LIST_CHANGES.values() if wanted.get(name) is True)
        listener = Listener(request.channel, lists, subscription=request.id)
        try:
            uris = wanted.get("resourceSubscriptions")
            for uri in uris if type(uris) is list else ():
                with contextlib.suppress(RpcError):
                    await self._watch(listener, str(uri), request.caller)
            granted: Message = dict.fromkeys(sorted(lists), True)
            if listener.uris:
                granted["resourceSubscriptions"] = list(listener.uris)
            self._notifications.add(listener, granted)
            await request.caller.wait(request.peer.gone)
        finally:
            self._remove_listener(listener)
        return {"result": {"_meta": {protocol.SUBSCRIPTION_KEY: request.id}}}

    def _callable(self) -> set[str]:
        tools = evaluate.callable_tools(self._runtime.policy, self._session.identity)
        return {tool.name for tool in tools}

    def _masked(self, value: Any) -> Any:
        return self._runtime.policy.masker.for_model(value)
