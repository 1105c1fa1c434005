"""A call in progress: how its server's notifications and questions reach the client."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from gateway.base import diagnostics
from gateway.base.caller import Caller
from gateway.base.masking import Masker
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy.peer import Request, check_capabilities, meets_log_level
from gateway.mcp.waiting import Abandoned, Mutex, Promise, wait_for_any
from gateway.policy.compiled import Policy

# Takes the repeat of a suspended request. It may return a coroutine that answers the repeat.
Continuation = Callable[[Request], Coroutine[Any, Any, None] | None]

# Some servers ignore the case of keys, and would take an unchecked `Name` in place of `name`.
_CHECKED = frozenset({"name", "arguments", "uri", "ref", "argument", "context"})
_NOT_PASSED_ON = _CHECKED | {"_meta", "task", "requeststate", "inputresponses"}
_ENVELOPE = frozenset(
    {protocol.VERSION_KEY, protocol.CAPABILITIES_KEY, protocol.CLIENT_KEY, protocol.LOG_LEVEL_KEY}
)
_MAX_SUSPENDED = 1024


class SuspendedRequests:
    """Requests of the stateless protocol that were answered with a question.

    The client repeats such a request with its answer and with our `requestState`. That state is a
    random name that works once.
    """

    def __init__(self) -> None:
        self._suspended: dict[str, tuple[Message, Continuation]] = {}

    def suspend(
        self, request: Request, questions: Mapping[str, Message], then: Continuation
    ) -> None:
        state = secrets.token_urlsafe(24)
        self._suspended[state] = _call_of(request), then
        if len(self._suspended) > _MAX_SUSPENDED:
            del self._suspended[next(iter(self._suspended))]
        result = {"resultType": "input_required", "inputRequests": questions, "requestState": state}
        request.respond({"result": result})

    def take(self, repeat: Request) -> Continuation:
        """Return how the call goes on. Raises RpcError."""
        state = repeat.text("requestState")
        if state not in self._suspended or self._suspended[state][0] != _call_of(repeat):
            message = "`requestState` is not this call's, or was used. Send the call without it."
            raise RpcError(protocol.INVALID_PARAMS, message)
        return self._suspended.pop(state)[1]


def _call_of(request: Request) -> Message:
    return {"method": request.method} | {key: request.params.get(key) or None for key in _CHECKED}


class CallContext:
    """The client of one call, as the call's server sees that client."""

    def __init__(
        self, request: Request, policy: Callable[[], Policy], suspended: SuspendedRequests
    ) -> None:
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
        self._first, self._policy, self._suspended = request, policy, suspended
        self._open: Request | None = request  # None while the request is suspended
        self._final: Message | None = None
        self._early_answers_used = False
        self._asking = Mutex()

    def finish(self, body: Message) -> None:
        """Respond now, or else when the client repeats the suspended request."""
        request, self._open, self._final = self._open, None, body
        if request:
            request.respond(body)

    def notify(self, message: Message) -> None:
        request, policy = self._open, self._policy()
        if request is None or request.caller.cancelled or withholds(policy):
            return
        method, params = message["method"], member(masked(policy, message), "params")
        if method == "notifications/progress":
            if (token := request.meta.get("progressToken")) is None:
                return
            params = params | {"progressToken": token}
        elif method == "notifications/message" and not meets_log_level(message, request.log_level):
            return
        request.channel(protocol.notification(method, params))

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        first = self._first
        # Answers that came with the call go only to questions that the policy lets the server ask.
        early = {} if self._early_answers_used else member(first.params, "inputResponses")
        self._early_answers_used = True
        if requests.keys() <= early.keys():
            return {key: {"result": early[key]} for key in requests}
        check_capabilities(self.capabilities, requests)
        questions = {key: masked(self._policy(), request) for key, request in requests.items()}
        if not first.stateless:
            return await first.peer.ask(first.channel, questions, deadline, caller)
        answers: Promise[Message] = Promise()
        async with self._asking.held(caller):
            request, self._open = self._open, None
            if request:
                self._suspended.suspend(request, questions, partial(self._rejoin, answers))
                await wait_for_any(caller, (answers, request.peer.gone), deadline)
        if not answers.is_set:
            raise Abandoned
        return {key: {"result": answer} for key, answer in answers.value.items()}

    def _rejoin(self, answers: Promise[Message], repeat: Request) -> None:
        if self._final is not None:
            repeat.respond(self._final)
            return
        repeat.caller, self._open = self._first.caller, repeat  # so the repeat can cancel the call
        answers.resolve(member(repeat.params, "inputResponses"))


def masked(policy: Policy, message: Message) -> Message:
    """Return a server's message with its secrets masked.

    Only the method and the parameters are kept. With an `id` or a `result`, the message could pose
    as a response.
    """
    masker = Masker.union((policy.masker, diagnostics.masker()))  # the second knows bound secrets
    return {
        key: masker.for_model(message[key]) if key == "params" else message[key]
        for key in ("method", "params")
        if key in message
    }


def withholds(policy: Policy) -> bool:
    """Return whether any rule withholds results, which progress and logs could then reveal."""
    return any(tool.withholds for tool in policy.tools.values())
