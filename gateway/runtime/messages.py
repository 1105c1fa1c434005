"""The values that a way in hands to a session, and gets back from it."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gateway.core.refusals import Refusal
from gateway.core.types import Result

if TYPE_CHECKING:
    from gateway.approval.request import Request
    from gateway.base.caller import Event
    from gateway.base.running import Runner


class ReplayKey(NamedTuple):
    """How the sender names a call, so that sending it again gets the stored result."""

    scope: str | None  # the provider's response or the session. None: the id is only for the log.
    call_id: str
    is_new: bool = False  # the call is known to be new, even if these names were used before
    digest: str | None = None  # names the call by itself, whatever its tool and arguments are


@dataclass(frozen=True, slots=True)
class CallOptions:
    """How a way in wants its call handled. No option can make the policy allow more."""

    # How many seconds to wait for a person. After that, the result is `pending`.
    patience: float = math.inf
    # Called in place of the gateway's approver when the wait for a person begins. It must not
    # block. Setting the event ends the wait, and the result is then `pending`.
    ask: Callable[[Request, Event], object] | None = None
    # Awaited when the call starts to wait for a person, or is about to come back `pending`.
    on_request: Callable[[Request], Awaitable[object]] | None = None
    # Whether the session's later writes wait behind a call that waits for a person.
    holds_queue: bool = True
    # Cancelling neither withdraws the call's request nor stops a write that has started.
    outlives_caller: bool = False
    # Called before each wait in the queue or for a person. It may cancel the caller.
    before_wait: Callable[[], object] = lambda: None
    # Awaited after each wait in the queue or for a person. It may raise, or cancel the caller.
    after_wait: Callable[[], Awaitable[object]] | None = None
    # The way in has already refused the call, which is only to be recorded.
    refusal: Refusal | None = None
    # The name of a client that runs the tool, and asks its own user first if it is told to.
    asking_client: str | None = None
    # Takes the place of the tool's own runner, for a tool that a client runs.
    client_runner: Runner | None = None


WAIT = CallOptions()
NO_WAIT = CallOptions(patience=0)


class Receipt(NamedTuple):
    """A call's result, with what a way in may need to know about that result."""

    result: Result
    refusal: Refusal | None = None  # why this submission did not run the call
    replayed: bool = False  # the result is a stored one
    digest: str = ""  # equal for identical calls, whether or not they are valid
    is_plain: bool = False  # the tool has just run, and nothing was cut from its text or added


class Offer(NamedTuple):
    """A tool as a model is told of it."""

    name: str  # one that every provider accepts; the policy maps it back
    description: str
    schema: dict[str, Any]
    extras: Mapping[str, Any]  # the other keys of its definition, such as `strict`
    format: str | None  # the format of that definition: anthropic, openai, openai-responses or mcp


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: Any  # as the model sent them, whatever their types
    args: Any


@dataclass(frozen=True)
class Turn:
    """One reply of a model. Its calls run only if `state` is "calls"."""

    id: str | None  # the provider's id for the response
    state: Literal["calls", "final", "paused", "cut_short", "refused"]
    stop: str  # the provider's own word for why the reply ended
    calls: tuple[ToolCall, ...] = ()
    text: str = ""  # what the model said, without private reasoning
    lacks: frozenset[str] = frozenset()  # tools of the session that this agent was not given


@dataclass(frozen=True)
class TurnOutcome:
    results: list[Result]  # one for each call, in order
    limit: str | None = None  # such as "steps" or "repeats", if the run must stop here
    why: str = ""


@dataclass(frozen=True)
class ModelUse:
    """What one model response used."""

    model: str
    fingerprint: str  # the same whenever this response is seen, so that it is charged once
    cost: Decimal | None  # in US dollars; None if the price is not known
    tokens: Mapping[str, int] = field(default_factory=dict)
