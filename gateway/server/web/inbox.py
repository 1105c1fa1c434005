"""The list of requests that wait for one approver."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from starlette.responses import Response

from gateway.approval.request import Request
from gateway.core.quorum import Quorum
from gateway.runtime.runtime import Runtime
from gateway.server.web import values
from gateway.server.web.pages import Page, redirect
from gateway.server.web.visitor import Visit

PAGE = 25

_LOOK_AGAIN = 30.0


class _Seen(NamedTuple):
    tool: str
    # For a tool of another gateway under this policy's name, such as Claude Code's hook. That
    # gateway may ask again, of other people.
    quorum: Quorum
    when: float


class Inbox:
    def __init__(self, engine: Runtime) -> None:
        self._runtime = engine
        # A request's tool never changes, so each is unsealed once to learn whom it is for.
        self._known: dict[str, _Seen] = {}
        self._lock = threading.Lock()

    def page(self, visit: Visit) -> Page | Response:
        if visit.token.role == "auditor":
            return redirect(f"{visit.home.path}/log")
        ids, after = self._ids_for(visit.token.name), visit.query.get("after", "")
        start = bisect.bisect_right(ids, after)
        listed = ids[start : start + PAGE]
        # Arguments can be large, so only one request's are held at a time.
        requests = [
            (dataclasses.replace(one, args={}, original=None, diff=None), values.preview(one.args))
            for one in self._requests(listed, visit.token.name)
        ]
        context = {
            "requests": requests,
            "total": len(ids),
            "after": after,
            "newer": listed[-1] if start + PAGE < len(ids) else None,
            "now": self._runtime.store.now(),
        }
        rows = [(one.id, one.created, one.approved_by, str(one.quorum)) for one, _ in requests]
        return Page("inbox", context, live=[len(ids), rows])

    def next(self, visit: Visit) -> Response:
        """On to the oldest request that still lacks this person's answer."""
        name = visit.token.name
        requests = self._requests(self._ids_for(name), name)
        todo = (request for request in requests if not request.is_approved_by(name))
        return redirect(visit.home.path + "".join(f"/calls/{one.id}" for one in islice(todo, 1)))

    def _requests(self, ids: list[str], name: str) -> Iterator[Request]:
        found = map(self._runtime.approvals.find, ids)
        return (request for request in found if request and request.quorum.includes(name))

    def _ids_for(self, name: str) -> list[str]:
        engine = self._runtime
        ids, tools = engine.store.requests.waiting_ids(engine.name), engine.current_policy().tools
        with self._lock:
            known, stale = {}, time.monotonic() - _LOOK_AGAIN
            for id in ids:
                seen = self._known.get(id)
                if seen and (seen.tool in tools or seen.when > stale):
                    known[id] = seen
                elif request := engine.approvals.find(id):
                    known[id] = _Seen(request.tool, request.quorum, time.monotonic())
            self._known = known
        is_theirs = functools.cache(lambda quorum: quorum.includes(name))
        return [
            id
            for id, seen in known.items()
            if is_theirs(tools[seen.tool].quorum if seen.tool in tools else seen.quorum)
        ]
