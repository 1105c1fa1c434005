"""One call: its request while that is open, the answer to it, and then its story."""

from __future__ import annotations

import dataclasses
from typing import Any

from starlette.responses import Response

from gateway.approval.request import Answer, Request
from gateway.base.errors import ApprovalError, NotCounted
from gateway.runtime import asking
from gateway.server.refusal import Refused
from gateway.server.web import values
from gateway.server.web.pages import Page, redirect
from gateway.server.web.story import story
from gateway.server.web.visitor import Visit

_ACTIONS = ("approve", "edit", "reject")
_TYPED = ("value-", "more", "reason")


def show(visit: Visit) -> Page:
    request = _open_request(visit)
    return story(visit) if request is None else _question(visit, request)


def edit(visit: Visit) -> Page | Response:
    request = _open_request(visit)
    return _back(visit) if request is None else _question(visit, request, editing=True)


def answer(visit: Visit) -> Page | Response:
    form, action = visit.form, visit.form.get("action")
    if action not in _ACTIONS:
        raise Refused(400, "bad_request", "That form gives no answer. Load the page again.")
    request = _open_request(visit)
    if request is None or form.get("shown") != repr(request.created):
        return _too_late(visit)
    try:
        args = _checked_edit(visit, request) if action == "edit" else None
        reason = form.get("reason", "").strip() if action == "reject" else None
        given = Answer(
            action != "reject", reason=reason or None, args=args, by=visit.token.name, verified=True
        )
        visit.runtime.approvals.answer(request.id, given, shown=request)
    except ApprovalError as error:
        now = _open_request(visit)
        if now is None or now.created != request.created:
            return _too_late(visit)
        page = _question(visit, now, editing=action == "edit")
        page.context |= {"fault": str(error), "typed": form}
        return dataclasses.replace(page, status=409 if isinstance(error, NotCounted) else 422)
    return _back(visit)


def _open_request(visit: Visit) -> Request | None:
    """Whole arguments are for those who may answer, and for as long as they can."""
    if visit.token.role != "approver":
        return None
    request = visit.runtime.approvals.find(visit.id)
    return request if request and request.quorum.includes(visit.token.name) else None


def _question(visit: Visit, request: Request, *, editing: bool = False) -> Page:
    context: dict[str, Any] = {
        "request": asking.appraised(visit.runtime, request),
        "editing": editing,
        "typed": {},
        "mine": request.is_approved_by(visit.token.name),
        "now": visit.runtime.store.now(),
    }
    live = [request.created, request.approved_by, str(request.quorum)]
    return Page("request", context, live=live)


def _checked_edit(visit: Visit, request: Request) -> dict[str, Any]:
    args = values.edited(request, visit.form)
    # Another gateway's tool is checked by that gateway, when the call goes on.
    is_ours = request.tool in visit.runtime.current_policy().tools
    if is_ours and (fault := asking.edit_fault(visit.runtime, request, args)):
        raise ApprovalError(f"The edited call would be refused. {fault}")
    return args


def _too_late(visit: Visit) -> Page:
    page = show(visit)
    why = "has changed. Look at it again" if page.template == "request" else "is no longer open"
    typed = (text for name, text in visit.form.items() if name.startswith(_TYPED))
    page.context |= {
        "fault": f"Your answer was not used, because the request {why}.",
        "unused": list(filter(None, typed)),
    }
    return dataclasses.replace(page, status=409)


def _back(visit: Visit) -> Response:
    return redirect(f"{visit.home.path}/calls/{visit.id}")
