"""The filters that the commands share, and times as people type them."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.base.text import suggest
from gateway.cli.common import fail

if TYPE_CHECKING:
    from gateway.audit.search import Filter
    from gateway.store import Store

# A result's statuses, and `running`. Importing them would double the time that a listing takes.
STATUSES = (
    "ok",
    "error",
    "invalid",
    "denied",
    "rejected",
    "expired",
    "pending",
    "over_budget",
    "timeout",
    "unknown",
    "running",
)

_WHEN = "2h or 30d (ago), today, yesterday, 09:30, 2027-01-31 or '2027-01-31 09:30'"

Since = Annotated[
    str | None, typer.Option(metavar="TIME", help=f"Only from this local time: {_WHEN}.")
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only before this time, or through this day.")
]
Session = Annotated[
    str | None, typer.Option(metavar="ID", help="Only this session, by its id or the end of it.")
]
User = Annotated[str | None, typer.Option(metavar="ID", help="Only this end user.")]
Tenant = Annotated[str | None, typer.Option(metavar="ID", help="Only this tenant.")]
Policy = Annotated[str | None, typer.Option(metavar="NAME", help="Only this policy, by its name.")]
Principal = Annotated[str | None, typer.Option(metavar="NAME", help="Only this principal.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tool.")]
Status = Annotated[str | None, typer.Option(metavar="NAME", help="Only this status.")]
Rule = Annotated[str | None, typer.Option(metavar="ID", help="Only what this rule decided.")]
Text = Annotated[
    str | None, typer.Option(help="Only calls with this text anywhere, in either case.")
]


def filter_of(store: Store, given: Mapping[str, Any]) -> Filter:
    """Make a filter from those of a command's parameters that have the name of a field."""
    from gateway.audit.search import Filter, Search
    from gateway.store.log import timestamp

    wanted = {field.name: given.get(field.name) for field in dataclasses.fields(Filter)}
    since, until = wanted.pop("since"), wanted.pop("until")
    if (status := wanted.get("status")) is not None and status not in STATUSES:
        fail(f"There is no status {status!r}. {suggest(status, STATUSES)}")
    wanted = {name: value and typed(value) for name, value in wanted.items()}
    if session := wanted.get("session"):
        with store.snapshot() as snapshot:
            like = Search(snapshot).sessions_ending(session)
        if len(like) > 1:
            fail(f"The session {session!r} could be {', '.join(like)}.")
        wanted["session"] = like[0] if like else session
    start = None if since is None else timestamp(moment(since, "--since"))
    end = None if until is None else timestamp(moment(until, "--until", end_of_day=True))
    if start and end and start >= end:
        fail("--since must be earlier than --until.")
    return Filter(start, end, **wanted)


def typed(text: str) -> str:
    """Escape the bytes of an argument that are not UTF-8, in the same way as the log does."""
    return text.encode(errors="backslashreplace").decode()


def moment(text: str, option: str, *, end_of_day: bool = False) -> float:
    from gateway.base.units import parse_age

    words, now = text.strip().lower(), datetime.now()
    days = {"today": now.date(), "yesterday": now.date() - timedelta(days=1)}
    if words in days:
        words = days[words].isoformat()
    elif re.fullmatch(r"\d?\d:\d\d(:\d\d)?", words):
        words = f"{now.date()} {'0' * (words[1] == ':')}{words}"
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if words in ("now", "0d"):
            return time.time()
        if re.match(r"\d{4}-", words):
            after = timedelta(days=1 if end_of_day and len(words) == len("2027-01-31") else 0)
            return max((datetime.fromisoformat(words.upper()) + after).timestamp(), 0)
        if not words.replace(".", "").isdigit():  # a bare number could be in any unit
            return max(time.time() - parse_age(words.removesuffix(" ago")), 0)
    return fail(f"{option} {text!r} is not a time. Write {_WHEN}.")
