"""The report: one HTML file that holds its data, its style and its script, and asks for nothing."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import Counter
from importlib import resources
from typing import IO, Any

from gateway.audit.calls import Call, stories
from gateway.audit.report.series import Series
from gateway.audit.search import Filter, Progress, Record
from gateway.audit.stats import REFUSED, TABLES, Tally, amount, spend_of
from gateway.audit.verify import Verdict
from gateway.base.jsonvalue import dump, dump_text
from gateway.base.text import shorten, visible
from gateway.store import Store
from gateway.store.log import timestamp

MOST_CALLS = 100_000  # in the timeline; the totals and charts cover them all

_MOST_OLDER_CONCERNS = 1000  # of each kind, kept even where the timeline has stopped
_MOST_TABLE_ROWS = 50
_LONGEST = 600
_DETAILS = (
    *("approver", "asked_by", "edited", "sent", "repairs", "spend", "attempts", "blocked"),
    *("withheld", "isolation"),
)
_GROUPS = {"ok": "ok", "unknown": "unknown", "error": "failed", "timeout": "failed"}
_GROUPS |= dict.fromkeys(REFUSED, "refused")


def write_report(
    store: Store, only: Filter, verdict: Verdict, file: IO[bytes], progress: Progress | None = None
) -> int:
    """Returns how many calls it covers."""
    script, style = _asset("page.js"), _asset("page.css")
    page = _asset("page.html").replace(b"@SCRIPT_HASH", _hash(script))
    page = page.replace(b"@STYLE_HASH", _hash(style)).replace(b"@STYLE", style)
    before, after = page.replace(b"@SCRIPT", script).split(b"@DATA")
    file.write(before + b'{"rows":[null')
    tally, series, listed, older = Tally(), Series(), 0, Counter[str]()
    for call, records in stories(store, only, newest_first=True, progress=progress):
        tally.add(call, records)
        record = records[0]
        if call is not None:
            group = _GROUPS.get(str(call["status"]), "open")
            series.add(call["time"], group, spend_of(call))
            concern = "blocked" if "blocked" in call else group
            if listed < MOST_CALLS:
                listed += 1
            elif concern != "ok" and older[concern] < _MOST_OLDER_CONCERNS:
                older[concern] += 1
            else:
                continue
            file.write(b",\n" + _embedded(_call_row(call, group)))
        elif record.get("kind") == "model":
            series.add(record.get("time"), None, {"": amount(record.get("cost"))})
        elif record.get("kind") == "turn" and listed < MOST_CALLS:
            file.write(b",\n" + _embedded(_turn_row(record)))
    totals = tally.totals()
    about = {
        "made": timestamp(time.time()),
        "filter": {name: value for name, value in vars(only).items() if isinstance(value, str)},
        "verdict": {
            name: getattr(verdict, name)
            for name in ("fault", "records", "uncovered", "pruned", "key")
        },
        "listed": listed,
        "totals": {name: value for name, value in totals.items() if name not in TABLES},
        "refused": sum(totals["statuses"].get(status, 0) for status in REFUSED),
        "answers": sum(row["approved"] + row["rejected"] for row in totals["approvals"]),
        "usd": float(sum(amount(row["usd"]) for row in totals["models"])),
        "unpriced": sum(row["unpriced"] for row in totals["models"]),
        "tables": [
            [title, numbers, totals[name][:_MOST_TABLE_ROWS], len(totals[name])]
            for name, (title, numbers) in TABLES.items()
        ],
        "series": series.as_json(),
    }
    file.write(b'],"about":' + _embedded(_all_visible(about)) + b"}" + after)
    return int(totals["calls"])


def _call_row(call: Call, group: str) -> list[Any]:
    seen = call.get("message") or call.get("reason") or call.get("result_start")
    return [
        *(_text(call[name]) for name in ("id", "time", "session", "principal", "tool")),
        group,
        *(_text(call[name]) for name in ("status", "rule", "args")),
        _text(call.get("result", seen)),
        call.get("duration_ms"),
        {name: _text(call[name]) for name in _DETAILS if name in call},
    ]


def _turn_row(turn: Record) -> list[Any]:
    who = (_text(turn.get(name)) for name in ("time", "session", "principal"))
    label = "answer" if turn.get("state") == "final" else "model says"
    return ["", *who, "", "turn", label, "", "", _text(turn.get("text")), None, {}]


def _text(value: Any) -> str:
    if value is None:
        return ""
    return visible(shorten(value if type(value) is str else dump_text(value), _LONGEST), keep="\n")


def _all_visible(value: Any) -> Any:
    if isinstance(value, dict):
        return {_text(key): _all_visible(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_all_visible, value))
    return _text(value) if isinstance(value, str) else value


def _embedded(value: Any) -> bytes:
    # Without a `<`, nothing can end the element that holds the data.
    return dump(value).replace(b"<", b"\\u003c")


def _asset(name: str) -> bytes:
    return resources.files(__name__).joinpath(name).read_text("utf-8").encode()


def _hash(data: bytes) -> bytes:
    return b"sha256-" + base64.b64encode(hashlib.sha256(data).digest())
