"""An approver's pages: the list of requests, one request, and the answer to it."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from starlette.responses import Response

from gateway.approval.request import Answer, Request
from gateway.base.errors import ApprovalError, NotCounted
from gateway.runtime import edits
from gateway.server import queries
from gateway.server.api.operation import validated
from gateway.server.api.schemas import RequestsQuery
from gateway.server.errors import bad_request
from gateway.server.web import values
from gateway.server.web.auth import WebRequest
from gateway.server.web.call_detail import call_detail
from gateway.server.web.pages import Page, redirect

_PAGE = 25
_TYPED_FIELDS = ("value-", "more", "reason")


def list_requests(web: WebRequest) -> Page | Response:
    if web.token.role == "auditor":
        return redirect(f"{web.home.path}/log")
    given, after = web.filters(("user", "tenant")), web.query.get("after", "")
    validated(RequestsQuery, given, "filter")
    ids = queries.waiting_ids(web.runtime, web.token, given)
    start = bisect.bisect_right(ids, after)
    listed = ids[start : start + _PAGE]
    # Arguments can be large, so only one request's arguments are in memory at a time.
    requests = [
        (dataclasses.replace(one, args={}, original=None, diff=None), values.preview(one.args))
        for one in _open_requests(web, listed)
    ]
    newer = urlencode(given | {"after": listed[-1]}) if start + _PAGE < len(ids) else None
    context = {"requests": requests, "total": len(ids), "now": web.runtime.store.now()}
    rows = [(one.id, one.created, one.approved_by, str(one.quorum)) for one, _ in requests]
    context |= {"given": given, "after": after, "newer": newer}
    return Page("inbox", context, live=[len(ids), rows])


def next_request(web: WebRequest) -> Response:
    """Redirect to the oldest request that still lacks this person's answer."""
    for request in _open_requests(web, queries.waiting_ids(web.runtime, web.token, {})):
        if not request.is_approved_by(web.token.name):
            return redirect(f"{web.home.path}/calls/{request.id}")
    return redirect(web.home.path)


def show(web: WebRequest) -> Page:
    request = queries.open_request(web.runtime, web.token, web.id)
    return call_detail(web) if request is None else _request_page(web, request)


def edit(web: WebRequest) -> Page | Response:
    if request := queries.open_request(web.runtime, web.token, web.id):
        return _request_page(web, request, editing=True)
    return redirect(f"{web.home.path}/calls/{web.id}")


def answer(web: WebRequest) -> Page | Response:
    form, action = web.form, web.form.get("action")
    if action not in ("approve", "edit", "reject"):
        raise bad_request("That form gives no answer. Load the page again.")
    request = queries.open_request(web.runtime, web.token, web.id)
    if request is None or form.get("shown") != repr(request.created):
        return _too_late(web)
    try:
        args = values.edited(request, form) if action == "edit" else None
        reason = form.get("reason", "").strip() if action == "reject" else None
        given = Answer(
            action != "reject", reason=reason or None, args=args, by=web.token.name, verified=True
        )
        if fault := queries.edit_fault(web.runtime, request, given):
            raise ApprovalError(fault)
        web.runtime.approvals.answer(request.id, given, shown=request)
    except ApprovalError as error:
        latest = queries.open_request(web.runtime, web.token, web.id)
        if latest is None or latest.created != request.created:
            return _too_late(web)
        page = _request_page(web, latest, editing=action == "edit")
        page.context |= {"fault": str(error), "typed": form}
        return dataclasses.replace(page, status=409 if isinstance(error, NotCounted) else 422)
    return redirect(f"{web.home.path}/calls/{web.id}")


def _open_requests(web: WebRequest, ids: list[str]) -> Iterator[Request]:
    return filter(None, (queries.open_request(web.runtime, web.token, id) for id in ids))


def _request_page(web: WebRequest, request: Request, *, editing: bool = False) -> Page:
    context: dict[str, Any] = {
        "request": edits.with_effects_of_edit(web.runtime, request),
        "editing": editing,
        "typed": {},
        "mine": request.is_approved_by(web.token.name),
        "now": web.runtime.store.now(),
    }
    live = [request.created, request.approved_by, str(request.quorum)]
    return Page("request", context, live=live)


def _too_late(web: WebRequest) -> Page:
    page = show(web)
    why = "has changed. Look at it again" if page.template == "request" else "is no longer open"
    typed = (text for name, text in web.form.items() if name.startswith(_TYPED_FIELDS))
    page.context |= {
        "fault": f"Your answer was not used, because the request {why}.",
        "unused": list(filter(None, typed)),
    }
    return dataclasses.replace(page, status=409)
