"""Tries an approver's edit against the policy, before the edit is given as an answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gateway.approval.request import Request
from gateway.base.errors import StoreError
from gateway.core.decide import Deny
from gateway.core.identity import Identity
from gateway.runtime import requests, snapshot
from gateway.runtime.evaluation import Evaluation
from gateway.store import Store

if TYPE_CHECKING:
    from gateway.runtime.runtime import Runtime


def maker_of(store: Store, policy: str, session: str, id: str) -> Identity:
    """Return the session that made the request with this id."""
    stored = store.sessions.find(policy, session)
    if stored is None or stored.context is None:
        raise StoreError(f"The session of the request {id} is gone.")
    return store.sessions.identity(session, stored)


def check_edit(
    runtime: Runtime, request: Request, args: Mapping[str, Any], maker: Identity | None = None
) -> str | None:
    """Return why the call would be refused with these arguments, or None if it would not be."""
    call = _evaluate(runtime, request, args, maker)
    decision = snapshot.as_decision(snapshot.try_call(runtime.store, runtime.breakers, call)[0])
    return decision.reason if decision.verdict == "deny" else None


def with_effects_of_edit(runtime: Runtime, request: Request) -> Request:
    """After an earlier approver's edit, add the diff, budget use and provenance of the new call."""
    if not request.edited_by:
        return request
    call = _evaluate(runtime, request, request.args, None)
    verdict, read = snapshot.try_call(runtime.store, runtime.breakers, call)
    if isinstance(verdict, Deny):
        return request
    return dataclasses.replace(
        request,
        budgets=tuple(map(requests.budget_use, read.budgets)),
        diff=requests.diff(call),
        origins=requests.provenance(call, request.args),
    )


def _evaluate(
    runtime: Runtime, request: Request, args: Mapping[str, Any], maker: Identity | None
) -> Evaluation:
    own = {name: value for name, value in args.items() if name not in request.bound}
    maker = maker or maker_of(runtime.store, runtime.name, request.session, request.id)
    call = Evaluation(runtime.store, maker, request.tool, own)
    call.evaluate_policy(runtime.loader.current())
    return call
