"""The operations for approvers. Only a call's own approvers see its arguments unmasked."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from gateway.approval.request import Answer, Grant, Request
from gateway.base.errors import ApprovalError, NotCounted
from gateway.base.jsonvalue import dump
from gateway.base.units import amount_text
from gateway.runtime import edits
from gateway.server import queries
from gateway.server.api import schemas
from gateway.server.api.operation import ApiRequest, Operations
from gateway.server.errors import HttpError, bad_request
from gateway.store.log import timestamp
from gateway.store.tokens import Role

OPERATIONS = Operations()

_APPROVERS: tuple[Role, ...] = ("approver",)
_MISSING = {404: "There is none with that id."}
_SETTLED = _MISSING | {409: "It is settled or has changed, or the answer does not fit it."}


@OPERATIONS.add("GET /v1/requests", _APPROVERS, schemas.Requests, query=schemas.RequestsQuery)
def list_requests(api: ApiRequest) -> Any:
    """List the calls that wait for an answer which you may give, oldest first."""
    only = vars(api.query)
    limit, cursor, size = only.pop("limit"), only.pop("cursor") or "", 0
    page: list[dict[str, Any]] = []
    for id in queries.waiting_ids(api.runtime, api.token, only):
        if len(page) == limit or size > queries.PAGE_BYTES:
            return {"requests": page, "next": page[-1]["id"]}
        if id > cursor and (request := queries.open_request(api.runtime, api.token, id)):
            page.append(_shown(api, request))
            size += len(dump(page[-1]))
    return {"requests": page, "next": None}


@OPERATIONS.add("GET /v1/requests/{id}", _APPROVERS, schemas.Request, statuses=_SETTLED)
def get_request(api: ApiRequest) -> Any:
    """Show one waiting call, whole."""
    return _shown(api, _find(api)[0])


@OPERATIONS.add(
    "POST /v1/requests/{id}/answer",
    _APPROVERS,
    schemas.Answered,
    body=schemas.Answer,
    statuses=_SETTLED | {422: "The policy would refuse the edit. The request still waits."},
)
def answer_request(api: ApiRequest) -> Any:
    """Approve, edit or reject a call, in your token's name."""
    (request, has_changed), given = _find(api), vars(api.body)
    version = given.pop("version")
    if version not in (None, request.created.hex()):
        raise HttpError(409, "conflict", "The request has changed. Look at it again.")
    if version is None and given["approved"] and has_changed:
        message = "The request has changed since it was made. Look at it, and send its `version`."
        raise HttpError(409, "conflict", message)
    try:
        answer = Answer(**given, by=api.token.name, verified=True)
    except ValueError as error:
        raise bad_request(str(error)) from None
    if fault := queries.edit_fault(api.runtime, request, answer):
        raise HttpError(422, "edit_refused", fault)
    try:
        return {"needed": api.runtime.approvals.answer(request.id, answer, shown=request)}
    except NotCounted as error:
        raise HttpError(403, "not_counted", str(error)) from None
    except ApprovalError as error:
        raise HttpError(409, "conflict", str(error)) from None


def _find(api: ApiRequest) -> tuple[Request, bool]:
    """Return the request in the path, and whether it has been edited or asked again."""
    runtime, token, id = api.runtime, api.token, api.path["id"]
    missing = HttpError(404, "not_found", "There is no such request.")
    stored = runtime.store.requests.find(id) if re.fullmatch(schemas.ID, id) else None
    if stored is None or stored.policy != runtime.name:
        raise missing
    try:
        request = runtime.approvals.get(id)
    except ApprovalError as error:
        # The error names who answered. Only the log says whose a closed request was.
        if token.is_confined and not queries.records_of(runtime, token, id):
            raise missing from None
        raise HttpError(409, "conflict", str(error)) from None
    if not token.covers(request.user, request.tenant):
        raise missing
    if not token.may_answer(request.quorum, request.user, request.tenant):
        raise HttpError(403, "forbidden", f"This request is for {request.approvers_text()}.")
    # If the times differ, the request has changed between the two reads.
    return request, stored.details["again"] or stored.details["created"] != request.created


def _shown(api: ApiRequest, request: Request) -> dict[str, Any]:
    request = edits.with_effects_of_edit(api.runtime, request)
    uses = [
        vars(use) | {name: amount_text(getattr(use, name)) for name in ("amount", "left", "limit")}
        for use in request.budgets
    ]
    return {name: getattr(request, name, None) for name in schemas.Request.model_fields} | {
        "version": request.created.hex(),
        "created": timestamp(request.created),
        "expires": timestamp(request.expires),
        "budgets": uses,
        "required": request.quorum.required,
    }


@OPERATIONS.add("GET /v1/grants", _APPROVERS, schemas.Grants)
def list_grants(api: ApiRequest) -> Any:
    """List the standing approvals for tools that you may answer for."""
    grants = [
        dataclasses.asdict(grant) | {"expires": grant.expires and timestamp(grant.expires)}
        for grant in _grants(api)
    ]
    return {"grants": grants}


@OPERATIONS.add("DELETE /v1/grants/{id}", _APPROVERS, statuses=_MISSING)
def revoke_grant(api: ApiRequest) -> None:
    """End a standing approval."""
    if api.path["id"] in {grant.id for grant in _grants(api)}:
        with contextlib.suppress(ApprovalError):
            return api.runtime.approvals.revoke(api.path["id"], by=api.token.name)
    raise HttpError(404, "not_found", "There is no such grant.")


def _grants(api: ApiRequest) -> Iterator[Grant]:
    tools = api.runtime.current_policy().tools
    for grant in api.runtime.approvals.grants():
        tool = tools.get(grant.tool)
        if tool and api.token.may_answer(tool.quorum, grant.user, grant.tenant):
            yield grant
