"""One reply of a model, whose calls a framework makes one by one and from any thread."""

from __future__ import annotations

import threading
import time

from gateway.base.caller import Caller
from gateway.core.types import Result
from gateway.runtime.life import CallLife
from gateway.runtime.messages import Turn
from gateway.runtime.session import RuntimeSession
from gateway.runtime.turns import TurnLife

# The framework may never make a call, as when another of its layers has answered it.
_LONGEST_GAP = 1.0


class Step:
    def __init__(self, session: RuntimeSession, turn: Turn) -> None:
        self.life = TurnLife(session.runtime, session.identity, Caller(), None)
        self.life.open(turn)
        self.unused_ids = {call.id for call in turn.calls}
        self.ids = frozenset(self.unused_ids)
        tools = session.runtime.policy.by_any_name
        self._is_read = {
            c.id: tools[c.name].effect == "read" for c in turn.calls if c.name in tools
        }
        self._awaited = set(self._is_read)
        self._running: list[str] = []
        self._ended: list[tuple[CallLife, Result]] = []
        self._counted = False
        self._changed = threading.Condition()

    def enter(self, id: str, caller: Caller) -> None:
        """Wait for the calls before this one, unless both are reads. `leave` must follow."""
        ids = list(self._is_read)
        earlier = ids[: ids.index(id)] if id in ids else []
        ahead = {other for other in earlier if not (self._is_read[id] and self._is_read[other])}
        with self._changed:
            self._awaited.discard(id)
            self._running.append(id)
            patience = time.monotonic() + _LONGEST_GAP
            while not caller.cancelled:
                if ahead.intersection(self._running):
                    patience = time.monotonic() + _LONGEST_GAP
                elif not ahead & self._awaited or time.monotonic() > patience:
                    self._awaited -= ahead
                    break
                self._changed.wait(0.05)

    def leave(self, id: str) -> None:
        with self._changed:
            if id in self._running:
                self._running.remove(id)
            self._awaited.discard(id)
            self._changed.notify_all()

    def ended(self, life: CallLife, result: Result) -> None:
        with self._changed:
            if not self._counted:
                self._ended.append((life, result))

    def count(self) -> None:
        """Towards the limits: once, and not while a call runs, as a sub-agent's does."""
        with self._changed:
            if self._counted or self._running:
                return
            self._counted, ended, self._ended = True, self._ended, []
        self.life.close([life for life, _ in ended], [result for _, result in ended])
