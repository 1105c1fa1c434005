"""A request as the store keeps it: the question, and the answers so far."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from gateway.approval.request import BudgetUse, Request
from gateway.base.masking import Masker
from gateway.core.approval import Answers, Details
from gateway.core.quorum import Quorum
from gateway.core.types import StoredRequest


def answers_to(stored: StoredRequest) -> Answers:
    return stored.answer or Answers()


def shown_args(details: Details) -> dict[str, Any]:
    """Return the arguments as a person sees them. Only bound credentials are masked."""
    args = details["args"]
    if credentials := details.get("credentials"):
        masker = Masker(credentials)
        return args | {name: masker.for_model(args[name]) for name in details["bound"]}
    return args


def as_request(stored: StoredRequest, quorum: Quorum | None = None) -> Request:
    """`quorum` comes from the policy in force. Without it, the stored quorum applies."""
    details: Details = stored.details
    answers = answers_to(stored)
    if quorum is None:
        user_rule = details.get("user_rule", "any")
        quorum = Quorum(tuple(details["approvers"]), details["required"], user_rule)
    quorum, edit, made = quorum.for_user(details["user"]), answers.get("edit"), shown_args(details)
    args = made if edit is None else edit | {name: made[name] for name in details["bound"]}
    # What was worked out from the arguments does not hold after an edit.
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
        user=details["user"],
        tenant=details["tenant"],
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
