"""The transport to a remote server: Streamable HTTP."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import httpx2
from mcp.shared import inbound

from gateway.base.caller import Caller
from gateway.base.failure import describe
from gateway.base.running import Blocked
from gateway.mcp import protocol
from gateway.mcp.protocol import MAX_MESSAGE_BYTES, Message
from gateway.mcp.upstream.transport import ConnectionLost, Deliver, PendingResponse, interrupted

_SEND_TIMEOUT = 2.0
_CONNECT_TIMEOUT = 10.0
_LONGEST_PAUSE = 30.0
_STREAM = "text/event-stream"
_CLOSED = "its connection was closed"
# With these statuses, the server says that it did not look at the request.
_NOT_PROCESSED = (401, 403, 404, 405, 407, 413)


@dataclasses.dataclass
class _StreamPosition:
    """What is needed to resume an event stream."""

    last_event: str = ""
    pause: float = 0.5


class HttpTransport:
    """It runs an event loop on a thread, because only an async request can be abandoned."""

    local = False
    isolation = "remote"

    def __init__(self, url: str, headers: Mapping[str, str], deliver: Deliver) -> None:
        self.lost = False
        self._url, self._deliver = url, deliver
        self._session: dict[str, str] = {}
        self._pending: set[PendingResponse] = set()
        self._client = httpx2.AsyncClient(
            headers=dict(headers),
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=httpx2.URL(url).host not in ("localhost", "127.0.0.1", "::1"),
        )
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="gateway-mcp", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise

    async def request(
        self, request: Message, deadline: float, caller: Caller, schema: Any
    ) -> PendingResponse:
        return self._submit(self._ask(request, schema))

    async def send(self, message: Message, caller: Caller) -> None:
        async def post() -> Message:
            async with self._post(message, None):
                return {}

        with contextlib.suppress(ConnectionLost):
            pending = self._submit(post())
            await caller.wait(pending, _SEND_TIMEOUT, cancellable=False)
            pending.discard()
            if message.get("method") == "notifications/initialized":
                self._submit(self._listen())

    def initialized(self, version: str) -> None:
        self._session["mcp-protocol-version"] = version

    def refusals(self, text: str) -> Sequence[Blocked]:
        return ()

    def close(self) -> bool:
        self.lost = True
        with contextlib.suppress(RuntimeError):  # the loop has closed, or this is its own thread
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(2 * _SEND_TIMEOUT)
        for pending in list(self._pending):
            pending.resolve(interrupted(_CLOSED, sent=True))
        return False

    def _run_loop(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            with contextlib.suppress(httpx2.HTTPError, TimeoutError):
                async with asyncio.timeout(_SEND_TIMEOUT):
                    if "mcp-session-id" in self._session:
                        await self._client.delete(self._url, headers=self._session)
            await self._client.aclose()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def _submit(self, work: Coroutine[Any, Any, Message]) -> PendingResponse:
        """Start `work` on this connection's loop. Raises ConnectionLost."""

        def resolve(done: Future[Message]) -> None:
            self._pending.discard(pending)
            if done.cancelled():
                pending.resolve(interrupted(_CLOSED, sent=True))
            else:
                pending.resolve(_as_lost(error) if (error := done.exception()) else done.result())

        self._pending.add(pending := PendingResponse())
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if not self.lost:
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
                future.add_done_callback(resolve)
                pending.discard = future.cancel
                return pending
        self._pending.discard(pending)
        work.close()
        raise interrupted(_CLOSED, sent=False)

    def _post(self, message: Message, schema: Any) -> Any:
        headers = {"accept": f"application/json, {_STREAM}", "content-type": "application/json"}
        headers |= self._session | _routing_headers(message, schema)
        return self._client.stream(
            "POST", self._url, content=protocol.encode(message), headers=headers
        )

    def _get(self, position: _StreamPosition) -> Any:
        resume = {"last-event-id": position.last_event} if position.last_event else {}
        headers = {"accept": _STREAM, **self._session, **resume}
        return self._client.stream("GET", self._url, headers=headers)

    async def _ask(self, request: Message, schema: Any) -> Message:
        id, position = request["id"], _StreamPosition()
        async with self._post(request, schema) as answer:
            if answer.status_code == 404 and "mcp-session-id" in self._session:
                self.lost = True
                raise interrupted("its server has ended the session", sent=False)
            if request["method"] == "initialize" and "mcp-session-id" in answer.headers:
                self._session["mcp-session-id"] = answer.headers["mcp-session-id"]
            if not _is_stream(answer):
                return await _whole_reply(answer)
            reply = await self._follow(answer, id, position)
        # A server may hang up on a slow call. Resuming the stream does not repeat the call.
        while reply is None and position.last_event and self._session:
            await asyncio.sleep(position.pause)
            with contextlib.suppress(httpx2.TransportError):
                async with self._get(position) as answer:
                    if not _is_stream(answer):
                        break
                    reply = await self._follow(answer, id, position)
        if reply is None:
            raise interrupted("its server hung up before it replied", sent=True)
        return reply

    async def _follow(
        self, answer: httpx2.Response, id: int | None, position: _StreamPosition
    ) -> Message | None:
        with contextlib.suppress(httpx2.NetworkError, httpx2.RemoteProtocolError):
            async for event in httpx2.EventSource(answer, MAX_MESSAGE_BYTES):
                position.last_event = event.id or position.last_event
                if event.retry is not None:
                    position.pause = min(max(event.retry / 1000, 0.05), _LONGEST_PAUSE)
                message = _message(event.data)
                if "method" in message:
                    self._deliver(message, id)
                elif id is not None and message.get("id") == id:
                    return message
        return None

    async def _listen(self) -> Message:
        """Receive what the server sends outside any call."""
        position = _StreamPosition()
        while not self.lost:
            with contextlib.suppress(httpx2.HTTPError):
                async with self._get(position) as answer:
                    if _is_stream(answer):
                        await self._follow(answer, None, position)
                    elif answer.status_code < 500:
                        break
            await asyncio.sleep(position.pause)
            position.pause = min(2 * position.pause, _LONGEST_PAUSE)
        return {}


def _as_lost(error: BaseException) -> ConnectionLost:
    if isinstance(error, ConnectionLost):
        return error
    failure = describe(error)
    if failure.http_status:
        # The library's own text names the URL, which may hold a key.
        why = f"its server answered with HTTP status {failure.http_status}"
        untouched = failure.http_status in _NOT_PROCESSED or 300 <= failure.http_status < 400
    else:
        untouched = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        what = "can't be reached" if untouched else "did not reply"
        why = f"its server {what} ({failure.message or failure.name})"
    return ConnectionLost(why, dataclasses.replace(failure, message=why, nothing_changed=untouched))


def _is_stream(answer: httpx2.Response) -> bool:
    return answer.is_success and answer.headers.get("content-type", "").lower().startswith(_STREAM)


def _message(text: bytes | str) -> Message:
    try:
        message = protocol.decode_lossy(text)
    except ValueError:
        return {}
    return message if type(message) is dict else {}


async def _whole_reply(answer: httpx2.Response) -> Message:
    body = bytearray()
    async for chunk in answer.aiter_bytes():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise ConnectionLost(
                f"its server's reply is over the limit of {MAX_MESSAGE_BYTES:,} bytes"
            )
    message = _message(bytes(body))
    # The protocol sends some of its errors with these two statuses.
    if answer.status_code not in (400, 404) or not protocol.member(message, "error"):
        answer.raise_for_status()
    if "result" not in message and "error" not in message:
        raise ConnectionLost("its server's reply is not an MCP message")
    return message


def _routing_headers(message: Message, schema: Any) -> dict[str, str]:
    """Return the headers in which the stateless protocol repeats parts of a request."""
    params = protocol.member(message, "params")
    version = protocol.member(params, "_meta").get(protocol.VERSION_KEY)
    if version is None:
        return {}
    headers = {"mcp-protocol-version": version, "mcp-method": message["method"]}
    if key := inbound.NAME_BEARING_METHODS.get(message["method"]):
        headers["mcp-name"] = inbound.encode_header_value(params[key])
    if schema and not inbound.find_invalid_x_mcp_header(schema):
        headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), params["arguments"])
    return headers
