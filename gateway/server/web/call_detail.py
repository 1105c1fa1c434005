"""The page that shows one call's records. Their secrets were masked when they were written."""

from __future__ import annotations

from typing import Any

from gateway.audit.calls import summary
from gateway.audit.report import views
from gateway.audit.search import Record
from gateway.base.text import json_text
from gateway.core.quorum import person
from gateway.server import queries
from gateway.server.errors import HttpError
from gateway.server.web.auth import WebRequest
from gateway.server.web.pages import Page

_POLL_SECONDS = 1.0  # nothing announces the end of a call
_LABELS = {
    "args": "arguments",
    "needed": "approvals still needed",
    "result_start": "result, in part",
}
_FOR_AUDITORS = ("policy_digest", "call_id", "isolation", "verified")


def call_detail(web: WebRequest) -> Page:
    records = queries.records_of(web.runtime, web.token, web.id)
    call = summary(web.runtime.store, records) if records else {}
    if not (records and _may_follow(web, call, records)):
        raise HttpError(404, "not_found", "There is no such call, or it was not put to you.")
    hidden = _FOR_AUDITORS if web.token.role == "approver" else ()
    events = [
        (record.get("time"), event, _fields(fields, hidden))
        for record, event, fields in views.events(call, records)
    ]
    last, live = records[-1], [len(records), call["status"]]
    context = {
        "call": call,
        "events": events,
        "answered": last.get("kind") in ("answer", "grant") and not last.get("needed"),
    }
    if call["status"] == "running":
        return Page("call_detail", context, live=live, poll_seconds=_POLL_SECONDS)
    return Page("call_detail", context, live=live if call["status"] == "pending" else None)


def _may_follow(web: WebRequest, call: Record, records: list[Record]) -> bool:
    """An approver sees only calls that were put to them, or that they answered."""
    if web.token.role == "auditor":
        return True
    name, tool = web.token.name, web.runtime.current_policy().tools.get(str(call["tool"]))
    user, tenant = call.get("user"), call.get("tenant")
    answered = any(one.get("verified") and person(one["by"]) == person(name) for one in records)
    is_namesake = person(name) == person(user or "") and web.token.tenant != tenant
    if answered and not is_namesake:
        return True
    was_asked = any(record.get("verdict") == "ask" for record in records)
    return was_asked and tool is not None and web.token.may_answer(tool.quorum, user, tenant)


def _fields(fields: Record, hidden: tuple[str, ...]) -> list[tuple[str, str]]:
    return [
        (_LABELS.get(name, name.replace("_", " ")), _text(name, value))
        for name, value in fields.items()
        if name == "result" or not (name in hidden or value is None or value is False)
    ]


def _text(name: str, value: Any) -> str:
    if name == "expires":
        return f"{views.moment(value)} UTC"
    if isinstance(value, str):
        return value
    return text if len(text := json_text(value)) < 80 else json_text(value, indent=2)
