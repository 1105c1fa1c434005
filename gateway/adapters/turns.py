"""One turn of a loop that the application runs: the tools to offer, and a response's answers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gateway.adapters import billing, formats, hosted
from gateway.adapters.wire import Json, Reply, Wire, arguments_object, text_of
from gateway.approval.request import Request
from gateway.base.caller import Caller
from gateway.base.errors import LimitReached, Pending
from gateway.core.types import Result
from gateway.runtime import host
from gateway.runtime.messages import NO_WAIT, WAIT, CallOptions, Receipt, ReplayKey, ToolCall
from gateway.runtime.session import RuntimeSession
from gateway.runtime.turns import take_turn

_INTERRUPTED = {
    True: "The run was interrupted during this call. Check its effect before you repeat it.",
    False: "The run was interrupted before this call. It did not run.",
}


@dataclass(frozen=True)
class CallEvent:
    """Something has happened to one call of a model's reply."""

    call_id: str  # the model's id for the call
    tool: str
    args: dict[str, Any]  # as the model sent them, before any check


@dataclass(frozen=True)
class CallStarted(CallEvent):
    """The gateway has taken up the call, and has not yet decided on it."""


@dataclass(frozen=True)
class ApprovalRequested(CallEvent):
    """The call needs a person. The request is stored, so it can be answered at once."""

    request: Request


@dataclass(frozen=True)
class CallEnded(CallEvent):
    """The call has a result. Its status is `pending` if the caller does not wait for a person."""

    result: Result


OnEvent = Callable[[CallEvent], object]


def tools(session: RuntimeSession, format: str) -> list[Json]:
    """Return the definitions of the tools that this session may call."""
    wire = formats.named(format)
    # One provider's extra keys are errors to another. Callers edit the result, as for caching.
    return copy.deepcopy(
        [
            wire.define(offer, offer.extras if offer.format == format else {})
            for offer in session.offers()
        ]
    )


async def handle(
    session: RuntimeSession, response: Any, caller: Caller, wait: bool, on_event: OnEvent | None
) -> list[Any]:
    """Charge a response, run its calls, and return the messages to append."""
    wire, data = formats.recognise(response)
    reply = wire.read(data)

    def charge() -> LimitReached | None:
        hosted.note_response(session, data)
        return billing.charge_response(session, data, reply, wire.usage(data))

    spent = await session.runtime.store.offload(caller, charge)
    calls = ReplyCalls(session, wire, reply, caller, on_event)
    await calls.answer(response, wait=wait, is_new=False)
    # A final answer needs no further request, so there is nothing to stop.
    if spent and reply.turn.state in ("calls", "paused"):
        vars(spent).update(messages=calls.messages, results=calls.results)
        raise spent
    return calls.messages


class ReplyCalls:
    """Answers the calls of one reply, and reports each call's events to the host."""

    def __init__(
        self,
        session: RuntimeSession,
        wire: Wire,
        reply: Reply,
        caller: Caller,
        on_event: OnEvent | None = None,
    ) -> None:
        self._session, self._wire, self._reply = session, wire, reply
        self._caller, self._on_event = caller, on_event
        self._started: dict[str, Result | None] = {}  # by call id; None until the call has ended
        self._callback_errors: list[BaseException] = []
        self.messages: list[Any] = []  # the assistant's turn, and an answer to each of its calls
        self.results: list[Result] = []

    async def answer(self, response: Any, *, wait: bool, is_new: bool) -> None:
        """Run the calls. Any error but `Pending` carries this turn's messages and results."""
        turn, caller, options = self._reply.turn, self._caller, WAIT if wait else NO_WAIT
        try:
            outcome = await take_turn(
                self._session, turn, caller, options, is_new=is_new, submit=self._submit
            )
            self._raise_if_stopped()
            if outcome.limit:
                raise LimitReached(outcome.why, outcome.limit)
        except Pending as pending:
            self._raise_if_stopped()
            pending.response = response
            raise
        except BaseException as error:
            # Some calls may have run, and a history without them would invite a repeat.
            self._keep([self._result_so_far(call) for call in turn.calls])
            vars(error).update(messages=self.messages, results=self.results)
            raise
        self._keep(outcome.results)

    async def _submit(self, call: ToolCall, key: ReplayKey, options: CallOptions) -> Receipt:
        if self._on_event:
            await self._report(CallStarted, call)
            options = replace(
                options, on_request=lambda request: self._report(ApprovalRequested, call, request)
            )
        self._started[call.id] = None
        receipt = await self._session.submit(call.name, call.args, self._caller, key, options)
        self._started[call.id] = receipt.result
        await self._report(CallEnded, call, receipt.result)
        return receipt

    async def _report(self, kind: type[CallEvent], call: ToolCall, *fields: Any) -> None:
        """An error in the callback cancels the turn, so that no request is left open."""
        if self._on_event and not self._callback_errors:
            event = kind(call.id, text_of(call.name), arguments_object(call.args), *fields)
            try:
                await host.notify(self._on_event, event, self._caller)
            except Exception as error:
                self._callback_errors.append(error)
                self._caller.cancel()

    def _raise_if_stopped(self) -> None:
        self._caller.raise_if_interrupted()
        if self._callback_errors:
            raise self._callback_errors[0]

    def _result_so_far(self, call: ToolCall) -> Result:
        started = call.id in self._started
        status: Any = "unknown" if started else "denied"
        stand_in = Result(call.id, text_of(call.name), status, _INTERRUPTED[started])
        return self._started.get(call.id) or stand_in

    def _keep(self, results: Sequence[Result]) -> None:
        self.results = list(results)
        self.messages = [*self._reply.echo, *self._wire.answer(self._reply, results)]
