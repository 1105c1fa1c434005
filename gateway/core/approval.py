"""Whether an approval or a grant covers a call, and how an unused request ends."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NotRequired, TypedDict

from gateway.base.jsonvalue import canonical
from gateway.core.identity import Identity
from gateway.core.quorum import Quorum, UserRule
from gateway.core.refusals import Code, Refusal
from gateway.core.states import RequestState
from gateway.core.types import StoredRequest, ToolTraits

# The gateway's own reasons to ask. Each is about a repeat, so no grant can answer it.
ALREADY_SUCCEEDED = "already succeeded"
AFTER_UNKNOWN = "after unknown"
POSSIBLE_REPEAT = "possible repeat"
_ONCE_ONLY = frozenset({ALREADY_SUCCEEDED, AFTER_UNKNOWN, POSSIBLE_REPEAT})


class Question(TypedDict):
    """What an approval or a grant has to cover."""

    tool: str
    args: dict[str, Any]  # frozen: what the person sees
    asks: dict[str, str]
    confinement: str
    principal: str | None
    user: str | None
    tenant: str | None
    subject: str
    root: str


class Details(Question):
    """All that is kept of a waiting call."""

    sent: dict[str, Any]  # what `args` was made from
    edited: bool
    again: bool  # another question was asked under this id before
    session: str
    effect: str
    description: str
    created: float
    budgets: list[tuple[str, str, str, str, str]]  # name, amount, left, limit and period
    bound: list[str]
    grantable: bool
    diff: str | None
    origins: dict[str, str]
    secret_names: list[str]
    credentials: NotRequired[list[str]]  # those in the bound arguments, which no person is shown
    approvers: list[str]
    required: int
    user_rule: NotRequired[UserRule]  # a request from format version 1 lacks it


class Answers(TypedDict, total=False):
    """What people have said. A request that needs more approvals has these and is still open."""

    approvals: list[tuple[str, bool]]  # each name, and whether it was verified
    edit: dict[str, Any] | None  # without the bound arguments
    edited_by: str
    changed: float  # when it was last edited
    reason: str | None
    by_grant: bool
    approver_failed: bool  # nobody said no: the approver raised, or its answer can't be used


def question_for(
    maker: Identity, tool: ToolTraits, args: Mapping[str, Any], asks: Mapping[str, str]
) -> Question:
    return {
        "tool": tool.name,
        "args": dict(args),
        "asks": dict(asks),
        "confinement": tool.confinement,
        "principal": maker.principal,
        "user": maker.user,
        "tenant": maker.tenant,
        "subject": maker.subject,
        "root": maker.root,
    }


def is_grantable(asks: Mapping[str, str]) -> bool:
    return _ONCE_ONLY.isdisjoint(asks)


def approval_covers(request: StoredRequest, question: Question, tool: ToolTraits) -> bool:
    """Whether the right people saw, or typed, these very arguments, for these reasons to ask."""
    # Where a grant gave the answer, that grant must still stand, and `grant_covers` says so.
    if request.state is not RequestState.APPROVED or request.answer.get("by_grant"):
        return False
    # The policy in force decides who counts, whatever the answers were counted against.
    if not tool.quorum.for_user(question["user"]).is_met_by(request.answer["approvals"]):
        return False
    seen, args = request.details, question["args"]
    if not question["asks"].keys() <= seen["asks"].keys():
        return False
    if seen["confinement"] != question["confinement"]:
        return False
    if request.edit is None:
        return canonical(seen["args"]) == canonical(args)
    # If a validator changes what the person typed, it is a call that nobody has seen.
    typed = {name: seen["args"].get(name) for name in tool.bound} | request.edit
    return canonical({name: args.get(name) for name in typed}) == canonical(typed)


def new_grant(
    question: Question, free: Collection[str], expires: float | None, by: str, verified: bool
) -> dict[str, Any]:
    """Return a grant without its id and policy. With no expiry, it is for the root session."""
    return {
        "principal": question["principal"],
        "session": question["root"] if expires is None else None,
        "user": question["user"],
        "tenant": question["tenant"],
        "subject": question["subject"],
        "tool": question["tool"],
        "pinned": {name: value for name, value in question["args"].items() if name not in free},
        "free": sorted(set(free)),
        "rules": sorted(question["asks"]),
        "confinement": question["confinement"],
        "expires": expires,
        "by": by,
        "verified": verified,
    }


def grant_covers(grant: Mapping[str, Any], question: Question, quorum: Quorum) -> bool:
    """Whether a grant, which is one person's standing approval, answers the question."""
    if grant["session"] is not None:
        is_theirs = grant["session"] == question["root"]
    else:
        is_theirs = (grant["tenant"], grant["subject"]) == (question["tenant"], question["subject"])
    pinned = {name: value for name, value in question["args"].items() if name not in grant["free"]}
    return (
        is_theirs
        and grant["principal"] == question["principal"]
        and grant["tool"] == question["tool"]
        and grant["confinement"] == question["confinement"]
        and is_grantable(question["asks"])
        and question["asks"].keys() <= set(grant["rules"])
        and canonical(pinned) == canonical(grant["pinned"])
        and quorum.for_user(question["user"]).is_met_by([(grant["by"], grant["verified"])])
    )


def refusal_of(request: StoredRequest, now: float) -> Refusal | None:
    """Return the refusal for a request that was rejected or has run out of time."""
    rule = next(iter(request.details["asks"]))
    if request.state is RequestState.REJECTED:
        if request.answer.get("approver_failed"):
            return Refusal(Code.APPROVER_FAILED, rule)
        return Refusal(Code.REJECTED, rule, {"reason": request.answer["reason"]})
    if request.expires > now:
        return None
    approved = request.state is RequestState.APPROVED
    return Refusal(Code.APPROVAL_LAPSED if approved else Code.NO_ANSWER, rule)
