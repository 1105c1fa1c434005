"""One connection to a server, in the protocol version that the server speaks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from gateway.base.caller import Caller, Event, run_blocking
from gateway.base.text import shorten
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.upstream.transport import (
    CallClient,
    ConnectionLost,
    Deliver,
    Downstream,
    PendingResponse,
    Transport,
    interrupted,
)
from gateway.mcp.waiting import Abandoned, start_job

_PROBE_TIMEOUT = 5.0  # an older server may ignore a request that it does not know
_ANSWER_TIMEOUT = 300.0  # for a server's request outside any call
_CANCEL_GRACE = 1.0  # for a local server to show, by responding, that a cancelled call is over
_LISTEN_SECONDS = 24 * 3600.0
_MAX_QUESTIONS = 32
_MAX_PAGES = 1000
_QUESTION_KEYS = ("resultType", "inputRequests", "requestState")
_NO_ANSWER = RpcError(protocol.INTERNAL_ERROR, "The client did not answer.").body


class ClientOptions(NamedTuple):
    """How the gateway presents itself to a server."""

    version: str  # the protocol version to try first
    may_request: Collection[str]
    capabilities: Message  # for a handshake, which may happen before any client has connected
    shared: bool = False  # the proxy's clients must not hear of each other's calls


class _ClientCall(NamedTuple):
    """An open request that was made for one of the proxy's clients."""

    client: CallClient
    deadline: float
    caller: Caller
    questions: list[Caller]  # cancelled once the request has its response


class Connection:
    def __init__(
        self,
        open_transport: Callable[[Deliver], Transport],
        options: ClientOptions,
        downstream: Downstream,
    ) -> None:
        self._options, self._downstream = options, downstream
        self._ids = itertools.count(1)
        self._client_calls: dict[int, _ClientCall] = {}
        self._progress_tokens: dict[Any, int] = {}
        self._questions = threading.Semaphore(_MAX_QUESTIONS)
        self._listener, self._acknowledged = Caller(), Event()
        self.in_flight: set[object] = set()
        self.stateless = False
        self.capabilities: Message = {}
        self.instructions = ""
        self.abandoned_deadlines: list[float] = []  # of calls that the server may be working on
        self.closed = Event()
        self.work_ended = False  # it is closed, and none of the server's work can have survived
        self.transport = open_transport(self._receive)

    async def negotiate(self, deadline: float, caller: Caller) -> None:
        """Agree on a protocol version. Raises ConnectionLost or Abandoned."""
        if self._options.version == protocol.STATELESS_VERSION:
            with contextlib.suppress(Abandoned):
                if await self._discover(min(deadline, time.monotonic() + _PROBE_TIMEOUT), caller):
                    return
        refusal = await self._initialize(deadline, caller)
        if refusal and not await self._discover(deadline, caller):
            raise ConnectionLost(f"its server refused the handshake ({shorten(refusal, 300)})")

    async def call(
        self,
        method: str,
        params: Message,
        deadline: float,
        caller: Caller,
        client: CallClient | None = None,
        schema: Any = None,
    ) -> Message:
        """Return the body of the final response. Raises ConnectionLost or Abandoned.

        The request is sent again only if the server asks for that, to get input from the client.
        """
        if client and client.extras:
            params = client.extras | params
        self.in_flight.add(token := object())
        begun = False
        try:
            while True:
                body = await self._round(method, params, deadline, caller, client, schema)
                result, begun = member(body, "result"), True
                if not self.stateless or (kind := result.get("resultType")) in (None, "complete"):
                    return _as_final(body, result)
                if kind != "input_required":
                    raise ConnectionLost("its server sent a result of an unknown type")
                params = await self._with_input(params, result, deadline, caller, client)
        except RpcError as error:
            return error.body
        except ConnectionLost as lost:
            if begun and lost.failure:  # an earlier round arrived, even if this round did not
                lost.failure = dataclasses.replace(lost.failure, nothing_changed=False)
            raise
        finally:
            self.in_flight.discard(token)

    async def items(self, method: str, key: str, deadline: float, caller: Caller) -> list[Message]:
        """Return the entries on every page of a list."""
        found: list[Message] = []
        params: Message = {}
        for _ in range(_MAX_PAGES):
            body = await self.call(method, params, deadline, caller)
            error, result = member(body, "error"), member(body, "result")
            if error and error.get("code") != protocol.METHOD_NOT_FOUND:
                reason = shorten(str(error.get("message")), 300)
                raise ConnectionLost(f"its server refused {method} ({reason})")
            found += protocol.objects(result.get(key))
            # Only the stateless protocol says that an empty cursor is not the end.
            cursor = result.get("nextCursor")
            if cursor is None or not (cursor or self.stateless):
                return found
            params = {"cursor": cursor}
        raise ConnectionLost(f"its server's {method} has over {_MAX_PAGES:,} pages")

    async def listen(self, uris: Collection[str], caller: Caller) -> None:
        """Ask a stateless server to announce changes to its lists and to `uris`."""
        wanted: Message = {
            f"{kind}ListChanged": True
            for kind in ("tools", "prompts", "resources")
            if member(self.capabilities, kind).get("listChanged")
        }
        if uris:
            wanted["resourceSubscriptions"] = sorted(uris)
        listener = Caller()
        self._acknowledged.clear()
        if wanted and not start_job(partial(self._keep_listening, wanted), listener):
            raise interrupted("no thread could be started to listen to its server", sent=False)
        earlier, self._listener = self._listener, listener
        if wanted:
            await caller.wait(self._acknowledged, _PROBE_TIMEOUT)
        earlier.cancel()

    def close(self) -> None:
        """Block until the transport is closed. A local server is ended."""
        try:
            self._listener.cancel()
            self.work_ended = self.transport.close()
        finally:
            self.closed.set()

    async def _discover(self, deadline: float, caller: Caller) -> bool:
        request = self._request("server/discover", {"_meta": self._envelope(None)})
        try:
            result = member(await self._exchange(request, deadline, caller), "result")
        except ConnectionLost as lost:
            if lost.failure and lost.failure.http_status:
                return False
            raise
        versions = result.get("supportedVersions")
        if type(versions) is not list or protocol.STATELESS_VERSION not in versions:
            return False
        self.stateless = True
        self._adopt(result)
        return True

    async def _initialize(self, deadline: float, caller: Caller) -> str | None:
        """Do the handshake. If the server refuses, return its reason."""
        params = {
            "protocolVersion": protocol.handshake_version(self._options.version),
            "capabilities": self._options.capabilities,
            "clientInfo": protocol.identity(),
        }
        response = await self._exchange(self._request("initialize", params), deadline, caller)
        version = member(response, "result").get("protocolVersion")
        if version not in protocol.HANDSHAKE_VERSIONS:
            return str(member(response, "error").get("message") or f"it speaks revision {version}")
        self._adopt(response["result"])
        self.transport.initialized(version)
        await self.transport.send(protocol.notification("notifications/initialized"), caller)
        return None

    def _adopt(self, result: Message) -> None:
        self.capabilities = member(result, "capabilities")
        text = result.get("instructions")
        self.instructions = text if type(text) is str else ""

    async def _keep_listening(self, wanted: Message, listener: Caller) -> None:
        pause, params = 0.5, {"notifications": wanted}
        while not (listener.cancelled or self.transport.lost):
            with contextlib.suppress(ConnectionLost, Abandoned):
                deadline = time.monotonic() + _LISTEN_SECONDS
                if "error" in await self._round("subscriptions/listen", params, deadline, listener):
                    break
            await listener.sleep(pause)
            pause = min(2 * pause, 30)
        self._acknowledged.set()

    def _request(self, method: str, params: Message) -> Message:
        return {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}

    def _envelope(self, client: CallClient | None) -> Message:
        """Return the `_meta` keys that each request to a stateless server needs."""
        offered = client.capabilities if client else {}
        allowed = {name: offered[name] for name in self._options.may_request if name in offered}
        envelope = {
            protocol.VERSION_KEY: protocol.STATELESS_VERSION,
            protocol.CAPABILITIES_KEY: allowed,
            protocol.CLIENT_KEY: protocol.identity(),
        }
        if client and client.log_level:
            envelope[protocol.LOG_LEVEL_KEY] = client.log_level
        return envelope

    async def _round(
        self,
        method: str,
        params: Message,
        deadline: float,
        caller: Caller,
        client: CallClient | None = None,
        schema: Any = None,
    ) -> Message:
        """Make one request, and route the server's progress and questions to `client` meanwhile."""
        request = self._request(method, params)
        id, meta = request["id"], dict(client.meta) if client else {}
        token = meta.get("progressToken")
        # Clients choose their own tokens. Among strangers, a token is never used twice, because a
        # server may report progress after the end of a call.
        if token is not None and (
            self._options.shared or self._progress_tokens.setdefault(token, id) != id
        ):
            token = meta["progressToken"] = secrets.token_hex(8)
            self._progress_tokens[token] = id
        if self.stateless:
            meta |= self._envelope(client)
        if meta:
            request["params"] = params | {"_meta": meta}
        if client:
            self._client_calls[id] = _ClientCall(client, deadline, caller, [])
        try:
            return protocol.body_of(await self._exchange(request, deadline, caller, schema))
        finally:
            self._progress_tokens.pop(token, None)
            if client:
                for question in self._client_calls.pop(id).questions:
                    question.cancel()

    async def _exchange(
        self, request: Message, deadline: float, caller: Caller, schema: Any = None
    ) -> Message:
        pending = await self.transport.request(request, deadline, caller, schema)
        try:
            if not await caller.wait(pending, deadline - time.monotonic()):
                await self._cancel(request, pending, deadline, caller)
                raise Abandoned(still_running=not pending.is_set)
        except (KeyboardInterrupt, SystemExit):
            await self._cancel(request, pending, time.monotonic(), caller)
            raise
        finally:
            pending.discard()
        if isinstance(pending.value, ConnectionLost):
            raise pending.value
        return pending.value

    async def _cancel(
        self, request: Message, pending: PendingResponse, deadline: float, caller: Caller
    ) -> None:
        local = self.transport.local
        # A handshake can't be cancelled. Over HTTP, the stateless protocol cancels by hanging up.
        if request["method"] in ("initialize", "server/discover") or (self.stateless and not local):
            return
        reason = "The caller cancelled it." if caller.cancelled else "Its time ran out."
        params = {"requestId": request["id"], "reason": reason}
        await self.transport.send(protocol.notification("notifications/cancelled", params), caller)
        if local:
            grace = min(_CANCEL_GRACE, deadline - time.monotonic())
            await caller.wait(pending, grace, cancellable=False)

    async def _with_input(
        self,
        params: Message,
        result: Message,
        deadline: float,
        caller: Caller,
        client: CallClient | None,
    ) -> Message:
        """Return the parameters for the next round, with the client's answers."""
        again = {k: v for k, v in params.items() if k not in ("inputResponses", "requestState")}
        if requests := member(result, "inputRequests"):
            answers = await self._ask(client, requests, deadline, caller)
            for answer in answers.values():
                if "error" in answer:
                    said = member(answer, "error").get("message")
                    raise RpcError(protocol.INTERNAL_ERROR, f"The client gave no input: {said}")
            again["inputResponses"] = {key: answer["result"] for key, answer in answers.items()}
        else:
            await caller.sleep(0.1)  # the server only wants to be asked again
        if caller.cancelled or time.monotonic() > deadline:
            raise Abandoned
        if "requestState" in result:
            again["requestState"] = result["requestState"]
        return again

    async def _ask(
        self, who: Downstream | None, requests: Mapping[str, Any], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        for request in requests.values():
            method = shorten(str(request.get("method") if type(request) is dict else None), 100)
            if protocol.REQUEST_CAPABILITIES.get(method) not in self._options.may_request:
                text = f"The policy does not let this server request {method} (see `may_request`)."
                raise RpcError(protocol.METHOD_NOT_FOUND, text)
        if who is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, "It needs input that only a client can give.")
        return await who.ask(requests, deadline, caller)

    def _receive(self, message: Message, related: int | None) -> None:
        method = message["method"]
        if method == "notifications/progress":
            token = member(message, "params").get("progressToken")
            related = self._progress_tokens.get(token) if protocol.is_id(token) else None
            if call := self._client_calls.get(related or 0):
                call.client.notify(message)
            return
        # On stdio nothing says which call a message belongs to, so it goes with the latest call.
        if related is None and self._client_calls and self._may_guess_call(message):
            related = max(list(self._client_calls), default=None)
        call = self._client_calls.get(related or 0)
        if "id" in message:
            self._start_answering(message, call)
        elif method == "notifications/subscriptions/acknowledged":
            self._acknowledged.set()
        elif call and method in ("notifications/message", "notifications/elicitation/complete"):
            call.client.notify(message)
        else:
            self._downstream.notify(message)

    def _may_guess_call(self, message: Message) -> bool:
        """Where clients are strangers, guess only for a question while one call is open.

        A question comes from a call that is still open. A log line may follow any earlier call.
        """
        return not self._options.shared or ("id" in message and len(self.in_flight) == 1)

    def _start_answering(self, request: Message, call: _ClientCall | None) -> None:
        if not self._questions.acquire(blocking=False):
            return
        question = Caller()
        if call:
            call.questions.append(question)
        loop = call.caller.loop if call else None
        if not start_job(partial(self._answer, request, call), question, loop):
            self._questions.release()
            if self.transport.local:  # over HTTP, this thread is the one that would have to send
                refusal = protocol.response(request["id"], _NO_ANSWER)
                run_blocking(self.transport.send(refusal, question))

    async def _answer(self, request: Message, call: _ClientCall | None, caller: Caller) -> None:
        asked = {"input": {key: request[key] for key in ("method", "params") if key in request}}
        who = call.client if call else self._downstream
        deadline = call.deadline if call else time.monotonic() + _ANSWER_TIMEOUT
        try:
            body: Message = {"result": {}}
            if request["method"] != "ping":
                body = (await self._ask(who, asked, deadline, caller)).get("input", _NO_ANSWER)
        except RpcError as error:
            body = error.body
        except Abandoned:
            body = _NO_ANSWER
        try:
            await self.transport.send(protocol.response(request["id"], body), caller)
        finally:
            self._questions.release()


def _as_final(body: Message, result: Message) -> Message:
    """Remove the keys that a client would take for a question, and answer with a second call."""
    if result.get("resultType", "complete") == "complete":
        return body
    return {"result": {key: value for key, value in result.items() if key not in _QUESTION_KEYS}}
