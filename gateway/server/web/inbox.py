"""The list of requests that wait for one approver."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator
from itertools import islice

from starlette.responses import Response

from gateway.approval.request import Request
from gateway.pipeline.engine import Engine
from gateway.server.web.pages import Page, redirect
from gateway.server.web.visitor import Visit

PAGE = 25


class Inbox:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # A request's tool never changes, so each is unsealed once to learn whom it is for.
        self._tools: dict[str, str] = {}
        self._lock = threading.Lock()

    def page(self, visit: Visit) -> Page | Response:
        if visit.token.role == "auditor":
            return redirect(f"{visit.home.path}/log")
        ids, after = self._ids_for(visit.token.name), visit.query.get("after", "")
        start = bisect.bisect_right(ids, after)
        listed = ids[start : start + PAGE]
        requests = list(self._requests(listed))
        context = {
            "requests": requests,
            "total": len(ids),
            "after": after,
            "newer": listed[-1] if start + PAGE < len(ids) else None,
            "now": self._engine.store.now(),
        }
        rows = [(one.id, one.created, one.approved_by, str(one.quorum)) for one in requests]
        return Page("inbox", context, live=[len(ids), rows])

    def next(self, visit: Visit) -> Response:
        """On to the oldest request that still lacks this person's answer."""
        name = visit.token.name
        todo = (one for one in self._requests(self._ids_for(name)) if not one.is_approved_by(name))
        return redirect(visit.home.path + "".join(f"/calls/{one.id}" for one in islice(todo, 1)))

    def _requests(self, ids: list[str]) -> Iterator[Request]:
        return filter(None, map(self._engine.approvals.find, ids))

    def _ids_for(self, name: str) -> list[str]:
        engine = self._engine
        ids, tools = engine.store.requests.waiting_ids(engine.name), engine.current().policy.tools
        with self._lock:
            known = {id: self._tools[id] for id in ids if id in self._tools}
            new = self._requests([id for id in ids if id not in known])
            known = self._tools = known | {request.id: request.tool for request in new}
        theirs = {tool: policy.quorum.includes(name) for tool, policy in tools.items()}
        return [
            id
            for id in ids
            if id in known
            and (theirs[known[id]] if known[id] in theirs else self._asked_of(id, name))
        ]

    def _asked_of(self, id: str, name: str) -> bool:
        """For a tool of another gateway under this policy's name, such as Claude Code's hook."""
        request = self._engine.approvals.find(id)
        return request is not None and request.quorum.includes(name)
