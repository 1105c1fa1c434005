"""What a person is asked, and what they may answer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any, Literal

from gateway.core.quorum import Quorum, person


@dataclass(frozen=True)
class BudgetUse:
    """What this call would take from one budget."""

    name: str
    amount: Decimal
    left: Decimal  # before this call
    limit: Decimal
    per: str


@dataclass(frozen=True)
class Request:
    """A call that waits for a person. `args` is a copy: changing it changes nothing."""

    id: str
    tool: str
    args: dict[str, Any]
    reason: str
    rule: str
    policy: str
    principal: str | None
    session: str
    effect: str
    created: float  # seconds since the epoch; it moves on whenever the question changes
    expires: float
    description: str = ""
    budgets: tuple[BudgetUse, ...] = ()
    bound: tuple[str, ...] = ()  # arguments that the host filled in; they can't be edited or freed
    grantable: bool = True  # false where only a one-time answer will do, as after `unknown`
    diff: str | None = None  # for a file edit: a unified diff of what would change
    # For an argument that came from untrusted text: where it first appeared.
    origins: Mapping[str, str] = field(default_factory=dict)
    quorum: Quorum = field(default_factory=Quorum)  # who may approve, and how many must
    approved_by: tuple[str, ...] = ()  # who has approved these exact arguments so far
    # If one of several approvers has edited the call: who did, and the original arguments.
    edited_by: str | None = None
    original: dict[str, Any] | None = None
    user: str | None = None  # for whom the agent acts
    tenant: str | None = None
    # Set once an answer is of no use: another came first, time ran out or the caller left.
    closed: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)
    # Says why these edited arguments would be refused, or None. Absent in other processes.
    check_edit: Callable[[Mapping[str, Any]], str | None] | None = field(
        default=None, compare=False, repr=False
    )

    def approvers_text(self) -> str:
        """Complete the sentence "It is for …". A user is named with the user's tenant."""
        has_tenant = self.quorum.user_rule == "only" and self.tenant is not None
        return f"{self.quorum}, in the tenant {self.tenant}" if has_tenant else str(self.quorum)

    def is_approved_by(self, name: str) -> bool:
        """Whether this person has approved, and the request waits for somebody else."""
        waits = len(self.approved_by) < self.quorum.required  # or the policy has been loosened
        return waits and person(name) in map(person, self.approved_by)


@dataclass(frozen=True)
class Answer:
    """An approver's answer, where True or False is not enough.

    `args` replaces the arguments, and they are checked again from the top. `grant` also approves
    later calls to this tool, for the session or for that many seconds, as long as each argument
    that is not named in `free` keeps its value. `verified` says that the caller has authenticated
    the person named in `by`; where a policy names approvers or needs two, only that approves.
    """

    approved: bool
    _: KW_ONLY
    reason: str | None = None
    args: Mapping[str, Any] | None = None
    grant: Literal["session"] | float | None = None
    free: Sequence[str] = ()
    by: str | None = None
    verified: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.approved, bool):
            raise TypeError("An Answer starts with True or False, as in Answer(False, reason=…).")
        timed = type(self.grant) in (int, float) and 0 < self.grant < 1e9  # type: ignore[operator]
        if not (timed or self.grant in (None, "session")):
            raise ValueError('`grant` is "session" or a positive number of seconds.')
        if isinstance(self.free, str) or (self.free and self.grant is None):
            raise ValueError("`free` is a list of argument names, and goes with `grant`.")
        if self.verified is not False and not (self.verified is True and person(self.by or "")):
            raise ValueError("`verified` is True or False, and goes with a person's name in `by`.")


class FailedAnswer(Answer):
    """Stands for an answer that can't be used. It ends the call, but is nobody's rejection.

    Its `reason` is for the operator and the log. The model does not see that reason.
    """


@dataclass(frozen=True)
class Grant:
    """A standing approval. It never overrides a denial or a budget."""

    id: str
    policy: str
    principal: str | None
    session: str | None  # None: any session of the same owner
    tool: str
    pinned: dict[str, Any]
    free: tuple[str, ...]
    rules: tuple[str, ...]  # the reasons to ask that it answers
    expires: float | None
    by: str
    user: str | None = None
    tenant: str | None = None


Approver = Callable[[Request], Any]
