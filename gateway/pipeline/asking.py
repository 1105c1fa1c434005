"""Step 5: putting a call to a person, and telling whether an answer covers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gateway.approval.desk import as_request
from gateway.approval.request import Request
from gateway.base import clock
from gateway.base.jsonvalue import canonical
from gateway.base.units import amount_text
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.engine import Engine
from gateway.store.log import timestamp
from gateway.store.requests import StoredRequest


def joining_key(engine: Engine, call: Assessment) -> str:
    """Callers share a request only if neither could learn or do more by it."""
    return engine.store.keys.digest(canonical([call.digest, dict(call.identity.context)]))


def open_request(
    engine: Engine, id: str, call: Assessment, standing: Standing, *, edited: bool
) -> StoredRequest:
    """Inside a transaction."""
    tool, now = call.tool, clock.now()
    assert tool is not None and call.frozen is not None
    details = call.reach(standing.asks) | {
        "sent": call.sent,
        "edited": edited,
        "session": call.identity.session,
        "effect": tool.effect,
        "description": tool.tool.description,
        "created": now,
        "budgets": [
            (
                hold.charge.meter.budget,
                *map(amount_text, (hold.charge.amount, hold.left, hold.charge.limit)),
                hold.charge.meter.per,
            )
            for hold in standing.holds
        ],
        "bound": sorted(tool.bind),
        "grantable": standing.grantable,
        "origins": call.memory.origins(call.frozen.json) if call.policy.follows_data else {},
        "diff": _preview(call),
        "secret_names": sorted(tool.masker.names),
    }
    requests = engine.store.requests
    requests.open(id, engine.name, joining_key(engine, call), now + tool.approval_timeout, details)
    stored = requests.find(id)
    assert stored is not None
    return stored


def covers(request: StoredRequest, call: Assessment, standing: Standing, edit: Any) -> bool:
    """Whether the person saw, or typed, these very values, for these reasons to ask."""
    assert call.tool is not None and call.frozen is not None
    seen, args = request.details, call.frozen.json
    if not standing.asks.keys() <= seen["asks"].keys():
        return False
    if seen["confinement"] != call.tool.confinement:
        return False
    if edit is None:
        return shows(request, call)
    # A validator that changes what the person typed makes it a call that nobody has seen.
    typed = {name: seen["args"].get(name) for name in call.tool.bind} | edit
    return canonical({name: args.get(name) for name in typed}) == canonical(typed)


def shows(request: StoredRequest, call: Assessment) -> bool:
    return call.frozen is not None and canonical(request.details["args"]) == canonical(
        call.frozen.json
    )


def for_approver(engine: Engine, stored: StoredRequest, call: Assessment) -> Request:
    def check_edit(args: Mapping[str, Any]) -> str | None:
        own = {name: value for name, value in args.items() if name not in stored.details["bound"]}
        trial = Assessment(engine, call.identity, call.name, own)
        trial.judge(engine.current().policy)
        decision = trial.decision()
        return decision.reason if decision.verdict == "deny" else None

    return dataclasses.replace(as_request(stored), check_edit=check_edit)


def announce(stored: StoredRequest, call: Assessment) -> None:
    notify = call.policy.file.approval.notify
    if notify is None or call.tool is None:
        return
    from gateway.approval.notify import announce

    request = as_request(stored)
    notice = {
        "id": request.id,
        "policy": request.policy,
        "principal": request.principal,
        "session": request.session,
        "tool": request.tool,
        "args": call.tool.masker.knowing(request.args).for_record(request.args),
        "reason": request.reason,
        "expires": timestamp(request.expires),
    }
    announce(notice, notify.command, notify.webhook, call.policy.document.folder)


def _preview(call: Assessment) -> str | None:
    assert call.tool is not None and call.frozen is not None
    handler, grants = call.tool.tool.handler, call.tool.grants
    if not getattr(handler, "__module__", "").startswith("gateway.builtin"):
        return None
    from gateway.builtin import preview

    return preview(handler, call.frozen.json, (*grants.read, *grants.write) if grants else ("/",))
