"""A request as the store keeps it: the question, and the answers so far."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypedDict

from gateway.approval.request import BudgetUse, Request
from gateway.base.jsonvalue import canonical
from gateway.policy.quorum import Quorum
from gateway.store.requests import StoredRequest


class Details(TypedDict):
    """All that is kept of a waiting call. An approval covers this, and nothing wider."""

    tool: str
    args: dict[str, Any]  # frozen: what the person sees
    sent: dict[str, Any]  # what they were made from
    edited: bool
    again: bool  # another question was asked under this id before
    asks: dict[str, str]
    confinement: str
    principal: str | None
    session: str
    root: str
    effect: str
    description: str
    created: float
    budgets: list[tuple[str, str, str, str, str]]
    bound: list[str]
    grantable: bool
    diff: str | None
    origins: dict[str, str]
    secret_names: list[str]
    approvers: list[str]
    required: int


class Answers(TypedDict, total=False):
    """What people have said. A request that needs more approvals has these and is still open."""

    approvals: list[tuple[str, bool]]  # each name, and whether it was verified
    edit: dict[str, Any] | None  # without the bound arguments
    edited_by: str
    changed: float  # when it was last edited
    reason: str | None
    by_grant: bool


def answers_to(stored: StoredRequest) -> Answers:
    return stored.answer or Answers()


def quorum_of(details: Details) -> Quorum:
    return Quorum(tuple(details["approvers"]), details["required"])


def as_request(stored: StoredRequest, quorum: Quorum | None = None) -> Request:
    """`quorum` is that of the policy in force, if known; else the one that it was asked under."""
    details: Details = stored.details
    answers = answers_to(stored)
    quorum, edit, made = quorum or quorum_of(details), answers.get("edit"), details["args"]
    args = made if edit is None else edit | {name: made[name] for name in details["bound"]}
    # What was worked out from the arguments does not hold for edited ones.
    budgets = details["budgets"] if edit is None else []
    return Request(
        id=stored.id,
        tool=details["tool"],
        args=args,
        reason=" ".join(details["asks"].values()),
        rule=next(iter(details["asks"])),
        policy=stored.policy,
        principal=details["principal"],
        session=details["session"],
        effect=details["effect"],
        created=answers.get("changed", details["created"]),
        expires=stored.expires,
        description=details["description"],
        budgets=tuple(
            BudgetUse(name, Decimal(amount), Decimal(left), Decimal(limit), per)
            for name, amount, left, limit, per in budgets
        ),
        bound=tuple(details["bound"]),
        grantable=details["grantable"] and quorum.required == 1 and edit is None,
        diff=details["diff"] if edit is None else None,
        origins={
            name: origin
            for name, origin in details["origins"].items()
            if args.get(name) == made.get(name)
        },
        quorum=quorum,
        approved_by=tuple(quorum.counted(answers.get("approvals", ()))),
        edited_by=None if edit is None else answers.get("edited_by"),
        original=None if edit is None else made,
    )


def grant_covers(grant: Mapping[str, Any], call: Mapping[str, Any], quorum: Quorum) -> bool:
    """`call` has the keys of Details that are read here. A grant is one person's approval."""
    fixed = {name: value for name, value in call["args"].items() if name not in grant["free"]}
    return (
        all(grant[key] == call[key] for key in ("tool", "principal", "confinement"))
        and grant["session"] in (None, call["root"])
        and call["asks"].keys() <= set(grant["rules"])
        and canonical(fixed) == canonical(grant["pinned"])
        and quorum.is_met_by([(grant["by"], grant["verified"])])
    )
