"""The pages that report on the service's policy: its log, the log's totals, and its budgets."""

from __future__ import annotations

import contextlib
from datetime import UTC, datetime
from itertools import islice
from typing import Any, get_args
from urllib.parse import urlencode

from markupsafe import Markup

from gateway.audit.report import views
from gateway.audit.stats import Tally
from gateway.core.refusals import Status
from gateway.server import queries
from gateway.server.api.operation import validated
from gateway.server.api.schemas import LogQuery
from gateway.server.errors import HttpError, bad_request
from gateway.server.web.auth import WebRequest
from gateway.server.web.pages import Page

CALLS_PER_PAGE = 50
_BUDGETS_PER_PAGE = 60
_MOST_TOTALLED = 20_000
_STATUSES = (*get_args(Status), "running")
_FILTERS = [name for name in LogQuery.model_fields if name not in ("limit", "cursor")]


def log(web: WebRequest) -> Page:
    context, home, cursor = _search_form(web), web.home.path, web.query.get("before")
    try:
        found, older = queries.log_page(
            web.runtime, web.token, _log_query(context["given"], cursor)
        )
    except HttpError as error:
        return Page("log", context | {"fault": error.message, "rows": None}, error.status)
    rows = []
    for call in found:
        session = urlencode({"session": str(call["session"])}, errors="replace")
        links = (f"{home}/log?{session}", f"{home}/calls/{views.brief(call['id'])}")
        rows.append(Markup(views.row_html(views.call_row(call), *links)))
    older = older and urlencode(context["given"] | {"before": older})
    return Page("log", context | {"rows": rows, "older": older, "is_first": cursor is None})


def totals(web: WebRequest) -> Page:
    context, tally = _search_form(web), Tally()
    try:
        only = queries.log_filter(_log_query(context["given"], None))
    except HttpError as error:
        return Page("totals", context | {"fault": error.message, "totals": None}, error.status)
    with contextlib.closing(queries.matches(web.runtime, web.token, only, others=True)) as found:
        for call, records in islice(found, _MOST_TOTALLED):
            tally.add(call, records)
        context["is_partial"] = next(found, None) is not None
    sums = tally.totals()
    html = {"figures": Markup(views.figures_html(sums)), "tables": Markup(views.tables_html(sums))}
    return Page("totals", context | html | {"totals": sums})


def budgets(web: WebRequest) -> Page:
    rows = queries.budgets(web.runtime, web.token)
    # There can be a row for each session or customer, so the shared budgets come first.
    rows.sort(key=lambda row: (bool(row["session"] or row["by"]), -_share_used(row)))
    text = web.query.get("from", "")
    start = int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0
    end = start + _BUDGETS_PER_PAGE
    listed = [row | {"share": _share_used(row)} for row in rows[start:end]]
    return Page("budgets", {"rows": listed, "start": start, "more": end if rows[end:] else None})


def _share_used(row: dict[str, str]) -> float:
    if row["limit"] is None:
        return 0.0
    return 1 - float(row["left"]) / limit if (limit := float(row["limit"])) else 1.0


def _search_form(web: WebRequest) -> dict[str, Any]:
    given, tools = web.filters(_FILTERS), sorted(web.runtime.current_policy().file.tools)
    return {"given": given, "query": urlencode(given), "statuses": _STATUSES, "tools": tools}


def _log_query(given: dict[str, Any], cursor: str | None) -> Any:
    times = {name: _time(given[name], name) for name in ("since", "until") if name in given}
    if len(times) == 2 and times["since"] >= times["until"]:
        raise bad_request("The search must start before it ends.")
    return validated(
        LogQuery, given | times | {"cursor": cursor, "limit": CALLS_PER_PAGE}, "search"
    )


def _time(text: str, name: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise bad_request(f"`{name}` is not a time. Write it like 2027-01-31T09:30.") from None
