"""What the API and the web pages both read: requests, the log and budgets.

Each query takes the reader's token, and returns only what `Token.covers` allows.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Generator, Mapping
from datetime import datetime
from typing import Any

from gateway.api.balances import balances
from gateway.approval.request import Answer, Request
from gateway.audit.calls import Call, calls_with_records, summary
from gateway.audit.search import Filter, Record, Search
from gateway.runtime import edits
from gateway.runtime.runtime import Runtime
from gateway.server.api.schemas import ID, LogQuery
from gateway.server.errors import HttpError
from gateway.store.log import timestamp
from gateway.store.tokens import Token

Position = tuple[str, str]  # a call's time and its id

PAGE_BYTES = 8 * 1024 * 1024
_LAST_MOMENT = 1e10
_searches = threading.Semaphore(4)  # a search of a long log keeps a core busy, and calls come first


def open_request(runtime: Runtime, token: Token, id: str) -> Request | None:
    """Return the open request with this id, if the token's holder may answer it."""
    request = runtime.approvals.find(id) if token.role == "approver" else None
    if request and token.may_answer(request.quorum, request.user, request.tenant):
        return request
    return None


def waiting_ids(runtime: Runtime, token: Token, only: Mapping[str, str | None]) -> list[str]:
    """Return the ids of the requests that an approver may answer, oldest first."""
    tools = runtime.current_policy().tools
    may_answer = functools.cache(lambda tool, *owner: token.may_answer(tools[tool].quorum, *owner))
    waiting = runtime.store.requests.waiting_tools(runtime.name, **_narrowed(token, only))
    # Only the request itself names the approvers of another gateway's tool, such as the hook's.
    return [
        id
        for id, tool, user, tenant in waiting
        if (may_answer(tool, user, tenant) if tool in tools else open_request(runtime, token, id))
    ]


def _narrowed(token: Token, only: Mapping[str, Any]) -> dict[str, Any]:
    """Add the token's user and tenant to a filter, so that a search skips other people's rows."""
    own = {"user": token.user, "tenant": token.tenant}
    return {**only, **{name: only.get(name) or value for name, value in own.items()}}


def require_unconfined(token: Token, what: str) -> None:
    if token.is_confined:
        message = f"{what} cover all users, so they need a token with no --tenant and no --user."
        raise HttpError(403, "forbidden", message)


def budgets(runtime: Runtime, token: Token) -> list[dict[str, Any]]:
    """Return every balance. A budget's `by` can be any value, so a balance has no known tenant."""
    require_unconfined(token, "Budgets")
    return balances(runtime.store, runtime.current_policy().file)


def edit_fault(runtime: Runtime, request: Request, answer: Answer) -> str | None:
    """Return why the answer's edit would be refused. Another gateway checks its own tools."""
    if answer.approved and answer.args is not None and request.tool in runtime.policy.tools:
        fault = edits.check_edit(runtime, request, answer.args)
        return fault and f"The edited call would be refused. {fault}"
    return None


def records_of(runtime: Runtime, token: Token, id: str) -> list[Record]:
    """Return a call's records, or none if the call is outside this policy or this token."""
    with runtime.store.snapshot() as snapshot:
        records = Search(snapshot).records_of(id) if re.fullmatch(ID, id) else []
    if not any(record.get("policy") == runtime.name for record in records):
        return []
    call = summary(runtime.store, records)
    return records if token.covers(call.get("user"), call.get("tenant")) else []


def log_filter(query: LogQuery) -> Filter:
    fields = query.model_dump(exclude={"limit", "cursor"})
    return Filter(**fields | {"since": _moment(query.since), "until": _moment(query.until)})


def log_page(runtime: Runtime, token: Token, query: LogQuery) -> tuple[list[Call], str | None]:
    """Return a page of calls, newest first, and the cursor of the next page if there is one.

    New calls never shift the later pages. Large calls make a page shorter.
    """
    only, before = log_filter(query), None
    if query.cursor:
        time, _, id = query.cursor.partition("Z")
        before = (f"{time}+00:00", id)
        # `until` leaves out its own moment, which other calls may share. This sorts just after it.
        end = f"{before[0]}+"
        only = dataclasses.replace(only, until=min(only.until or end, end))
    page, more = _newest(runtime, token, only, before, query.limit, to_the_end=False)
    if not more:
        return page, None
    # The log is only roughly in order of time, so look for every call as new as the page's last.
    only = dataclasses.replace(only, since=_position(page[-1])[0])
    page, _ = _newest(runtime, token, only, before, query.limit, to_the_end=True)
    return page, "".join(_position(page[-1])).replace("+00:00", "Z")  # a URL can't hold a plus


def matches(
    runtime: Runtime, token: Token, only: Filter, *, others: bool
) -> Generator[tuple[Call | None, list[Record]], None, None]:
    """Yield this policy's matching calls with their records, newest first. Close it after use."""
    if not _searches.acquire(blocking=False):
        raise HttpError(429, "queue_full", "Too many searches are running.", retry_after=1)
    try:
        only = dataclasses.replace(only, **_narrowed(token, only.exact) | {"policy": runtime.name})
        found = calls_with_records(runtime.store, only, newest_first=True, others=others)
        with contextlib.closing(found):
            for call, records in found:
                fields = call or records[0]
                if token.covers(fields.get("user"), fields.get("tenant")):
                    yield call, records
    finally:
        _searches.release()


def _newest(
    runtime: Runtime,
    token: Token,
    only: Filter,
    before: Position | None,
    count: int,
    *,
    to_the_end: bool,
) -> tuple[list[Call], bool]:
    kept: list[tuple[Position, int, Call]] = []  # oldest first, each with its size
    dropped: Position | None = None
    size = 0
    with contextlib.closing(matches(runtime, token, only, others=False)) as found:
        for call, _ in found:
            if call is None or (before and _position(call) >= before):
                continue
            if dropped is None or _position(call) > dropped:
                entry = (_position(call), len(ascii(call)), call)
                bisect.insort(kept, entry, key=lambda one: one[0])
                size += entry[1]
            while len(kept) > count or (size > PAGE_BYTES and len(kept) > 1):
                dropped, freed, _call = kept.pop(0)
                size -= freed
            if dropped and not to_the_end:
                break
    return [call for _, _, call in reversed(kept)], dropped is not None


def _position(call: Call) -> Position:
    return str(call["time"]), str(call["id"])


def _moment(given: datetime | None) -> str | None:
    return timestamp(min(max(given.timestamp(), 0), _LAST_MOMENT)) if given else None
