"""The report: one HTML file that holds its data, style and script, and makes no requests."""

from __future__ import annotations

import time
from collections import Counter
from string import Template
from typing import IO, TYPE_CHECKING, Any

from gateway.audit.calls import calls_with_records
from gateway.audit.report import views
from gateway.audit.report.series import Series
from gateway.audit.search import Filter, Progress
from gateway.audit.stats import TABLES, Tally, amount, spend_of
from gateway.base.jsonvalue import dump
from gateway.store import Store
from gateway.store.log import timestamp

if TYPE_CHECKING:
    from gateway.audit.verify import Verification

MOST_CALLS = 100_000  # in the timeline; the totals and charts cover them all

_MOST_OLDER_FAILURES = 1000  # of each kind, listed even after the timeline is full


def write_report(
    store: Store,
    only: Filter,
    verification: Verification,
    file: IO[bytes],
    progress: Progress | None = None,
) -> int:
    """Write the report, and return how many calls it covers."""
    script, style = views.asset("page.js"), views.asset("page.css")
    before, after = map(Template, views.asset("page.html").split("$data"))
    hashes = {"script_hash": views.source_hash(script), "style_hash": views.source_hash(style)}
    file.write(before.substitute(hashes, style=style).encode() + b'{"rows":[null')
    tally, series, listed, older = Tally(), Series(), 0, Counter[str]()
    for call, records in calls_with_records(store, only, newest_first=True, progress=progress):
        tally.add(call, records)
        record = records[0]
        if call is not None:
            group = views.group_of(call["status"])
            series.add(call["time"], group, spend_of(call))
            kind = "blocked" if "blocked" in call else group
            if listed < MOST_CALLS:
                listed += 1
            elif kind != "ok" and older[kind] < _MOST_OLDER_FAILURES:
                older[kind] += 1
            else:
                continue
            file.write(b",\n" + _embedded([*views.call_row(call)]))
        elif record.get("kind") == "model":
            series.add(record.get("time"), None, {"": amount(record.get("cost"))})
        elif record.get("kind") == "turn" and listed < MOST_CALLS:
            file.write(b",\n" + _embedded([*views.turn_row(record)]))
    totals = tally.totals()
    about = {
        "made": timestamp(time.time()),
        "filter": {name: value for name, value in vars(only).items() if isinstance(value, str)},
        "verdict": {
            name: getattr(verification, name)
            for name in ("fault", "records", "uncovered", "pruned", "key")
        },
        "listed": listed,
        "fields": list(views.LISTED),
        "totals": {name: value for name, value in totals.items() if name not in TABLES},
        "refused": views.refusals(totals),
        "series": series.as_json(),
    }
    file.write(b'],"about":' + _embedded(_all_visible(about)) + b"}")
    parts = {"figures": views.figures_html(totals), "tables": views.tables_html(totals)}
    file.write(after.substitute(parts, row=views.row_html(views.Row()), script=script).encode())
    return int(totals["calls"])


def _all_visible(value: Any) -> Any:
    if isinstance(value, dict):
        return {views.brief(key): _all_visible(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_all_visible, value))
    return views.brief(value) if isinstance(value, str) else value


def _embedded(value: Any) -> bytes:
    # Without a `<`, nothing can end the element that holds the data.
    return dump(value).replace(b"<", b"\\u003c")
