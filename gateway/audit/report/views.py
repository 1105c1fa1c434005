"""What the report and the service's pages both show: a call's row, its events, and the totals.

Each function that ends in `_html` escapes all that it is given.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib import resources
from typing import Any, NamedTuple

from gateway.audit.calls import BOOKKEEPING, Call
from gateway.audit.search import Record
from gateway.audit.stats import REFUSED, TABLES, amount
from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten, visible

IDENTITY = ("tool", "effect", "principal", "user", "tenant", "session", "policy")
# The fields that an expanded row lists before its `details`.
LISTED = ("id", "time", "session", "principal", "tool", "arguments", "rule")

_MOST_TABLE_ROWS = 50
_LONGEST = 600
_DETAILS = (
    "user",
    "tenant",
    "approver",
    "asked_by",
    "edited",
    "sent",
    "repairs",
    "spend",
    "attempts",
    "blocked",
    "withheld",
    "isolation",
    "duration_ms",
)
_GROUPS = {"ok": "ok", "unknown": "unknown", "error": "failed", "timeout": "failed"}
_GROUPS |= dict.fromkeys(REFUSED, "refused")
_EVENTS = {
    "allow": "Allowed",
    "ask": "Put to a person",
    "deny": "Did not run",
    "outcome": "Ended",
    "grant": "Granted for later calls too",
    "repeat": "Sent again",
    "late": "Ended, after another process had given it up",
}
_HIDDEN = {*BOOKKEEPING, "approved", "approver_failed", "args_digest", "result_digest"}


class Row(NamedTuple):
    """A call, or something that the model said. Every field is shortened and safe to show."""

    id: str = ""
    time: str = ""
    session: str = ""
    principal: str = ""
    tool: str = ""
    arguments: str = ""
    rule: str = ""
    status: str = ""
    group: str = ""  # selects the colour
    details: Mapping[str, str] = {}


def group_of(status: Any) -> str:
    return _GROUPS.get(str(status), "open")


def call_row(call: Call) -> Row:
    details = {name: brief(call[name]) for name in _DETAILS if name in call}
    if "cut" in call:
        details["cut"] = brief(cut_notice(call["cut"]))
    seen = call.get("message") or call.get("reason") or call.get("result_start")
    details["result" if call["status"] == "ok" else "message"] = brief(call.get("result", seen))
    names = ("session", "principal", "tool", "args", "rule", "status")
    texts = [brief(call["id"]), moment(call["time"]), *(brief(call[name]) for name in names)]
    return Row._make((*texts, group_of(call["status"]), details))


def turn_row(turn: Record) -> Row:
    return Row(
        time=moment(turn.get("time")),
        session=brief(turn.get("session")),
        principal=brief(turn.get("principal")),
        status="answer" if turn.get("state") == "final" else "model says",
        group="turn",
        details={"message": brief(turn.get("text"))},
    )


def row_html(row: Row, session_link: str = "", story_link: str = "") -> str:
    """Render a row. The report's script renders its rows by filling in copies of an empty row."""
    fields = {name: getattr(row, name) for name in LISTED} | dict(row.details)
    listed = "".join(
        f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in fields.items() if text
    )
    # The report must not link to any address, so its session is a button.
    tag, target = ("a", f' href="{escape(session_link)}"') if session_link else ("button", "")
    story = f'<p class="onward"><a href="{escape(story_link)}">The whole story</a></p>'
    return (
        f'<details class="row"><summary><time>{escape(row.time[5:])}</time>'
        f'<{tag} class="link session"{target}>{escape(row.session)}</{tag}>'
        f'<span class="status {escape(row.group)}">{escape(row.status)}</span>'
        f'<code><b>{escape(row.tool)}</b> <span class="quiet">{escape(row.arguments)}</span></code>'
        f'<span class="quiet rule">{escape(row.rule)}</span></summary>'
        f"{listed and f'<dl>{listed}</dl>'}{story_link and story}</details>"
    )


def events(call: Call, records: Iterable[Record]) -> Iterator[tuple[Record, str, Record]]:
    """Yield each record with a label, and the fields that earlier records have not shown."""
    shown = {key: call.get(key) for key in IDENTITY}
    for record in records:
        new_fields = {
            name: value
            for name, value in record.items()
            if name not in _HIDDEN and (name not in shown or shown[name] != value)
        }
        if "cut" in new_fields:
            new_fields["cut"] = cut_notice(record["cut"])
        kind = str(record.get("verdict") or record.get("kind"))
        if kind == "answer":
            refused = "Approver failed" if record.get("approver_failed") else "Rejected"
            yield record, "Approved" if record.get("approved") else refused, new_fields
        else:
            shown |= new_fields
            yield record, _EVENTS.get(kind, kind), new_fields


def cut_notice(cut: Mapping[str, Any]) -> str:
    """Say which fields of a record were too long to keep whole."""
    return " ".join(
        f"The log holds only part of `{name}`"
        + (f", which had {note['length']:,} bytes." if note else ".")
        for name, note in cut.items()
    )


def refusals(totals: Mapping[str, Any]) -> int:
    return sum(totals["statuses"].get(status, 0) for status in REFUSED)


def figures_html(totals: Mapping[str, Any]) -> str:
    unknown, refused = totals["statuses"].get("unknown", 0), refusals(totals)
    answers = sum(row["approved"] + row["rejected"] for row in totals["approvals"])
    usd = float(sum(amount(row["usd"]) for row in totals["models"]))
    unpriced = any(row["unpriced"] for row in totals["models"])
    figures = [
        ("Calls", f"{totals['calls']:,}", ""),
        ("Sessions", f"{totals['sessions']:,}", ""),
        ("Refused", f"{refused:,}", "refused" if refused else ""),
        ("Unknown", f"{unknown:,}", "unknown" if unknown else ""),
        ("Answered by people", f"{answers:,}", ""),
        ("Model cost" + ", where known" * unpriced, f"${usd:,.{4 if 0 < usd < 1 else 2}f}", ""),
    ]
    return "".join(
        f'<div class="figure {tone}"><span class="quiet">{label}</span><b>{value}</b></div>'
        for label, value, tone in figures
    )


def tables_html(totals: Mapping[str, Any]) -> str:
    sections = []
    for name, (title, numbers) in TABLES.items():
        if rows := totals[name]:
            lines = [_line_html("th", [key.replace("_", " ") for key in rows[0]], numbers)]
            lines += (_line_html("td", [*row.values()], numbers) for row in rows[:_MOST_TABLE_ROWS])
            more = len(rows) - _MOST_TABLE_ROWS
            sections.append(
                f'<section class="card"><h2>{title}</h2><table>{"".join(lines)}</table>'
                + (f'<p class="quiet">and {more:,} more</p>' if more > 0 else "")
                + "</section>"
            )
    return "".join(sections)


def _line_html(tag: str, values: list[Any], numbers: int) -> str:
    cells = []
    for place, value in enumerate(values):
        is_figure = isinstance(value, int | float)
        text = escape(f"{value:,.1f}".removesuffix(".0") if is_figure else brief(value))
        kind = "number" if place >= len(values) - numbers else ""
        cells.append(f'<{tag} class="{kind}" title="{text}">{text}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"


def moment(time: Any) -> str:
    """Return a record's time in UTC, to the second."""
    return brief(time)[:19].replace("T", " ")


def brief(value: Any) -> str:
    if value is None:
        return ""
    return visible(shorten(value if type(value) is str else dump_text(value), _LONGEST), keep="\n")


def asset(name: str, package: str = "gateway.audit.report") -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def source_hash(text: str) -> str:
    """Return the hash that allows an inline script or style in a content security policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
