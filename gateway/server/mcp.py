"""MCP at /mcp: the proxy's protocol code, with one proxy for each of a token's sessions.

Here the client is the agent itself, so it is never asked to approve a call.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
from contextvars import ContextVar
from functools import partial

from starlette.requests import Request
from starlette.types import Message as AsgiMessage
from starlette.types import Receive, Scope, Send

from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Event
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump
from gateway.core.types import Result
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import http, peer
from gateway.mcp.proxy.calls import SEND_AGAIN, Calls, Submit
from gateway.mcp.proxy.dispatch import Proxy
from gateway.mcp.proxy.notifications import Notifications
from gateway.runtime.session import RuntimeSession
from gateway.server import sessions
from gateway.server.errors import HttpError
from gateway.server.service import Service, Slot

_MOST_ENDPOINTS = 1024
_MOST_ENDED = 1024
_LONGEST_CAPABILITIES = 500
_CHECK_TOKEN_EVERY = 5.0

# The slot of the HTTP request. The task that the proxy starts for that request inherits it.
_slot: ContextVar[Slot] = ContextVar("slot")


class _ServiceCalls(Calls):
    """A call that has not started ends when its client leaves. A write that has started goes on."""

    async def _run(self, request: peer.Request, submit: Submit) -> Result:
        slot = _slot.get()
        service = slot.service
        # The slot has its own caller, so a client still gets a response if the slot cancels.
        with request.caller.on_cancel(slot.caller.cancel):
            receipt = await submit(slot.caller, options=slot.call_options(service.limits.patience))
        result = receipt.result
        service.metrics.count_result(result)
        if result.status != "pending":
            if slot.error:
                raise RpcError(slot.error.status, slot.error.message, {"error": slot.error.code})
            return result
        with contextlib.suppress(StoreError):
            await service.pending.recount(slot.token, slot.caller)
        step = f"an approver must answer the request {result.id} at {service.url}/"
        return result._replace(content=f"{result.content} Tell the user that {step}. {SEND_AGAIN}")


class _SessionEndpoint(http.Endpoint):
    """One of a token's sessions, on this node.

    An Mcp-Session-Id is sealed, and holds all that another node needs to go on with the client.
    """

    hang_up_cancels = True

    def __init__(
        self, session: RuntimeSession, token_id: str, notifications: Notifications
    ) -> None:
        super().__init__(Proxy(_ServiceCalls(session), notifications), None)
        self.session, self.open_requests = session, 0
        self._keys, self._purpose = session.runtime.store.keys, f"mcp {token_id}"
        self._ended: dict[str, None] = {}

    async def serve(self, request: Request, send: Send, message: Message | None) -> None:
        await super().serve(request, send, message)
        if request.method == "DELETE" and (id := request.headers.get("mcp-session-id")):
            self._ended[id] = None
            if len(self._ended) > _MOST_ENDED:
                del self._ended[next(iter(self._ended))]

    def close(self) -> None:
        for id in list(self._sessions):
            self._end_session(id)

    def _session_id(self, initialize: Message) -> str:
        offered = member(member(initialize, "params"), "capabilities")
        kept = {k: v for k, v in offered.items() if k in protocol.REQUEST_CAPABILITIES.values()}
        if len(protocol.encode(kept)) > _LONGEST_CAPABILITIES:
            kept = {name: {} for name in kept}
        # The session keeps its capabilities in memory, so it gets only this bounded copy.
        member(initialize, "params")["capabilities"] = kept
        sealed = self._keys.seal(protocol.encode(kept).hex(), self._purpose)
        return base64.urlsafe_b64encode(sealed).decode()

    def _take_over(self, id: str) -> bool:
        if id in self._ended:
            return False
        try:
            kept = self._keys.unseal(sealed := base64.urlsafe_b64decode(id), self._purpose)
        except (ValueError, StoreError):
            return False
        if id != base64.urlsafe_b64encode(sealed).decode():  # the decoder skips stray characters
            return False
        client = self._new_session(id)
        client.capabilities = protocol.decode(bytes.fromhex(kept))
        greeting = protocol.notification("notifications/initialized")
        self._proxy.receive(client, client.channel, greeting)
        return True


class McpRoute:
    def __init__(self, service: Service) -> None:
        self._service, self._runtime = service, service.runtime
        self._notifications = Notifications(
            lambda: service.runtime.policy, self._every_tool, shared=True
        )
        self._endpoints: dict[str, _SessionEndpoint] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with AsyncCaller() as caller:
            token = await self._service.authenticate(request, ("agent",), caller)
            with Slot(self._service, token, caller) as slot:
                try:
                    await self._serve(request, send, slot)
                except http.BadRequest as refused:
                    await refused.response(scope, receive, send)

    async def _serve(self, request: Request, send: Send, slot: Slot) -> None:
        service, token, caller = self._service, slot.token, slot.caller
        body = await slot.read_body(request)
        message = http.read_message(request, body) if request.method == "POST" else None
        method = message and message.get("method")
        named = request.query_params.get("session")
        session = await sessions.load(self._runtime, token, named, caller)
        if method == "tools/call":
            call = member(message, "params")
            await service.turns.end_if_due(token, session.identity, caller)
            await service.pending.check(
                token, session, call.get("name"), call.get("arguments"), caller
            )
        endpoint = self._endpoint_for(session, token.id)
        if method == "subscriptions/listen" or request.method == "GET":
            slot.start_waiting()
            if slot.error:
                raise slot.error
            until_end = partial(_until_stream_ends, slot, endpoint.session, request.receive)
            request = Request(request.scope, until_end)
        _slot.set(slot)
        endpoint.open_requests += 1
        try:
            await endpoint.serve(request, send, message)
        finally:
            endpoint.open_requests -= 1
            self._evict()

    def _endpoint_for(self, session: RuntimeSession, token_id: str) -> _SessionEndpoint:
        id = session.identity.session
        endpoint = self._endpoints.pop(id, None)  # keep the least recently used first
        endpoint = endpoint or _SessionEndpoint(session, token_id, self._notifications)
        endpoint.session.identity = session.identity  # its context may have changed
        self._endpoints[id] = endpoint
        return endpoint

    def _evict(self) -> None:
        if len(self._endpoints) > _MOST_ENDPOINTS:
            idle = (id for id, endpoint in self._endpoints.items() if not endpoint.open_requests)
            if id := next(idle, None):
                self._endpoints.pop(id).close()

    def _every_tool(self) -> object:
        """Return a value that changes whenever any token's list of tools may have changed."""
        policy = self._runtime.policy
        return policy.digest, [
            (name, entry.tool.held, dump([entry.tool.description, entry.offered_schema]))
            for name, entry in policy.tools.items()
        ]


async def _until_stream_ends(slot: Slot, session: RuntimeSession, receive: Receive) -> AsgiMessage:
    """End a stream as if its client had left, once the node stops or the token is not valid."""
    caller, left, id = AsyncCaller(), Event(), session.identity.session
    receiving = asyncio.ensure_future(receive())
    receiving.add_done_callback(lambda _: left.set())
    with slot.caller.on_cancel(caller.cancel), contextlib.suppress(HttpError):
        while not (await caller.wait(left, _CHECK_TOKEN_EVERY) or caller.cancelled):
            with contextlib.suppress(StoreError):
                await slot.check_token()
                fresh = await sessions.load(session.runtime, slot.token, id, caller)
                session.identity = fresh.identity
    receiving.cancel()
    return {"type": "http.disconnect"}
