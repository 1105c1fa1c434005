"""The bound on calls that wait for a person, so that one agent can't bury the approvers."""

from __future__ import annotations

from typing import Any

from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession
from gateway.server.refusal import Refused

_OPEN = (
    "SELECT count(*) FROM requests WHERE sealed IS NOT NULL AND state = 'open' "
    "AND policy = ? AND expires > ? AND substr(session, 1, ?) = ?"
)


class Backlog:
    """Counted only after a call has had to wait, so that other calls pay nothing for it.

    Calls that are under way at that moment may take a token past its bound.
    """

    def __init__(self, engine: Runtime, most: int) -> None:
        self._runtime, self._most = engine, most
        self._full: set[str] = set()

    def count(self, token_id: str = "") -> int:
        """Of one token, or of the whole policy."""
        store = self._runtime.store
        parameters = (self._runtime.name, store.now(), len(token_id), token_id)
        return int(store.database.rows(_OPEN, parameters)[0][0])

    def recount(self, token_id: str) -> bool:
        full = self.count(token_id) >= self._most
        (self._full.add if full else self._full.discard)(token_id)
        return full

    def check(self, token_id: str, conversation: RuntimeSession, tool: Any, args: Any) -> None:
        if token_id not in self._full or conversation.check(tool, args).verdict != "ask":
            return
        if self.recount(token_id):
            message = f"{self._most:,} of this token's calls wait for a person, which is the limit."
            raise Refused(429, "queue_full", message, retry_after=10)
