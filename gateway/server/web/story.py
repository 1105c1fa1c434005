"""What the log says of one call. Its secrets were masked when it was recorded."""

from __future__ import annotations

import re
from typing import Any

from gateway.audit.calls import summary
from gateway.audit.report import views
from gateway.audit.search import Record, Search
from gateway.base.text import json_text
from gateway.core.quorum import person
from gateway.server.refusal import Refused
from gateway.server.web.pages import Page
from gateway.server.web.visitor import Visit

_LOOK_EVERY = 1.0  # nothing announces the end of a call
_LABELS = {
    "args": "arguments",
    "needed": "approvals still needed",
    "result_start": "result, in part",
}
_INNER_WORKINGS = ("policy_digest", "call_id", "isolation", "verified")


def story(visit: Visit) -> Page:
    store, records = visit.runtime.store, []
    if re.fullmatch(r"[0-9a-f]{1,64}", visit.id):
        with store.snapshot() as snapshot:
            records = Search(snapshot).records_of(visit.id)
    call = summary(store, records) if records else {}
    if call.get("policy") != visit.runtime.name or not _may_follow(visit, call, records):
        raise Refused(404, "not_found", "There is no such call, or it was not put to you.")
    untold = _INNER_WORKINGS if visit.token.role == "approver" else ()
    events = [
        (record.get("time"), event, _fields(news, untold))
        for record, event, news in views.events(call, records)
    ]
    last, live = records[-1], [len(records), call["status"]]
    context = {
        "call": call,
        "events": events,
        "answered": last.get("kind") in ("answer", "grant") and not last.get("needed"),
    }
    if call["status"] == "running":
        return Page("story", context, live=live, patience=_LOOK_EVERY)
    return Page("story", context, live=live if call["status"] == "pending" else None)


def _may_follow(visit: Visit, call: Record, records: list[Record]) -> bool:
    """An approver sees only calls that were put to them, or that they answered."""
    if visit.token.role == "auditor":
        return True
    name, tool = visit.token.name, visit.runtime.current_policy().tools.get(str(call["tool"]))
    if any(record.get("verified") and person(record["by"]) == person(name) for record in records):
        return True
    was_asked = any(record.get("verdict") == "ask" for record in records)
    return was_asked and tool is not None and tool.quorum.includes(name)


def _fields(news: Record, untold: tuple[str, ...]) -> list[tuple[str, str]]:
    return [
        (_LABELS.get(name, name.replace("_", " ")), _text(name, value))
        for name, value in news.items()
        if name == "result" or not (name in untold or value is None or value is False)
    ]


def _text(name: str, value: Any) -> str:
    if name == "expires":
        return f"{views.moment(value)} UTC"
    if isinstance(value, str):
        return value
    return text if len(text := json_text(value)) < 80 else json_text(value, indent=2)
