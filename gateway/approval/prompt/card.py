"""What a person reads before answering: the call, and the reach of a grant."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from gateway.approval.prompt import layout
from gateway.approval.prompt.screen import Row
from gateway.approval.request import Answer, Request
from gateway.base.jsonvalue import canonical
from gateway.base.text import json_text, shorten
from gateway.base.units import amount_text
from gateway.core.identity import user_fields

_MAX_DESCRIPTION = 200


def time_left(request: Request) -> str:
    return f"{layout.duration(request.expires - time.time())} left"


def answered(request: Request, answer: Answer, needed: int) -> str:
    said = f"{'Approved' if answer.approved else 'Rejected'} {request.id}."
    return f"{said} It waits for {needed} more to approve." if needed else said


def title(text: str, width: int) -> Iterator[Row]:
    return layout.note(f"== {text} ".ljust(min(width, 80) - 1, "="), width, "title")


def call(request: Request, width: int, edited: Mapping[str, Any] | None = None) -> Iterator[Row]:
    """Describe the call as it would run, with the `edited` arguments, if there are any."""
    yield from layout.field("Tool", f"{request.tool} ({request.effect})", width, "title")
    if summary := request.description.strip().partition("\n")[0]:
        yield from layout.field("", shorten(summary, _MAX_DESCRIPTION), width)
    where = f"policy {request.policy}, session {request.session}"
    yield from layout.field("Principal", f"{request.principal or 'none'} ({where})", width)
    for label, name in user_fields(request.user, request.tenant).items():
        yield from layout.field(label.title(), name, width)
    yield from layout.field("Reason", request.reason, width, "warning")
    yield from layout.field("Rule", request.rule, width)
    if request.quorum.needs_names:
        yield from layout.field("Needs", f"the approval of {request.quorum}", width)
        yield from layout.field("Approved", ", ".join(request.approved_by) or "by nobody", width)
    if request.edited_by:
        was = f"by {request.edited_by}, from {json_text(request.original)}"
        yield from layout.field("Edited", was, width, "warning")
    for use in request.budgets:
        amount, left, limit = map(amount_text, (use.amount, use.left, use.limit))
        state = f"{use.name}: {left} left of {limit} per {use.per}"
        takes = "" if edited is not None else f"; this call takes {amount}"
        yield from layout.field("Budget", state + takes, width)
    yield from layout.field("Request", request.id, width)

    args = request.args if edited is None else edited
    yield Row("Arguments" if args else "Arguments  none")
    for number, (name, value) in enumerate(args.items(), 1):
        remark = "set by the host" if name in request.bound else ""
        if edited is not None and name not in request.args:
            remark = "added"
        elif edited is not None and canonical(value) != canonical(request.args[name]):
            remark = "edited"
        yield from layout.argument(number, name, value, width, remark)
        if name in request.origins and remark != "edited":
            origin = f"{layout.argument_name(name)} first appeared in {request.origins[name]}"
            yield from layout.field("Untrusted", origin, width, "warning")
    if removed := [layout.argument_name(name) for name in request.args if name not in args]:
        yield from layout.field("Removed", ", ".join(removed), width)

    if request.diff is not None and edited is not None:
        yield from layout.field("Changes", "The diff does not apply to the edited call.", width)
    elif request.diff == "":
        yield from layout.field("Changes", "none", width)
    elif request.diff is not None:
        yield from layout.diff(request.diff, width)


def owners_sessions(user: str | None, tenant: str | None) -> str:
    """Say which of a principal's sessions a grant for a duration covers."""
    whose = "with the same context and no user" if user is None else f"of the user {user}"
    return f"any session {whose}" + ("" if tenant is None else f" in the tenant {tenant}")


def reach(
    request: Request, span: Literal["session"] | float, free: Collection[str], width: int
) -> Iterator[Row]:
    """Describe exactly which later calls a grant would approve."""
    who = f"principal {request.principal}" if request.principal else "callers with no principal"
    if span == "session":
        covers = f"session {request.session} only ({who}), with its parent and child sessions"
    else:
        length = layout.duration(span) if span == int(span) else f"{span:g}s"
        covers = f"{owners_sessions(request.user, request.tenant)} ({who}), for {length}"
    yield from title("Grant: this call, and any like it that wait or come later", width)
    yield from layout.field("Tool", f"{request.tool} (policy {request.policy})", width, "title")
    yield from layout.field("Covers", covers, width, "warning")
    yield from layout.field("Answers", f"only this reason to ask: {request.reason}", width)
    yield from layout.field("Never", "overrides a denial or a budget", width)
    pinned = [name for name in request.args if name not in free]
    yield from layout.field("Pinned", "these keep their values:" if pinned else "none", width)
    for number, (name, value) in enumerate(request.args.items(), 1):
        if name not in free:
            yield from layout.argument(number, name, value, width)
    names = ", ".join(map(layout.argument_name, free))
    yield from layout.field("Free", f"{names}: ANY value" if free else "none", width, "warning")
