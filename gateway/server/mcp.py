"""MCP at /mcp: the proxy's own protocol code, with a session for each token.

Here the client is the agent, so it is never asked to approve, and its leaving stops no write.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import threading
from collections.abc import Mapping
from contextvars import ContextVar

from starlette.requests import Request
from starlette.types import Message as Event
from starlette.types import Receive, Scope, Send

from gateway.base.caller import Caller
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump
from gateway.core.types import Result
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import http, peer
from gateway.mcp.proxy.calls import Calls
from gateway.mcp.proxy.context import Work
from gateway.mcp.proxy.dispatch import Proxy
from gateway.mcp.proxy.notifications import Notifications
from gateway.runtime.life import CallLife
from gateway.runtime.session import RuntimeSession
from gateway.server import calls, sessions
from gateway.server.limits import Places
from gateway.server.refusal import Refused
from gateway.server.service import NotInForce, Service, bearer_secret, on_thread
from gateway.server.waiting import until_answered
from gateway.store.tokens import Token

_LISTEN = "subscriptions/listen"
_MOST_LISTENERS = 512  # each holds a thread
_MOST_SEATS = 1024
_MOST_ENDED = 1024
_LONGEST_CAPABILITIES = 500
_CHECK_TOKEN_EVERY = 5.0

# The work that the request in hand has started.
_started: ContextVar[list[asyncio.Future[object]]] = ContextVar("started")


class _SharedNotifications(Notifications):
    """What a server says outside any call could be about another token's."""

    def notify(self, message: Message) -> None:
        if message["method"].endswith(("/list_changed", "/updated")):
            super().notify(message)

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        raise RpcError(protocol.METHOD_NOT_FOUND, "There is no one client to ask.")


class _Calls(Calls):
    def __init__(self, seat: _Seat) -> None:
        super().__init__(seat.conversation, 0, "")
        self._seat, self._service = seat, seat.service
        self._line = calls.line_of(seat.conversation.identity.session)

    def _see_through(self, request: peer.Request, name: str, life: CallLife) -> Result | None:
        caller = request.caller if life.is_read or request.caller.cancelled else Caller()
        try:
            if not life.is_read:  # it may have waited in line for long
                self._service.require_to_go_on(self._seat.token)
        except (Refused, NotInForce, StoreError):
            caller.cancel()
        result = life.live(caller, False)
        if result.status != "pending":
            self._service.metrics.count_result(result)
            return result
        with contextlib.suppress(StoreError):
            self._service.backlog.recount(self._seat.token.id)
        asyncio.run_coroutine_threadsafe(self._wait(request, name, life, result), self._seat.loop)
        return None

    async def _wait(self, request: peer.Request, name: str, life: CallLife, result: Result) -> None:
        seat, service, caller = self._seat, self._service, request.caller
        deadline = request.arrived + service.limits.patience
        with (
            contextlib.suppress(Refused, StoreError),
            service.waiting.one(seat.holder),
            service.changes.watching(result.id) as watch,
            caller.on_cancel(lambda: seat.loop.call_soon_threadsafe(watch.wake)),
        ):
            answered = result.rule != "store" and await until_answered(
                service, seat.holder, result.id, watch, deadline, lambda: caller.cancelled
            )
            if answered and await seat.is_in_force() and not caller.cancelled:
                return seat.start(self._in_order(request, name, lambda: life))
        service.metrics.count_result(result)
        content = (
            f"{result.content} Tell the user that an approver must answer the request {result.id} "
            f"at {service.url}/. Then send the identical call again: it joins this request, and "
            "runs at most once."
        )
        return request.respond(self._body(request, result._replace(content=content)))


class _Seat(Proxy):
    """One of a token's sessions, on this node."""

    def __init__(
        self, route: McpRoute, token: Token, holder: str, conversation: RuntimeSession
    ) -> None:
        self.service, self.loop = route.service, route.loop
        self.token, self.holder, self.conversation = token, holder, conversation
        self.visitors = 0
        super().__init__(conversation, 0, _Calls(self), route.news)
        self.endpoint = _Endpoint(self)

    def start(self, work: Work) -> None:
        """Work that has been accepted must run, and the node must not stop before it ends."""
        running = self.service.running
        running.take(self.holder, even_if_full=True)
        ending = on_thread(work)
        ending.add_done_callback(lambda _: running.leave(self.holder))
        _started.get([]).append(ending)

    def receive(self, peer: peer.Peer, channel: peer.Channel, message: Message) -> Work | None:
        work = super().receive(peer, channel, message)
        if work is None or message.get("method") != _LISTEN:
            return work
        super().start(work)  # it is no work to wait for
        return None

    async def is_in_force(self) -> bool:
        def look() -> bool:
            if token := self.service.tokens.get(self.token.id):
                session = self.conversation.identity.session
                fresh = sessions.conversation(self.service.runtime, token, session)
                self.conversation.identity = fresh.identity
            return token is not None

        return await self.service.run(look, self.holder)


class _Endpoint(http.Endpoint):
    """An Mcp-Session-Id holds all that another node needs to carry the session on."""

    def __init__(self, seat: _Seat) -> None:
        super().__init__(seat, None)
        self._keys, self._place = seat.service.store.keys, f"mcp {seat.token.id}"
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
        # The session holds on to them, so no more than this is passed on.
        member(initialize, "params")["capabilities"] = kept
        sealed = self._keys.seal(protocol.encode(kept).hex(), self._place)
        return base64.urlsafe_b64encode(sealed).decode()

    def _take_over(self, id: str) -> bool:
        if id in self._ended:
            return False
        try:
            kept = self._keys.unseal(sealed := base64.urlsafe_b64decode(id), self._place)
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
    loop: asyncio.AbstractEventLoop

    def __init__(self, service: Service) -> None:
        self.service, engine = service, service.runtime
        self.news = _SharedNotifications(engine, self._every_tool)
        self._seats: dict[str, _Seat] = {}
        self._seating = threading.Lock()
        self._listeners = Places(_MOST_LISTENERS, "subscriptions open")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self.service, Request(scope, receive)
        secret, self.loop = bearer_secret(request), asyncio.get_running_loop()
        holder = service.admit(request, secret)
        started: list[asyncio.Future[object]] = []
        _started.set(started)
        try:
            async with contextlib.AsyncExitStack() as held:
                body = await held.enter_async_context(service.body(request, holder, secret))
                seat, message = await service.run(
                    lambda: self._let_in(request, secret, holder, body), holder
                )
                seat.visitors += 1
                held.callback(self._leave, seat)
                # A write outlives its client, and its body takes up room for as long.
                held.push_async_callback(lambda: asyncio.gather(*started, return_exceptions=True))
                listens = message is not None and message.get("method") == _LISTEN
                if listens or request.method == "GET":
                    held.enter_context(
                        (self._listeners if listens else service.waiting).one(holder)
                    )
                    request = Request(scope, lambda: self._until_stream_ends(seat, receive))
                await seat.endpoint.serve(request, send, message)
        except http.BadRequest as refused:
            await refused.response(scope, receive, send)

    def _let_in(
        self, request: Request, secret: str, holder: str, body: bytes
    ) -> tuple[_Seat, Message | None]:
        service = self.service
        token = service.bearer(secret, ("agent",))
        message = http.read_message(request, body) if request.method == "POST" else None
        session = request.query_params.get("session")
        conversation = sessions.conversation(service.runtime, token, session)
        if message and message.get("method") == "tools/call":
            service.turns.end_if_due(token, conversation.identity)
            call = member(message, "params")
            service.backlog.check(token.id, conversation, call.get("name"), call.get("arguments"))
        identity = conversation.identity
        with self._seating:
            seat = self._seats.pop(identity.session, None)  # the longest unused comes first
            seat = self._seats[identity.session] = seat or _Seat(self, token, holder, conversation)
        seat.conversation.identity = identity  # its context may have changed
        return seat, message

    def _leave(self, seat: _Seat) -> None:
        seat.visitors -= 1
        if len(self._seats) > _MOST_SEATS:
            with self._seating:
                idle = next((id for id, one in self._seats.items() if not one.visitors), None)
                if idle is not None:
                    self._seats.pop(idle).endpoint.close()

    async def _until_stream_ends(self, seat: _Seat, receive: Receive) -> Event:
        """A stream ends as if its client had left, once the node stops or its token is void."""
        event = asyncio.ensure_future(receive())
        try:
            with self.service.changes.watching("streams") as watch:
                event.add_done_callback(lambda _: watch.wake())
                while not (self.service.stopping or await watch.wait(_CHECK_TOKEN_EVERY)):
                    with contextlib.suppress(Refused, StoreError):
                        if not await seat.is_in_force():
                            break
        finally:
            event.cancel()
        return {"type": "http.disconnect"}

    def _every_tool(self) -> object:
        """Changes whenever any token's list of tools may have."""
        policy = self.service.runtime.policy
        return policy.digest, [
            (name, entry.tool.held, dump([entry.tool.description, entry.offered_schema]))
            for name, entry in policy.tools.items()
        ]
