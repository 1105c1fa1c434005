"""A call in progress, as its server sees the client."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import NamedTuple

from gateway.base.caller import Caller
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy.peer import POLL, Request, check_capabilities, is_loud_enough
from gateway.mcp.waiting import Abandoned
from gateway.policy.compiled import Policy

Work = Callable[[], object]

# Some servers read keys without regard to case, and would take `Name` in place of the checked one.
_CHECKED = frozenset({"name", "arguments", "uri", "ref", "argument", "context"})
_NOT_PASSED_ON = _CHECKED | {"_meta", "task", "requeststate", "inputresponses"}
_ENVELOPE = frozenset(
    {protocol.VERSION_KEY, protocol.CAPABILITIES_KEY, protocol.CLIENT_KEY, protocol.LOG_LEVEL_KEY}
)
_MAX_PARKED = 1024


class _Parked(NamedTuple):
    call: Message
    carry_on: Callable[[Request], Work | None]


class SuspendedRequests:
    """In the newer protocol version a question ends a request, and the answer comes with a repeat.

    The state that the client carries between them is a random name that works once.
    """

    def __init__(self) -> None:
        self._parked: dict[str, _Parked] = {}
        self._lock = threading.Lock()

    def park(
        self,
        request: Request,
        questions: Mapping[str, Message],
        carry_on: Callable[[Request], Work | None],
    ) -> None:
        state = secrets.token_urlsafe(24)
        with self._lock:
            self._parked[state] = _Parked(_call_of(request), carry_on)
            if len(self._parked) > _MAX_PARKED:
                del self._parked[next(iter(self._parked))]
        result = {"resultType": "input_required", "inputRequests": questions, "requestState": state}
        request.respond({"result": result})

    def take_up(self, request: Request) -> Work | None:
        state = request.text("requestState")
        with self._lock:
            parked = self._parked.get(state)
            if parked is None or parked.call != _call_of(request):
                message = (
                    "`requestState` is not this call's, or was used. Send the call without it."
                )
                raise RpcError(protocol.INVALID_PARAMS, message)
            del self._parked[state]
        return parked.carry_on(request)


def _call_of(request: Request) -> Message:
    return {"method": request.method} | {key: request.params.get(key) or None for key in _CHECKED}


class CallContext:
    def __init__(
        self, request: Request, policy: Callable[[], Policy], parking: SuspendedRequests
    ) -> None:
        self.caller = request.caller
        self.extras: Message = {}
        if not request.params.keys() <= _NOT_PASSED_ON:
            params = request.params.items()
            self.extras = {k: v for k, v in params if k.casefold() not in _NOT_PASSED_ON}
        self.capabilities, self.log_level = request.capabilities, request.log_level
        self.meta = request.meta
        if self.meta:
            self.meta = {key: value for key, value in self.meta.items() if key not in _ENVELOPE}
            if not protocol.is_id(self.meta.get("progressToken", 0)):
                del self.meta["progressToken"]
        self.first = request
        # Answers that came with the call go only to questions that the policy lets the server ask.
        self._answered_early = member(request.params, "inputResponses")
        self._policy, self._parking = policy, parking
        self._open: Request | None = request  # None while the client is away with a question
        self._final: Message | None = None
        self._lock, self._asking = threading.Lock(), threading.Lock()

    def finish(self, body: Message) -> None:
        with self._lock:
            request, self._open, self._final = self._open, None, body
        if request:
            request.respond(body)

    def notify(self, message: Message) -> None:
        request, policy = self._open, self._policy()
        if request is None or self.caller.cancelled or withholds(policy):
            return
        method, params = message["method"], member(masked(policy, message), "params")
        if method == "notifications/progress":
            if (token := request.meta.get("progressToken")) is None:
                return
            params = params | {"progressToken": token}
        elif method == "notifications/message" and not is_loud_enough(message, request.log_level):
            return
        request.channel(protocol.notification(method, params))

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        early, self._answered_early = self._answered_early, {}
        if requests.keys() <= early.keys():
            return {key: {"result": early[key]} for key in requests}
        check_capabilities(self.capabilities, requests)
        questions = {key: masked(self._policy(), one) for key, one in requests.items()}
        if not self.first.stateless:
            return self.first.peer.ask_each(self.first.channel, questions, deadline, caller)
        answers: SimpleQueue[Message] = SimpleQueue()
        with self._asking:
            with self._lock:
                request, self._open = self._open, None
            if request:
                self._parking.park(request, questions, lambda again: self._rejoin(again, answers))
            while request and not (caller.cancelled or self.caller.cancelled or request.peer.gone):
                with contextlib.suppress(Empty):
                    return {key: {"result": one} for key, one in answers.get(timeout=POLL).items()}
                if time.monotonic() > deadline:
                    break
        raise Abandoned

    def _rejoin(self, request: Request, answers: SimpleQueue[Message]) -> None:
        with self._lock:
            if (final := self._final) is None:
                request.caller, self._open = self.caller, request
        if final is None:
            answers.put(member(request.params, "inputResponses"))
        else:
            request.respond(final)


def masked(policy: Policy, message: Message) -> Message:
    """Its method and parameters alone: with an `id` or a `result`, it could pose as a response."""
    return {
        key: policy.masker.for_model(message[key]) if key == "params" else message[key]
        for key in ("method", "params")
        if key in message
    }


def withholds(policy: Policy) -> bool:
    """Progress and logs, which any call may send, could tell what a rule keeps back."""
    return any(tool.withholds for tool in policy.tools.values())
