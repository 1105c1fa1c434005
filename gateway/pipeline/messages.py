"""What goes into the pipeline and what comes out, whichever way a call arrived."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple

Status = Literal[
    "ok",
    "error",
    "invalid",
    "denied",
    "rejected",
    "expired",
    "pending",
    "over_budget",
    "timeout",
    "unknown",
]


class Result(NamedTuple):
    """The one answer to a call."""

    id: str
    tool: str
    status: Status
    content: str  # text for the model
    value: Any = None  # what the tool returned, as plain JSON
    rule: str | None = None  # what allowed or stopped the call
    approver: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"


class Offer(NamedTuple):
    """A tool as a model is told of it."""

    name: str  # one that every provider accepts; the pipeline maps it back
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
    stop: str  # the provider's own word for it
    calls: tuple[ToolCall, ...] = ()
    text: str = ""  # what it said, without private reasoning
    lacks: frozenset[str] = frozenset()  # tools of the session that this agent was not given


@dataclass(frozen=True)
class TurnOutcome:
    results: list[Result]  # one for each call, in order
    limit: str | None = None  # "steps" or "repeats", if the run must stop here
    why: str = ""


@dataclass(frozen=True)
class ModelUse:
    """What one model response used."""

    model: str
    fingerprint: str  # the same whenever this response is seen, so that it is charged once
    cost: Decimal | None  # in US dollars; None if the price is not known
    tokens: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Observer:
    """Told of each call in a turn as it starts and ends, from any thread."""

    started: Callable[[ToolCall], object]
    ended: Callable[[ToolCall, Result], object]
