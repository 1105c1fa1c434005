"""What approvers and auditors may do. Only a call's own approvers see its arguments unmasked."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from gateway.api.balances import balances
from gateway.approval.request import Answer, Grant, Request
from gateway.audit.calls import summary
from gateway.audit.search import Filter, Search
from gateway.base.errors import ApprovalError, NotCounted
from gateway.base.jsonvalue import dump
from gateway.base.units import amount_text
from gateway.runtime import asking
from gateway.server.api import shapes
from gateway.server.api.operation import Asked, Operation, bad_request
from gateway.server.refusal import Refused
from gateway.server.web.finding import PAGE_BYTES, newest, place_of
from gateway.store.log import timestamp
from gateway.store.tokens import Role

_LAST_MOMENT = 1e10
_searches = threading.Semaphore(4)


def list_requests(asked: Asked) -> Any:
    """List the calls that wait for an answer which you may give, oldest first."""
    service, query = asked.service, asked.query
    page: list[dict[str, Any]] = []
    size = 0
    for id in service.store.requests.waiting_ids(service.runtime.name):
        if id <= (query.cursor or ""):
            continue
        if len(page) == query.limit or size > PAGE_BYTES:
            return {"requests": page, "next": page[-1]["id"]}
        with contextlib.suppress(ApprovalError):  # it has just been answered
            if (request := service.runtime.approvals.get(id)).quorum.includes(asked.token.name):
                page.append(_shown(asking.appraised(service.runtime, request)))
                size += len(dump(page[-1]))
    return {"requests": page, "next": None}


def get_request(asked: Asked) -> Any:
    """Show one waiting call, whole."""
    return _shown(asking.appraised(asked.service.runtime, _request(asked)))


def answer_request(asked: Asked) -> Any:
    """Approve, edit or reject a call, in your token's name."""
    request, given = _request(asked), vars(asked.body)
    version = given.pop("version")
    if version not in (None, _version(request)):
        raise Refused(409, "conflict", "The request has changed. Look at it again.")
    if version is None and given["approved"] and _has_changed(asked, request):
        message = "The request has changed since it was made. Look at it, and send its `version`."
        raise Refused(409, "conflict", message)
    try:
        answer = Answer(**given, by=asked.token.name, verified=True)
    except ValueError as error:
        raise bad_request(str(error)) from None
    engine = asked.service.runtime
    # Another gateway's tool is checked by that gateway, when the call goes on.
    edit = answer.args if answer.approved and request.tool in engine.policy.tools else None
    if edit is not None and (fault := asking.edit_fault(engine, request, edit)):
        raise Refused(422, "edit_refused", f"The edited call would be refused. {fault}")
    approvals = engine.approvals
    try:
        return {"needed": approvals.answer(request.id, answer, shown=request)}
    except NotCounted as error:
        raise Refused(403, "not_counted", str(error)) from None
    except ApprovalError as error:
        raise Refused(409, "conflict", str(error)) from None


def _request(asked: Asked) -> Request:
    service, id = asked.service, asked.path["id"]
    stored = service.store.requests.find(id) if re.fullmatch(shapes.ID, id) else None
    if stored is None or stored.policy != service.runtime.name:
        raise Refused(404, "not_found", "There is no such request.")
    try:
        request = service.runtime.approvals.get(id)
    except ApprovalError as error:
        raise Refused(409, "conflict", str(error)) from None
    if not request.quorum.includes(asked.token.name):
        raise Refused(403, "forbidden", f"This request is for {request.quorum}.")
    return request


def _has_changed(asked: Asked, request: Request) -> bool:
    stored = asked.service.store.requests.find(request.id)
    return bool(request.edited_by or (stored and stored.details and stored.details["again"]))


def _version(request: Request) -> str:
    return request.created.hex()


def _shown(request: Request) -> dict[str, Any]:
    uses = [
        vars(use) | {name: amount_text(getattr(use, name)) for name in ("amount", "left", "limit")}
        for use in request.budgets
    ]
    return {name: getattr(request, name, None) for name in shapes.Request.model_fields} | {
        "version": _version(request),
        "created": timestamp(request.created),
        "expires": timestamp(request.expires),
        "budgets": uses,
        "required": request.quorum.required,
    }


def list_grants(asked: Asked) -> Any:
    """List the standing approvals for tools that you may answer for."""
    return {
        "grants": [
            dataclasses.asdict(grant) | {"expires": grant.expires and timestamp(grant.expires)}
            for grant in _grants(asked)
        ]
    }


def revoke_grant(asked: Asked) -> None:
    """End a standing approval."""
    if asked.path["id"] in {grant.id for grant in _grants(asked)}:
        with contextlib.suppress(ApprovalError):
            return asked.service.runtime.approvals.revoke(asked.path["id"], by=asked.token.name)
    raise Refused(404, "not_found", "There is no such grant.")


def _grants(asked: Asked) -> Iterator[Grant]:
    engine = asked.service.runtime
    tools = engine.current_policy().tools
    for grant in engine.approvals.grants():
        if grant.tool in tools and tools[grant.tool].quorum.includes(asked.token.name):
            yield grant


def list_budgets(asked: Asked) -> Any:
    """Show each budget's limit, what is spent and what running calls hold."""
    service = asked.service
    return {"budgets": balances(service.store, service.runtime.current_policy().file)}


def search_log(asked: Asked) -> Any:
    """Search the policy's calls, newest first. Secrets are masked."""
    wanted = vars(asked.query)
    limit, cursor = wanted.pop("limit"), wanted.pop("cursor")
    since, until = (_moment(wanted.pop(name)) for name in ("since", "until"))
    before = None
    if cursor:
        time, _, id = cursor.partition("Z")
        before = (f"{time}+00:00", id)
    with _searching():
        page, more = newest(asked.service.runtime, Filter(since, until, **wanted), before, limit)
    # With no plus sign, it can be put in a URL as it is.
    following = "".join(place_of(page[-1])).replace("+00:00", "Z") if more else None
    return {"calls": page, "next": following}


def get_story(asked: Asked) -> Any:
    """Show one call, with all of its records."""
    service, id, records = asked.service, asked.path["id"], []
    if re.fullmatch(shapes.ID, id):
        with _searching(), service.store.snapshot() as snapshot:
            records = Search(snapshot).records_of(id)
    if not any(record.get("policy") == service.runtime.name for record in records):
        raise Refused(404, "not_found", "The log has no such call.")
    return {"call": summary(service.store, records), "records": records}


def _moment(given: datetime | None) -> str | None:
    return timestamp(min(max(given.timestamp(), 0), _LAST_MOMENT)) if given else None


@contextlib.contextmanager
def _searching() -> Iterator[None]:
    if not _searches.acquire(blocking=False):
        raise Refused(429, "queue_full", "Too many searches are running.", retry_after=1)
    try:
        yield
    finally:
        _searches.release()


_APPROVERS: tuple[Role, ...] = ("approver",)
_AUDITORS: tuple[Role, ...] = ("auditor",)
_PEOPLE = _APPROVERS + _AUDITORS
_MISSING = {404: "There is none with that id."}
_SETTLED = _MISSING | {409: "It is settled or has changed, or the answer does not fit it."}

OPERATIONS = (
    Operation(
        "GET",
        "/v1/requests",
        _APPROVERS,
        list_requests,
        shapes.Requests,
        query=shapes.RequestsQuery,
    ),
    Operation(
        "GET", "/v1/requests/{id}", _APPROVERS, get_request, shapes.Request, statuses=_SETTLED
    ),
    Operation(
        "POST",
        "/v1/requests/{id}/answer",
        _APPROVERS,
        answer_request,
        shapes.Answered,
        body=shapes.Answer,
        statuses=_SETTLED | {422: "The policy would refuse the edit. The request still waits."},
    ),
    Operation("GET", "/v1/grants", _APPROVERS, list_grants, shapes.Grants),
    Operation("DELETE", "/v1/grants/{id}", _APPROVERS, revoke_grant, None, statuses=_MISSING),
    Operation("GET", "/v1/budgets", _PEOPLE, list_budgets, shapes.Budgets),
    Operation("GET", "/v1/log", _AUDITORS, search_log, shapes.Log, query=shapes.LogQuery),
    Operation("GET", "/v1/log/{id}", _AUDITORS, get_story, shapes.Story, statuses=_MISSING),
)
