"""A Streamable HTTP server. The client is async, because only then can a request be abandoned."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import httpx2
from mcp.shared import inbound

from gateway.base.caller import Caller
from gateway.base.failure import describe
from gateway.base.running import Blocked
from gateway.base.threads import HostTask
from gateway.mcp import protocol
from gateway.mcp.protocol import MAX_MESSAGE_BYTES, Message
from gateway.mcp.upstream.transport import Abandoned, ConnectionLost, Deliver, never_sent

_SEND_PATIENCE = 2.0
_CONNECT_PATIENCE = 10.0
_LONGEST_PAUSE = 30.0
_STREAM = "text/event-stream"
# With these, the server says that it did not look at the request.
_TURNED_AWAY = (401, 403, 404, 405, 407, 413)


@dataclasses.dataclass
class _Place:
    """Where an event stream got to."""

    last_event: str = ""
    pause: float = 0.5


class HttpTransport:
    local = False
    isolation = "remote"

    def __init__(self, url: str, headers: Mapping[str, str], deliver: Deliver) -> None:
        self.lost = False
        self._url, self._deliver = url, deliver
        self._session: dict[str, str] = {}
        self._listening: HostTask | None = None
        self._client = httpx2.AsyncClient(
            headers=dict(headers),
            timeout=httpx2.Timeout(None, connect=_CONNECT_PATIENCE),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=httpx2.URL(url).host not in ("localhost", "127.0.0.1", "::1"),
        )

    def exchange(
        self, request: Message, deadline: float, caller: Caller, schema: Any = None
    ) -> Message:
        if self.lost:
            raise never_sent("its connection was closed")
        reply: Message = _run(lambda: self._ask(request, schema), deadline, caller)
        return reply

    def send(self, message: Message) -> None:
        async def post() -> None:
            async with self._post(message, None):
                pass

        self._try(post)

    def shook_hands(self, version: str) -> None:
        self._session["mcp-protocol-version"] = version
        self.send(protocol.notification("notifications/initialized"))
        self._listening = HostTask(self._listen, lambda *_: None)

    def refusals(self, text: str) -> Sequence[Blocked]:
        return ()

    def close(self) -> bool:
        self.lost = True
        if self._listening:
            self._listening.abandon()
        if "mcp-session-id" in self._session:
            self._try(lambda: self._client.delete(self._url, headers=self._session))
        self._try(self._client.aclose)
        return False

    def _try(self, work: Callable[[], Awaitable[Any]]) -> None:
        with contextlib.suppress(ConnectionLost, Abandoned):
            _run(work, time.monotonic() + _SEND_PATIENCE, Caller())

    def _post(self, message: Message, schema: Any) -> Any:
        headers = {"accept": f"application/json, {_STREAM}", "content-type": "application/json"}
        headers |= self._session | _routing_headers(message, schema)
        return self._client.stream(
            "POST", self._url, content=protocol.encode(message), headers=headers
        )

    def _get(self, place: _Place) -> Any:
        resume = {"last-event-id": place.last_event} if place.last_event else {}
        headers = {"accept": _STREAM, **self._session, **resume}
        return self._client.stream("GET", self._url, headers=headers)

    async def _ask(self, request: Message, schema: Any) -> Message:
        id, place = request["id"], _Place()
        async with self._post(request, schema) as answer:
            if answer.status_code == 404 and "mcp-session-id" in self._session:
                self.lost = True
                raise never_sent("its server has ended the session")
            if request["method"] == "initialize" and "mcp-session-id" in answer.headers:
                self._session["mcp-session-id"] = answer.headers["mcp-session-id"]
            if not _is_stream(answer):
                return await _whole_reply(answer)
            reply = await self._follow(answer, id, place)
        # A server may hang up on a slow call. Reading on is not a second call.
        while reply is None and place.last_event and self._session:
            await asyncio.sleep(place.pause)
            with contextlib.suppress(httpx2.TransportError):
                async with self._get(place) as answer:
                    if not _is_stream(answer):
                        break
                    reply = await self._follow(answer, id, place)
        if reply is None:
            why = "its server hung up before it replied"
            raise ConnectionLost(why, describe(ConnectionError(why)))
        return reply

    async def _follow(
        self, answer: httpx2.Response, id: int | None, place: _Place
    ) -> Message | None:
        with contextlib.suppress(httpx2.NetworkError, httpx2.RemoteProtocolError):
            async for event in httpx2.EventSource(answer, MAX_MESSAGE_BYTES):
                place.last_event = event.id or place.last_event
                if event.retry is not None:
                    place.pause = min(max(event.retry / 1000, 0.05), _LONGEST_PAUSE)
                message = _message(event.data)
                if "method" in message:
                    self._deliver(message, id)
                elif id is not None and message.get("id") == id:
                    return message
        return None

    async def _listen(self) -> None:
        """What the server says outside any call."""
        place = _Place()
        while not self.lost:
            with contextlib.suppress(httpx2.HTTPError):
                async with self._get(place) as answer:
                    if _is_stream(answer):
                        await self._follow(answer, None, place)
                    elif answer.status_code < 500:
                        return
            await asyncio.sleep(place.pause)
            place.pause = min(2 * place.pause, _LONGEST_PAUSE)


def _run(work: Callable[[], Awaitable[Any]], deadline: float, caller: Caller) -> Any:
    box: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    task = HostTask(work, lambda value, error: box.put((value, error)))
    try:
        with caller.on_cancel(lambda: box.put((None, Abandoned()))):
            value, error = box.get(timeout=max(deadline - time.monotonic(), 0))
    except Empty:
        raise Abandoned from None
    finally:
        task.abandon()
    if error is None:
        return value
    if isinstance(error, ConnectionLost | Abandoned):
        raise error
    failure = describe(error)
    if failure.http_status:
        # The library's own text names the URL, which may hold a key.
        why = f"its server answered with HTTP status {failure.http_status}"
        untouched = failure.http_status in _TURNED_AWAY or 300 <= failure.http_status < 400
    else:
        untouched = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        what = "can't be reached" if untouched else "did not reply"
        why = f"its server {what} ({failure.message or failure.name})"
    raise ConnectionLost(why, dataclasses.replace(failure, message=why, nothing_changed=untouched))


def _is_stream(answer: httpx2.Response) -> bool:
    return answer.is_success and answer.headers.get("content-type", "").lower().startswith(_STREAM)


def _message(text: bytes | str) -> Message:
    try:
        message = protocol.decode_mended(text)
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
    """The newer protocol version repeats parts of a request in its headers."""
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
