"""Calls as CSV, in which nothing from outside can become a formula, a number or a date."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from typing import IO, Any

from gateway.audit.calls import Call
from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten, visible

COLUMNS = (
    "id",
    "time",
    "policy",
    "session",
    "principal",
    "tool",
    "effect",
    "args",
    "status",
    "rule",
    "approver",
    "isolation",
    "duration_ms",
    "spend",
    "result",
    "message",
    "user",
    "tenant",
    "cut",
)

_LONGEST_CELL = 32_000  # spreadsheets hold 32,767 characters
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Text is left bare only if it starts in a way that no spreadsheet takes for anything else.
_BARE = re.compile(rf"(?!(?:true|false)\s*$|(?:{_MONTHS})[a-z]*\W*\d)(?:[^\W\d]|[{{\[]|$)", re.I)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_AFTER_SEMICOLON = re.compile(r';(?=[\s"]*[=+\-@])')


def write_csv(calls: Iterable[Call], file: IO[str]) -> None:
    file.write("\ufeff")  # or Excel reads it in the local code page
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for call in calls:
        shown = call | {
            "result": call.get("result", call.get("result_start")),
            "message": call.get("message", call.get("reason")),
        }
        writer.writerow([_cell(name, shown.get(name)) for name in COLUMNS])


def _cell(name: str, value: Any) -> Any:
    if value is None or (name == "duration_ms" and type(value) in (int, float)):
        return value
    text = visible(shorten(value if type(value) is str else dump_text(value), _LONGEST_CELL))
    if ";" in text:
        text = _AFTER_SEMICOLON.sub(";'", text)
    return shorten(text if _BARE.match(text) else f"'{text}", _LONGEST_CELL)
