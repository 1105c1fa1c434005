"""Approval requests as the runtime makes them: what is stored, shown and announced."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gateway.approval.request import BudgetUse
from gateway.approval.stored import as_request
from gateway.base.masking import Masker
from gateway.base.units import amount_text
from gateway.core import approval, wording
from gateway.core.budgets import left_of
from gateway.core.states import RequestState
from gateway.core.types import Budget, StoredRequest
from gateway.core.writes import OpenRequest
from gateway.runtime.evaluation import Evaluation
from gateway.store import Store
from gateway.store.log import timestamp


def open_request(store: Store, id: str, call: Evaluation, write: OpenRequest) -> None:
    tool, traits, who, old = call.tool, call.result.tool, call.identity, write.replaces
    assert tool is not None and traits is not None and call.sent is not None
    created, args = store.now(), call.result.args
    if old is not None:  # a new question needs a new time, even under a clock that stands still
        created = max(created, math.nextafter(as_request(old).created, math.inf))
    details: approval.Details = {
        **approval.question_for(who, traits, args, write.asks),
        "sent": call.sent if call.stated is None else call.stated,
        "edited": was_edited(old),
        "again": old is not None,
        "session": who.session,
        "effect": tool.effect,
        "description": tool.tool.description,
        "created": created,
        "budgets": [
            (
                use.name,
                amount_text(use.amount),
                amount_text(use.left),
                amount_text(use.limit),
                use.per,
            )
            for use in map(budget_use, write.budgets)
        ],
        "bound": sorted(tool.bind),
        "grantable": approval.is_grantable(write.asks),
        "origins": provenance(call, args),
        "diff": diff(call),
        "secret_names": sorted(tool.masker.names),
        "credentials": sorted(call.credentials),
        "approvers": list(tool.quorum.approvers),
        "required": tool.quorum.required,
        "user_rule": tool.quorum.user_rule,
    }
    expires, state = created + tool.approval_timeout, old.state if old else RequestState.NEW
    store.requests.open(id, call.policy.name, call.joining_key(), expires, details, state)


def was_edited(request: StoredRequest | None) -> bool:
    return request is not None and (request.details["edited"] or request.edit is not None)


def edit_notice(call: Evaluation, request: StoredRequest | None) -> str:
    """Return the sentence that tells the model of an approver's edit, if there was one."""
    return wording.edited(call.sent) if was_edited(request) and call.sent is not None else ""


def budget_use(budget: Budget) -> BudgetUse:
    return BudgetUse(budget.name, budget.amount, left_of(budget), budget.limit, budget.per)


def provenance(call: Evaluation, args: Mapping[str, Any]) -> dict[str, str]:
    return call.memory.provenance(args) if call.policy.follows_data else {}


def diff(call: Evaluation) -> str | None:
    """For a built-in file tool, return a diff of what the call would change."""
    assert call.tool is not None and call.frozen is not None
    handler, grants = call.tool.tool.handler, call.tool.grants
    if not str(getattr(handler, "__module__", "")).startswith("gateway.builtin"):
        return None
    from gateway.builtin import preview

    own = (*call.paths.read, *call.paths.write)
    text = preview(
        handler, call.frozen.json, (*grants.read, *grants.write, *own) if grants else ("/",)
    )
    return text and Masker(call.credentials).for_model(text)


def announce(stored: StoredRequest, call: Evaluation) -> None:
    """Send the policy's notifications for a request that has just been opened."""
    notify = call.policy.file.approval.notify
    if notify is None or call.tool is None:
        return
    from gateway.approval.notify import announce

    request = as_request(stored)
    notice = {
        "id": request.id,
        "policy": request.policy,
        "principal": request.principal,
        **call.identity.user_fields(),
        "session": request.session,
        "tool": request.tool,
        "args": call.masker.for_arguments(request.args),
        "reason": request.reason,
        "expires": timestamp(request.expires),
    }
    if request.quorum.needs_names:
        notice |= {"approvers": request.quorum.approvers, "required": request.quorum.required}
    if request.quorum.user_rule != "any":
        notice["user_rule"] = request.quorum.user_rule
    announce(notice, notify.command, notify.webhook, call.policy.document.folder)
