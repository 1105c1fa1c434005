"""Searching the log, and its totals: the calls of this service's policy alone."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any, get_args
from urllib.parse import urlencode

from markupsafe import Markup

from gateway.audit.report import views
from gateway.audit.search import Filter
from gateway.audit.stats import Tally
from gateway.base.text import suggest
from gateway.core.refusals import Status
from gateway.server.web.finding import newest, own_stories, place_of
from gateway.server.web.pages import Page
from gateway.server.web.visitor import Visit

PAGE = 50
MOST_TOTALLED = 20_000

_STATUSES = (*get_args(Status), "running")
_FILTERS = ("text", "status", "tool", "session", "principal", "rule", "since", "until")
_LONGEST_FILTER = 500


class _BadFilter(Exception):
    pass


def search(visit: Visit) -> Page:
    context, home = _context(visit), visit.home.path
    time, _, id = visit.query.get("before", "").partition(" ")
    try:
        only, before = _filter(context["given"]), (_time(time, "before"), id) if time else None
    except _BadFilter as error:
        return Page("log", context | {"fault": str(error), "rows": None}, 400)
    found, more = newest(visit.runtime, only, before, PAGE)
    rows = []
    for call in found:
        session = urlencode({"session": str(call["session"])}, errors="replace")
        links = (f"{home}/log?{session}", f"{home}/calls/{views.brief(call['id'])}")
        rows.append(Markup(views.row_html(views.call_row(call), *links)))
    older = more and {"before": " ".join(place_of(found[-1]))}
    context |= {"rows": rows, "older": older and urlencode(context["given"] | older)}
    return Page("log", context | {"is_first": before is None})


def totals(visit: Visit) -> Page:
    context, tally = _context(visit), Tally()
    try:
        only = _filter(context["given"])
    except _BadFilter as error:
        return Page("totals", context | {"fault": str(error), "totals": None}, 400)
    with contextlib.closing(own_stories(visit.runtime, only, others=True)) as found:
        for call, records in islice(found, MOST_TOTALLED):
            tally.add(call, records)
        is_partial = next(found, None) is not None
    sums = tally.totals()
    context |= {"totals": sums, "is_partial": is_partial}
    context |= {"figures": Markup(views.figures_html(sums))}
    return Page("totals", context | {"tables": Markup(views.tables_html(sums))})


def _context(visit: Visit) -> dict[str, Any]:
    given = {name: text for name in _FILTERS if (text := visit.query.get(name, "").strip())}
    tools = sorted(visit.runtime.current_policy().file.tools)
    return {"given": given, "query": urlencode(given), "statuses": _STATUSES, "tools": tools}


def _filter(given: Mapping[str, str]) -> Filter:
    for name, text in given.items():
        if len(text) > _LONGEST_FILTER or "\0" in text:
            raise _BadFilter(f"`{name}` takes {_LONGEST_FILTER} characters at most, and no NUL.")
    if (status := given.get("status")) and status not in _STATUSES:
        raise _BadFilter(f"There is no status {status!r}. {suggest(status, _STATUSES)}")
    times = {name: _time(given[name], name) for name in ("since", "until") if name in given}
    if len(times) == 2 and times["since"] >= times["until"]:
        raise _BadFilter("The search must start before it ends.")
    return Filter(**{**given, **times})


def _time(text: str, name: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise _BadFilter(f"`{name}` is not a time. Write it like 2027-01-31T09:30.") from None
    return moment.isoformat(timespec="microseconds")
