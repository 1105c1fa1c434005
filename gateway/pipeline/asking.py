"""Step 5: putting a call to a person, and telling whether an answer covers it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from gateway.approval.request import BudgetUse, Request
from gateway.approval.stored import as_request
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import canonical
from gateway.base.units import amount_text
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.engine import Engine
from gateway.policy.decide import Refusal
from gateway.policy.values import Identity
from gateway.store.log import timestamp
from gateway.store.requests import StoredRequest


class Asked:
    """What one caller knows of the request that it waits on."""

    def __init__(self) -> None:
        self.opened: StoredRequest | None = None  # as this caller last opened it
        self.owns = False  # whether this caller made it, and may withdraw it
        self.edited = False
        self._taken: set[tuple[float, str]] = set()

    def open(
        self, engine: Engine, id: str, call: Assessment, standing: Standing, *, owns: bool
    ) -> StoredRequest:
        self.opened = _open_request(engine, id, call, standing, edited=self.edited, again=not owns)
        self.owns |= owns
        return self.opened

    def follow(self, engine: Engine, request: StoredRequest, call: Assessment) -> Assessment | None:
        """The call as the request has it, if that is not the call in hand.

        Whoever finishes a request does so as the session that made it, on that one's budgets.
        """
        details, maker = request.details, call.identity
        # An edit that still lacks an approval is not yet the call.
        edit = request.answer.get("edit") if request.answer and request.state != "open" else None
        self.edited |= details["edited"] or edit is not None
        if maker.session != request.session:
            maker = _maker(engine, request.id, request.session)
            return Assessment(engine, maker, call.name, details["sent"])
        if edit is not None:
            forms = {"edit": edit}
        elif _shows(request, call):
            forms = {}
        else:
            fresh = call.frozen.json if call.frozen else None
            forms = {} if call.sent == details["sent"] else {"sent": details["sent"]}
            forms["as shown"] = _completed(
                details["sent"], details["args"], fresh, details["bound"]
            )
        for form, args in forms.items():
            if (details["created"], form) not in self._taken:
                self._taken |= {(details["created"], name) for name in (form, "sent")}
                other = Assessment(engine, maker, call.name, args)
                other.stated = details["sent"] if form == "as shown" else None
                return other
        return None


def _maker(engine: Engine, id: str, session: str) -> Identity:
    stored = engine.store.sessions.find(engine.name, session)
    if stored is None or stored.context is None:
        raise StoreError(f"The session of the request {id} is gone.")
    return Identity(session, *stored)


def _completed(sent: Any, shown: Any, fresh: Any, bound: Collection[str] = ()) -> Any:
    """What was sent, with the defaults that come out differently each time, such as "now"."""
    if all(isinstance(form, list) for form in (sent, shown, fresh)):
        same_length = len(sent) == len(shown) == len(fresh)
        return list(map(_completed, sent, shown, fresh)) if same_length else sent
    if not all(isinstance(form, dict) for form in (sent, shown, fresh)):
        return sent
    varying = {k: v for k, v in shown.items() if k not in bound and v != fresh.get(k)}
    return varying | {k: _completed(v, shown.get(k), fresh.get(k)) for k, v in sent.items()}


def request_to_join(engine: Engine, call: Assessment) -> StoredRequest | None:
    """An open request for the identical call, or this session's own if it has been answered."""
    for request in engine.store.requests.identical(_joining_key(engine, call)):
        if request.state == "open" or request.details["root"] == call.identity.root:
            return request
    return None


def _joining_key(engine: Engine, call: Assessment) -> str:
    """Callers share a request only if neither could learn or do more by it."""
    who = call.identity
    return engine.store.keys.digest(canonical([call.digest, dict(who.context), sorted(who.scopes)]))


def _open_request(
    engine: Engine, id: str, call: Assessment, standing: Standing, *, edited: bool, again: bool
) -> StoredRequest:
    """Inside a transaction."""
    tool, now = call.tool, engine.store.now()
    assert tool is not None and call.frozen is not None
    details = call.reach(standing.asks) | {
        "sent": call.sent if call.stated is None else call.stated,
        "edited": edited,
        "again": again,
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
        "approvers": tool.quorum.approvers,
        "required": tool.quorum.required,
    }
    requests = engine.store.requests
    requests.open(id, engine.name, _joining_key(engine, call), now + tool.approval_timeout, details)
    stored = requests.find(id)
    assert stored is not None
    return stored


def covers(request: StoredRequest, call: Assessment, standing: Standing) -> bool:
    """Whether the right people saw, or typed, these very values, for these reasons to ask."""
    assert call.tool is not None and call.frozen is not None
    # Where a grant gave the answer, the grant must still stand.
    if request.state != "approved" or request.answer.get("by_grant"):
        return False
    # By the policy in force now, whatever the answers were counted against.
    if not call.tool.quorum.is_met_by(request.answer["approvals"]):
        return False
    seen, args, edit = request.details, call.frozen.json, request.answer.get("edit")
    if not standing.asks.keys() <= seen["asks"].keys():
        return False
    if seen["confinement"] != call.tool.confinement:
        return False
    if edit is None:
        return _shows(request, call)
    # A validator that changes what the person typed makes it a call that nobody has seen.
    typed = {name: seen["args"].get(name) for name in call.tool.bind} | edit
    return canonical({name: args.get(name) for name in typed}) == canonical(typed)


def _shows(request: StoredRequest, call: Assessment) -> bool:
    return call.frozen is not None and canonical(request.details["args"]) == canonical(
        call.frozen.json
    )


def for_approver(engine: Engine, stored: StoredRequest, call: Assessment) -> Request:
    request = as_request(stored, call.tool.quorum if call.tool else None)
    check = partial(edit_fault, engine, request, maker=call.identity)
    return dataclasses.replace(request, check_edit=check)


def edit_fault(
    engine: Engine, request: Request, args: Mapping[str, Any], maker: Identity | None = None
) -> str | None:
    """Why the call would be refused with these arguments, if it would be."""
    decision = _trial(engine, request, args, maker).decision()
    return decision.reason if decision.verdict == "deny" else None


def appraised(engine: Engine, request: Request) -> Request:
    """After an earlier approver's edit: with the diff, budget use and origins of the new call."""
    if request.edited_by and request.tool in engine.current().policy.tools:
        with contextlib.suppress(Refusal):
            call = _trial(engine, request, request.args, None)
            uses = tuple(
                BudgetUse(one.meter.budget, one.amount, left, one.limit, one.meter.per)
                for one, left in ((hold.charge, hold.left) for hold in call.consult().holds)
            )
            origins = call.memory.origins(request.args) if call.policy.follows_data else {}
            return dataclasses.replace(request, budgets=uses, diff=_preview(call), origins=origins)
    return request


def _trial(
    engine: Engine, request: Request, args: Mapping[str, Any], maker: Identity | None
) -> Assessment:
    own = {name: value for name, value in args.items() if name not in request.bound}
    maker = maker or _maker(engine, request.id, request.session)
    trial = Assessment(engine, maker, request.tool, own)
    trial.judge(engine.current().policy)
    return trial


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
        "args": call.tool.masker.for_arguments(request.args),
        "reason": request.reason,
        "expires": timestamp(request.expires),
    }
    if request.quorum.needs_names:
        notice |= {"approvers": request.quorum.approvers, "required": request.quorum.required}
    announce(notice, notify.command, notify.webhook, call.policy.document.folder)


def _preview(call: Assessment) -> str | None:
    assert call.tool is not None and call.frozen is not None
    handler, grants = call.tool.tool.handler, call.tool.grants
    if not str(getattr(handler, "__module__", "")).startswith("gateway.builtin"):
        return None
    from gateway.builtin import preview

    return preview(handler, call.frozen.json, (*grants.read, *grants.write) if grants else ("/",))
