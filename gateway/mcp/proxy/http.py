"""Serves clients of every protocol version over Streamable HTTP, on loopback."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from mcp.shared import inbound
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import middleware
from gateway.mcp.proxy.dispatch import MAX_OPEN_REQUESTS, SETTLE_TIMEOUT, Proxy
from gateway.mcp.proxy.peer import MAX_BACKLOG_BYTES, Peer

PATH = "/mcp"
_MAX_SESSIONS = 1024
_KEEP_ALIVE = 15.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx holds progress and questions back
]
_STATUSES = {
    protocol.METHOD_NOT_FOUND: 404,
    protocol.MISSING_CAPABILITY: 400,
    protocol.UNSUPPORTED_VERSION: 400,
}


class BadRequest(Exception):
    def __init__(self, status: int, message: Message | str) -> None:
        if isinstance(message, str):
            message = protocol.response(None, RpcError(protocol.INVALID_REQUEST, message).body)
        self.response = _json(message, status)


class Outbox:
    """The channel of one HTTP response. Once that has ended, messages go to `fallback`."""

    def __init__(self, fallback: Callable[[Message | None], object] = lambda _: None) -> None:
        self.ended = False
        self._queue: asyncio.Queue[tuple[Message | None, int]] = asyncio.Queue()
        self._loop, self._fallback = asyncio.get_running_loop(), fallback
        self._backlog, self._counting = 0, threading.Lock()

    def __call__(self, message: Message | None) -> None:
        if self.ended:
            if message and "method" in message:
                self._fallback(message)
            return
        size = len(protocol.encode(message)) if message and "id" not in message else 0
        with self._counting:
            if size and self._backlog > MAX_BACKLOG_BYTES:
                return
            self._backlog += size
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (message, size))

    async def take(self) -> Message | None:
        message, size = await self._queue.get()
        with self._counting:
            self._backlog -= size
        return message


class _Session:
    """A client that did a handshake."""

    def __init__(self) -> None:
        self.stream: Outbox | None = None
        self.peer = Peer(lambda message: self.stream and self.stream(message))


class Endpoint:
    # A stateless client cancels by hanging up. This says whether other clients do so too.
    hang_up_cancels = False

    def __init__(self, proxy: Proxy, token: str | None) -> None:
        self._proxy, self._token = proxy, token
        self._sessions: dict[str, _Session] = {}
        self._stateless_peers: set[Peer] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if refusal := middleware.refusal(
                request.headers, self._token, scope["client"], scope["server"]
            ):
                raise BadRequest(*refusal)
            if scope["path"].rstrip("/") != PATH:
                raise BadRequest(404, f"The server is at {PATH}.")
            message = None
            if request.method == "POST":
                message = read_message(request, await _body(request))
            await self.serve(request, send, message)
        except BadRequest as refused:
            await refused.response(scope, receive, send)
        except ClientDisconnect:
            pass

    async def serve(self, request: Request, send: Send, message: Message | None) -> None:
        """Answer an authorized request. `message` is the body of a POST. Raises BadRequest."""
        scope, receive = request.scope, request.receive
        if message is not None:
            await self._post(request, send, message)
        elif request.method == "GET" and "mcp-session-id" in request.headers:
            await self._get(request, send)
        elif request.method == "DELETE" and "mcp-session-id" in request.headers:
            self._session(request)
            self._end_session(request.headers["mcp-session-id"])
            await Response()(scope, receive, send)
        else:
            await Response(status_code=405, headers={"allow": "POST"})(scope, receive, send)

    def end_streams(self) -> None:
        for peer in [
            *self._stateless_peers,
            *(session.peer for session in self._sessions.values()),
        ]:
            peer.cancel_all()
        for session in self._sessions.values():
            session.peer.channel(None)

    async def _post(self, request: Request, send: Send, message: Message) -> None:
        version = request.headers.get("mcp-protocol-version", protocol.HANDSHAKE_VERSIONS[0])
        enveloped = protocol.VERSION_KEY in member(member(message, "params"), "_meta")
        stateless = enveloped or version not in protocol.HANDSHAKE_VERSIONS
        headers = {}
        if stateless:
            peer = Peer(lambda _: None)
        elif message.get("method") == "initialize":
            headers["mcp-session-id"] = self._session_id(message)
            peer = self._new_session(headers["mcp-session-id"])
        else:
            peer = self._session(request).peer
        expects_reply = "method" in message and "id" in message
        if stateless and expects_reply:
            self._check_headers(request, message)
        outbox = Outbox(peer.channel)
        work = self._proxy.receive(peer, outbox, message)
        if not expects_reply:
            await Response(status_code=202)(request.scope, request.receive, send)
            return
        if stateless:
            self._stateless_peers.add(peer)
        try:
            await _relay(request, send, outbox, headers, stateless=stateless)
        finally:
            self._stateless_peers.discard(peer)
            unanswered = peer.requests.get(message["id"])
            if unanswered and unanswered.channel is outbox and (stateless or self.hang_up_cancels):
                unanswered.caller.cancel()
        if work:  # the work may outlive its response, and counts against limits until it ends
            await asyncio.wait([work])

    async def _get(self, request: Request, send: Send) -> None:
        session = self._session(request)
        if session.stream:
            session.stream(None)
        session.stream = Outbox()
        await _relay(request, send, session.stream, {}, stream=True)

    def _check_headers(self, request: Request, message: Message) -> None:
        params, fault = member(message, "params"), None
        if twice := inbound.find_duplicated_routing_header(request.headers.items()):
            raise BadRequest(400, f"The header {twice} is there twice.")
        route = inbound.classify_inbound_request(message, headers=request.headers)
        if isinstance(route, inbound.InboundLadderRejection):
            fault = route
        elif message["method"] == "initialize":
            fault = inbound.InboundLadderRejection(protocol.METHOD_NOT_FOUND, "Method not found")
        elif message["method"] == "tools/call":
            schema, arguments = (
                self._proxy.input_schema(params.get("name")),
                member(params, "arguments"),
            )
            fault = inbound.validate_mcp_param_headers(schema, arguments, request.headers)
        if fault:
            body = RpcError(fault.code, fault.message, fault.data).body
            raise BadRequest(_STATUSES.get(fault.code, 400), protocol.response(message["id"], body))

    def _session_id(self, initialize: Message) -> str:
        return secrets.token_urlsafe(24)

    def _new_session(self, id: str) -> Peer:
        if len(self._sessions) >= _MAX_SESSIONS:
            self._end_session(next(iter(self._sessions)))
        self._sessions[id] = _Session()
        return self._sessions[id].peer

    def _take_over(self, id: str) -> bool:
        """Try to continue a session that another process began. Return whether that worked."""
        return False

    def _session(self, request: Request) -> _Session:
        if (id := request.headers.get("mcp-session-id")) is None:
            raise BadRequest(400, "Send `initialize` first, and then its Mcp-Session-Id.")
        if id not in self._sessions and not self._take_over(id):
            raise BadRequest(404, "That session has ended. Send `initialize` again.")
        self._sessions[id] = self._sessions.pop(id)  # keep the least recently used first
        return self._sessions[id]

    def _end_session(self, id: str) -> None:
        peer = self._sessions.pop(id).peer
        peer.channel(None)
        self._proxy.forget(peer)


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > protocol.MAX_MESSAGE_BYTES:
            raise BadRequest(
                413, f"A message may have {protocol.MAX_MESSAGE_BYTES:,} bytes at most."
            )
    return bytes(body)


def read_message(request: Request, body: bytes) -> Message:
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise BadRequest(415, "The Content-Type must be application/json.")
    try:
        message: Message = protocol.decode(body)
    except ValueError as error:
        raise BadRequest(400, protocol.unreadable(error)) from None
    if fault := protocol.malformed(message):
        raise BadRequest(400, fault)
    return message


async def _relay(
    request: Request,
    send: Send,
    outbox: Outbox,
    headers: dict[str, str],
    *,
    stateless: bool = False,
    stream: bool = False,
) -> None:
    """Send the outbox's messages as an event stream, until the response or a hang-up.

    A response with nothing before it goes as plain JSON if it needs its own status or headers.
    """
    started = False

    async def write(data: bytes, more: bool = True) -> None:
        nonlocal started
        if not started:
            started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": data, "more_body": more})

    hung_up: asyncio.Future[Any] = asyncio.ensure_future(_until_disconnect(request))
    hung_up.add_done_callback(lambda _: outbox(None))
    try:
        if stream:
            await write(b":\n\n")
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE):
                    message = await outbox.take()
            except TimeoutError:
                await write(b":\n\n")
                continue
            if message is None:
                return await write(b"", more=False)
            final = "method" not in message
            if final and not started and (stateless or headers):
                code = member(message, "error").get("code")
                status = _STATUSES.get(code, 200) if stateless and type(code) is int else 200
                return await _json(message, status, headers)(request.scope, request.receive, send)
            await write(b"event: message\ndata: %b\n\n" % protocol.encode(message), more=not final)
            if final:
                return None
    finally:
        outbox.ended = True
        hung_up.cancel()


async def _until_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _json(message: Message, status: int, headers: dict[str, str] | None = None) -> Response:
    return Response(protocol.encode(message), status, headers, "application/json")


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # the command handles signals


async def serve(proxy: Proxy, listener: socket.socket, token: str | None) -> None:
    """Serve until cancelled."""
    endpoint = Endpoint(proxy, token)
    config = uvicorn.Config(
        endpoint,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,  # or a client could give another client's address as its own
        limit_concurrency=MAX_OPEN_REQUESTS,
        timeout_graceful_shutdown=SETTLE_TIMEOUT,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        endpoint.end_streams()
        await proxy.wind_down()
        await serving
