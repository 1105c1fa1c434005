"""User turns for tokens that may not start one, whose limits and rejections would last for good."""

from __future__ import annotations

import dataclasses
import threading

from gateway.core.identity import Identity
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import RuntimeSession
from gateway.store.tokens import Token

_TURN_SECONDS = 3600
_MOST_KNOWN = 10_000


class Turns:
    def __init__(self, engine: Runtime) -> None:
        self._runtime = engine
        self._ends: dict[str, float] = {}  # by root session; it only spares the store a look
        self._lock = threading.Lock()

    def end_if_due(self, token: Token, who: Identity) -> None:
        store = self._runtime.store
        if "turns" in token.may or (now := store.now()) < self._ends.get(who.root, 0):
            return
        name = store.keys.digest(f"turn {who.root}".encode())
        with store.transaction(name):
            known = store.calls.recall(name)
            ends = float(known.call.removeprefix("until ")) if known else 0
            if is_due := ends <= now:
                ends = now + _TURN_SECONDS
                store.calls.expect(name, f"until {ends}")
        if is_due and known:
            RuntimeSession(self._runtime, dataclasses.replace(who, session=who.root)).new_turn()
        with self._lock:
            self._ends[who.root] = ends
            if len(self._ends) > _MOST_KNOWN:
                del self._ends[next(iter(self._ends))]
