"""One conversation with a server, in whichever protocol version of the protocol it speaks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.text import shorten
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.upstream.transport import (
    Abandoned,
    CallClient,
    ConnectionLost,
    Deliver,
    Downstream,
    Transport,
    Unanswered,
)

_PROBE_PATIENCE = 5.0  # an older server may ignore a request that it does not know
_ANSWER_PATIENCE = 300.0  # for a server's request outside any call
_LISTEN_SECONDS = 24 * 3600.0
_MAX_QUESTIONS = 32
_MAX_PAGES = 1000
_OF_A_QUESTION = ("resultType", "inputRequests", "requestState")


class ClientOptions(NamedTuple):
    version: str  # to try first
    may_request: Collection[str]
    capabilities: Message  # for a handshake, which may come before any client
    shared: bool = False  # by clients that must not hear of each other's calls


class _Visit:
    __slots__ = ("deadline", "questions", "visitor")

    def __init__(self, visitor: CallClient, deadline: float) -> None:
        self.visitor, self.deadline = visitor, deadline
        self.questions: list[Caller] = []  # to withdraw once the call has its response


class Connection:
    def __init__(
        self, open_link: Callable[[Deliver], Transport], terms: ClientOptions, audience: Downstream
    ) -> None:
        self._terms, self._audience = terms, audience
        self._ids = itertools.count(1)
        self._visits: dict[int, _Visit] = {}
        self._progress_tokens: dict[Any, int] = {}
        self._questions = threading.Semaphore(_MAX_QUESTIONS)
        self._listening, self._acknowledged = Caller(), threading.Event()
        self._identity = protocol.identity()
        self.in_flight: set[object] = set()
        self.stateless = False
        self.capabilities: Message = {}
        self.instructions = ""
        self.link = open_link(self._receive)

    def negotiate(self, deadline: float, caller: Caller) -> None:
        """Raises ConnectionLost or Abandoned."""
        if self._terms.version == protocol.STATELESS_VERSION:
            with contextlib.suppress(Abandoned):
                if self._discover(min(deadline, time.monotonic() + _PROBE_PATIENCE), caller):
                    return
        refusal = self._shake_hands(deadline, caller)
        if refusal and not self._discover(deadline, caller):
            raise ConnectionLost(f"its server refused the handshake ({shorten(refusal, 300)})")

    def _discover(self, deadline: float, caller: Caller) -> bool:
        request = self._request("server/discover", {"_meta": self._envelope(None)})
        try:
            result = member(self.link.exchange(request, deadline, caller), "result")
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

    def _shake_hands(self, deadline: float, caller: Caller) -> str | None:
        """Returns why the server would not."""
        versions, wanted = protocol.HANDSHAKE_VERSIONS, self._terms.version
        params = {
            "protocolVersion": wanted if wanted in versions else versions[-1],
            "capabilities": self._terms.capabilities,
            "clientInfo": self._identity,
        }
        reply = self.link.exchange(self._request("initialize", params), deadline, caller)
        version = member(reply, "result").get("protocolVersion")
        if version not in versions:
            return str(member(reply, "error").get("message") or f"it speaks revision {version}")
        self._adopt(reply["result"])
        self.link.shook_hands(version)
        return None

    def _adopt(self, result: Message) -> None:
        self.capabilities = member(result, "capabilities")
        text = result.get("instructions")
        self.instructions = text if type(text) is str else ""

    def call(
        self,
        method: str,
        params: Message,
        deadline: float,
        caller: Caller,
        visitor: CallClient | None = None,
        schema: Any = None,
    ) -> Message:
        """The final response's body. A request is sent again only if the server asks for that."""
        if visitor and visitor.extras:
            params = visitor.extras | params
        token = object()
        self.in_flight.add(token)
        begun = False
        try:
            while True:
                reply = self._round(method, params, deadline, caller, visitor, schema)
                result, begun = member(reply, "result"), True
                if not self.stateless or (kind := result.get("resultType")) in (None, "complete"):
                    return _as_final(reply, result)
                if kind != "input_required":
                    raise ConnectionLost("its server sent a result of an unknown type")
                try:
                    params = self._with_input(params, result, deadline, caller, visitor)
                except Abandoned:
                    raise Unanswered from None
        except RpcError as error:
            return error.body
        except ConnectionLost as lost:
            if begun and lost.failure:  # this round may never have arrived, but an earlier one did
                lost.failure = dataclasses.replace(lost.failure, nothing_changed=False)
            raise
        finally:
            self.in_flight.discard(token)

    def items(self, method: str, key: str, deadline: float, caller: Caller) -> list[Message]:
        """Every page of a list."""
        found: list[Message] = []
        params: Message = {}
        for _ in range(_MAX_PAGES):
            reply = self.call(method, params, deadline, caller)
            error, result = member(reply, "error"), member(reply, "result")
            if error and error.get("code") != protocol.METHOD_NOT_FOUND:
                raise ConnectionLost(
                    f"its server refused {method} ({shorten(str(error.get('message')), 300)})"
                )
            found += protocol.objects(result.get(key))
            # Only the newer protocol version says that an empty cursor is not the end.
            cursor = result.get("nextCursor")
            if cursor is None or not (cursor or self.stateless):
                return found
            params = {"cursor": cursor}
        raise ConnectionLost(f"its server's {method} has over {_MAX_PAGES:,} pages")

    def listen(self, uris: Collection[str]) -> None:
        """Have a server of the newer protocol version announce changes to its lists and to `uris`."""
        wanted: Message = {
            f"{kind}ListChanged": True
            for kind in ("tools", "prompts", "resources")
            if member(self.capabilities, kind).get("listChanged")
        }
        if uris:
            wanted["resourceSubscriptions"] = sorted(uris)
        earlier, self._listening = self._listening, Caller()
        if wanted:
            self._acknowledged.clear()
            listener = self._listening
            threads.start(lambda: self._keep_listening(wanted, listener), lambda *_: None)
            self._acknowledged.wait(_PROBE_PATIENCE)
        earlier.cancel()

    def _keep_listening(self, wanted: Message, listener: Caller) -> None:
        pause = 0.5
        while not (listener.cancelled or self.link.lost):
            with contextlib.suppress(ConnectionLost, Abandoned):
                deadline, params = time.monotonic() + _LISTEN_SECONDS, {"notifications": wanted}
                if "error" in self._round("subscriptions/listen", params, deadline, listener):
                    break
            run_blocking(listener.sleep(pause))
            pause = min(2 * pause, 30)
        self._acknowledged.set()

    def close(self) -> bool:
        self._listening.cancel()
        return self.link.close()

    def _request(self, method: str, params: Message) -> Message:
        return {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}

    def _envelope(self, visitor: CallClient | None) -> Message:
        offered = visitor.capabilities if visitor else {}
        envelope = {
            protocol.VERSION_KEY: protocol.STATELESS_VERSION,
            protocol.CAPABILITIES_KEY: {
                k: offered[k] for k in self._terms.may_request if k in offered
            },
            protocol.CLIENT_KEY: self._identity,
        }
        if visitor and visitor.log_level:
            envelope[protocol.LOG_LEVEL_KEY] = visitor.log_level
        return envelope

    def _round(
        self,
        method: str,
        params: Message,
        deadline: float,
        caller: Caller,
        visitor: CallClient | None = None,
        schema: Any = None,
    ) -> Message:
        request = self._request(method, params)
        id, meta = request["id"], dict(visitor.meta) if visitor else {}
        token = meta.get("progressToken")
        if token is not None and self._progress_tokens.setdefault(token, id) != id:
            token = meta["progressToken"] = f"{token}-{time.time_ns()}"  # two clients chose one
            self._progress_tokens[token] = id
        if self.stateless:
            meta |= self._envelope(visitor)
        if meta:
            request["params"] = params | {"_meta": meta}
        if visitor:
            self._visits[id] = _Visit(visitor, deadline)
        try:
            return protocol.body_of(self.link.exchange(request, deadline, caller, schema))
        except (Abandoned, KeyboardInterrupt):
            # Over HTTP, the newer protocol version cancels by hanging up.
            if self.link.local or not self.stateless:
                reason = "The caller cancelled it." if caller.cancelled else "Its time ran out."
                cancel = {"requestId": id, "reason": reason}
                self.link.send(protocol.notification("notifications/cancelled", cancel))
            raise
        finally:
            self._progress_tokens.pop(token, None)
            if visitor:
                for question in self._visits.pop(id).questions:
                    question.cancel()

    def _with_input(
        self,
        params: Message,
        result: Message,
        deadline: float,
        caller: Caller,
        visitor: CallClient | None,
    ) -> Message:
        again = {k: v for k, v in params.items() if k not in ("inputResponses", "requestState")}
        if requests := member(result, "inputRequests"):
            answers = self._ask(visitor, requests, deadline, caller)
            for answer in answers.values():
                if "error" in answer:
                    said = member(answer, "error").get("message")
                    raise RpcError(protocol.INTERNAL_ERROR, f"The client gave no input: {said}")
            again["inputResponses"] = {key: answer["result"] for key, answer in answers.items()}
        else:
            run_blocking(caller.sleep(0.1))  # it only wants to be asked again
        if caller.cancelled or time.monotonic() > deadline:
            raise Abandoned
        if "requestState" in result:
            again["requestState"] = result["requestState"]
        return again

    def _ask(
        self, who: Downstream | None, requests: Mapping[str, Any], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        for request in requests.values():
            method = shorten(str(request.get("method") if type(request) is dict else None), 100)
            if protocol.REQUEST_CAPABILITIES.get(method) not in self._terms.may_request:
                text = f"The policy does not let this server request {method} (see `may_request`)."
                raise RpcError(protocol.METHOD_NOT_FOUND, text)
        if who is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, "It needs input that only a client can give.")
        return who.ask(requests, deadline, caller)

    def _receive(self, message: Message, related: int | None) -> None:
        method = message["method"]
        if method == "notifications/progress":
            token = member(message, "params").get("progressToken")
            related = self._progress_tokens.get(token) if protocol.is_id(token) else None
            if visit := self._visits.get(related or 0):
                visit.visitor.notify(message)
            return
        # On stdio nothing says which call a message belongs to, so it goes with the latest.
        if related is None and self._visits and self._may_guess(message):
            related = max(list(self._visits), default=None)
        visit = self._visits.get(related or 0)
        if "id" in message:
            if self._questions.acquire(blocking=False):
                asker = Caller()
                if visit:
                    visit.questions.append(asker)
                threads.start(
                    lambda: self._answer(message, visit, asker),
                    lambda *_: self._questions.release(),
                )
        elif method == "notifications/subscriptions/acknowledged":
            self._acknowledged.set()
        elif visit and method in ("notifications/message", "notifications/elicitation/complete"):
            visit.visitor.notify(message)
        else:
            self._audience.notify(message)

    def _may_guess(self, message: Message) -> bool:
        """A question comes from a call that is still open. A log may trail any earlier one."""
        return not self._terms.shared or ("id" in message and len(self.in_flight) == 1)

    def _answer(self, request: Message, visit: _Visit | None, asker: Caller) -> None:
        asked = {"input": {key: request[key] for key in ("method", "params") if key in request}}
        nobody = RpcError(protocol.INTERNAL_ERROR, "The client did not answer.").body
        try:
            if request["method"] == "ping":
                answers: dict[str, Message] = {"input": {"result": {}}}
            elif visit:
                answers = self._ask(visit.visitor, asked, visit.deadline, asker)
            else:
                deadline = time.monotonic() + _ANSWER_PATIENCE
                answers = self._ask(self._audience, asked, deadline, asker)
        except RpcError as error:
            answers = {"input": error.body}
        except Abandoned:
            answers = {}
        self.link.send(protocol.response(request["id"], answers.get("input", nobody)))


def _as_final(reply: Message, result: Message) -> Message:
    """A client would take these keys for a question, answer it, and send the call again."""
    if result.get("resultType", "complete") == "complete":
        return reply
    return {"result": {key: value for key, value in result.items() if key not in _OF_A_QUESTION}}
