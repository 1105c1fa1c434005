"""The values that go into `decide`: the call, what the policy says, and what the store holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from gateway.core.identity import Identity
from gateway.core.quorum import Quorum
from gateway.core.refusals import Refusal, Status
from gateway.core.states import CallState, RequestState

NOTHING: Mapping[Any, Any] = MappingProxyType({})

# The statuses of a result that may hold what a tool returned or raised.
RAN = ("ok", "error", "unknown")

# Its policy, budget and period (a window of time, or a session), and a digest of any `by`.
Counter = tuple[str, str, str, str]

# What became of an earlier call with the same digest.
Mark = Literal["succeeded", "rejected", "unknown"]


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


class Decision(NamedTuple):
    """What would happen to a call now."""

    verdict: Literal["allow", "ask", "deny"]
    rule: str | None = None
    reason: str = ""


class Call(NamedTuple):
    """One submission of a call. The same call can be submitted many times, by many processes."""

    id: str  # its id if it turns out to be new
    sender: Identity  # the session that submits it, and gets the result
    maker: (
        Identity  # the session that it runs as: the sender, or else the one that made its request
    )
    has_key: bool = False  # it has a replay key, so its sender may come back for the result
    # The `Earlier.version` that the policy was evaluated for. If the store has another version by
    # now, the policy result may be for other arguments, and must be worked out again.
    based_on: object = None
    refusal: Refusal | None = None  # the way in has refused it already, as for a cut-off reply
    cancelled: bool = False
    may_withdraw: bool = False  # this submission opened the request, so cancelling withdraws it
    client_asks: bool = False  # the client runs the tool, and can ask its own user first
    is_nested: bool = False  # a running tool made it, as a sub-agent does


class ToolTraits(NamedTuple):
    """What the core needs to know of a tool's entry in the policy."""

    name: str
    effect: str  # read, write or irreversible
    repeatable: bool  # a read, or marked idempotent
    # Its calls must know of the session's other running calls. That holds for all but reads, and
    # for a read whose rules count its own calls or read the facts that it sets.
    exclusive: bool
    ordered: bool  # it waits for those calls. False if a client runs the tool, in its own order.
    reads_memory: bool  # its decision depends on facts, history, taint or trust
    sets_facts: bool
    is_counted: bool  # some rule counts its calls with `history`
    trusted: bool  # no outsider can put words in its results
    errors: Mapping[str, str]  # what the policy says that its exceptions mean
    bound: Collection[str]  # the arguments that the host fills in
    confinement: str  # a digest of its sandbox's permissions
    quorum: Quorum


class PolicyResult(NamedTuple):
    """What the policy in force says of a call. It is worked out outside any transaction."""

    tool: ToolTraits | None  # None if the session may not call the tool
    args: Mapping[str, Any] = NOTHING  # as validated and frozen
    refusal: Refusal | None = None
    asks: Mapping[str, str] = NOTHING  # each rule that wants a person, and its reason
    allowed_by: str | None = None
    call_limit: int | None = None


class StoredCall(NamedTuple):
    """A row of the table `calls`. A model request that holds a reservation has one too."""

    id: str
    state: CallState
    policy: str
    session: str
    root: str
    subject: str
    tool: str
    effect: str  # a tool's effect, or "model"
    digest: str  # equal for identical calls by one principal
    status: str = ""  # once the state is final
    # The rest are for whoever must settle a running call after its process has died.
    process: str = ""
    timeout: float | None = None
    idempotency_key: str = ""
    unknown_scope: str = ""
    reserved: str = "[]"  # JSON: each counter's four fields, then the amount
    at_stake: str = "{}"  # JSON: the facts that it may change, and where `history` counts it


class StoredRequest(NamedTuple):
    """A row of the table `requests`. It has the id of its call."""

    id: str
    policy: str
    session: str
    state: RequestState
    expires: float  # the time for an answer and then, once one has come, for collecting it
    verdict: str | None  # "approved" or "rejected". It stays when the request is closed.
    answered_by: str | None
    details: Any  # see `Details` in approval.py; None once it is closed
    answer: Any  # see `Answers` in approval.py

    @property
    def edit(self) -> dict[str, Any] | None:
        """The arguments that an approver typed. An edit that lacks an approval does not count."""
        settled = self.answer and self.state is not RequestState.OPEN
        return self.answer.get("edit") if settled else None


class Earlier(NamedTuple):
    """This very call, as an earlier submission or an earlier pass left it in the store."""

    call: StoredCall
    request: StoredRequest | None = None  # while it is PENDING
    result: Result | None = None  # once its state is final
    args: dict[str, Any] | None = None  # kept with the result of a call that had a request

    @property
    def version(self) -> object:
        """Changes whenever the call must be evaluated anew: it is asked again, edited or ended."""
        request = self.request
        question = request and (request.details["created"], request.edit is not None)
        return self.call.id, self.call.state, question


class Running(NamedTuple):
    """A running call that shares this call's root session or its digest, or is this very call."""

    call: StoredCall
    process: Literal["alive", "missing", "dead"]  # missing: it lost its connection a moment ago
    tool: ToolTraits | None = None  # None if the policy in force does not list it
    is_identical: bool = False
    waits_for_us: bool = False  # it can't end before this call does, so waiting would deadlock
    is_overdue: bool = False  # it has been seen running for far longer than its timeout


class Budget(NamedTuple):
    """One budget that the call draws on."""

    counter: Counter
    per: str
    amount: Decimal
    limit: Decimal
    used: Decimal  # before this call. It includes what running calls have reserved.
    ends: float | None
    label: str  # the value of its `by`, masked
    charged_later: bool  # the real cost is read from the result

    @property
    def name(self) -> str:
        return self.counter[1]


class Snapshot(NamedTuple):
    """What one transaction read, under its locks. A field that can't matter is left empty."""

    now: float = 0.0
    earlier: Earlier | None = None
    may_be_repeat: bool = False  # somebody who may be the same person sent it before
    running: Sequence[Running] = ()
    memory_changed: bool = False  # what the rules read has changed since they were evaluated
    breaker: Refusal | None = None
    calls_made: int = 0  # in this user turn
    marks: Mapping[Mark, Any] = NOTHING
    joinable: StoredRequest | None = None  # the same owner's request for the identical call
    budgets: Sequence[Budget] = ()
    grants: Sequence[Mapping[str, Any]] = ()
