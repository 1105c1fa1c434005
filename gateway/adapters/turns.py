"""One turn of a loop that the application runs: the tools to offer, and a response's answers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gateway.adapters import billing, formats, hosted
from gateway.adapters.prices import PriceList, UnknownPrice, fingerprint
from gateway.adapters.wire import Json, Reply, Wire, text_of
from gateway.base.caller import Caller, async_caller, run_blocking
from gateway.base.diagnostics import log
from gateway.base.errors import LimitReached, Pending
from gateway.core.types import Result
from gateway.runtime.messages import NO_WAIT, WAIT, ModelUse, Observer, ToolCall
from gateway.runtime.turns import take_turn

if TYPE_CHECKING:
    from gateway.runtime.session import RuntimeSession

_INTERRUPTED = {
    True: "The run was interrupted during this call. Check its effect before you repeat it.",
    False: "The run was interrupted before this call. It did not run.",
}


def tools(conversation: RuntimeSession, format: str) -> list[Json]:
    """Definitions of the tools that this conversation may call."""
    wire = formats.named(format)
    # One provider's extra keys are errors to another. Callers edit the result, as for caching.
    return copy.deepcopy(
        [
            wire.define(offer, offer.extras if offer.format == format else {})
            for offer in conversation.offers()
        ]
    )


def handle(conversation: RuntimeSession, response: Any, *, wait: bool = True) -> list[Any]:
    """Charge a response, run its calls, and return the messages to append."""
    return run_blocking(_handle(conversation, response, wait, Caller()))


async def ahandle(conversation: RuntimeSession, response: Any, *, wait: bool = True) -> list[Any]:
    with async_caller() as caller:
        return await _handle(conversation, response, wait, caller)


async def _handle(
    conversation: RuntimeSession, response: Any, wait: bool, caller: Caller
) -> list[Any]:
    wire, data = formats.recognise(response)
    reply = wire.read(data)

    def charge() -> LimitReached | None:
        hosted.note_response(conversation, data)
        use = _use(conversation, wire, data, reply)
        return conversation.models.charge(use) if use else None

    spent = await conversation.runtime.store.offload(caller, charge)
    try:
        messages, results = await answer(conversation, wire, reply, caller, wait=wait)
    except Pending as pending:
        pending.response = response
        raise
    # A final answer needs no further request, so there is nothing to stop.
    if spent and reply.turn.state in ("calls", "paused"):
        raise stopped(spent, messages, results)
    return messages


def _use(conversation: RuntimeSession, wire: Wire, response: Json, reply: Reply) -> ModelUse | None:
    """What to charge for a response, when only the response is at hand."""
    models, parts = conversation.models, wire.usage(response)
    mark = fingerprint(reply, parts)
    if reply.turn.id in billing.prepaid:
        return None
    if not parts:
        if models.capped and not models.is_charged(mark):
            PriceList(models.prices).require_usage(text_of(response.get("model")))
            log(
                "warning",
                "A response without `usage` can't count towards the model budget. "
                "Send requests through `session.meter(client)`.",
            )
        return None
    use = PriceList(models.prices).use(response, parts, mark)
    if use.cost is None and models.capped and not models.is_charged(mark):
        raise UnknownPrice(use.model)
    return use


async def answer(
    conversation: RuntimeSession,
    wire: Wire,
    reply: Reply,
    caller: Caller,
    *,
    wait: bool,
    fresh: bool = False,
    observer: Observer | None = None,
) -> tuple[list[Any], list[Result]]:
    """The assistant's turn with an answer to each of its calls, and the results."""
    progress = _Progress(observer)
    observer = Observer(progress.started, progress.ended)
    try:
        options = WAIT if wait else NO_WAIT
        outcome = await take_turn(
            conversation, reply.turn, caller, options, is_new=fresh, observer=observer
        )
        caller.raise_if_interrupted()
    except Pending:
        raise
    except BaseException as error:
        # Some calls may have run, and a history without them would invite a repeat.
        results = [progress.result(call) for call in reply.turn.calls]
        stopped(error, [*reply.echo, *wire.answer(reply, results)], results)
        raise
    messages = [*reply.echo, *wire.answer(reply, outcome.results)]
    if outcome.limit:
        raise stopped(LimitReached(outcome.why, outcome.limit), messages, outcome.results)
    return messages, outcome.results


def stopped(
    error: BaseException, messages: Sequence[Any], results: Sequence[Result]
) -> BaseException:
    vars(error).update(messages=list(messages), results=list(results))
    return error


class _Progress:
    """How far each call of a turn has come."""

    def __init__(self, observer: Observer | None) -> None:
        self._observer = observer
        self._calls: dict[str, Result | None] = {}

    def started(self, call: ToolCall) -> None:
        self._calls[call.id] = None
        if self._observer:
            self._observer.started(call)

    def ended(self, call: ToolCall, result: Result) -> None:
        self._calls[call.id] = result
        if self._observer:
            self._observer.ended(call, result)

    def result(self, call: ToolCall) -> Result:
        began = call.id in self._calls
        status: Any = "unknown" if began else "denied"
        stand_in = Result(call.id, text_of(call.name), status, _INTERRUPTED[began])
        return self._calls.get(call.id) or stand_in
