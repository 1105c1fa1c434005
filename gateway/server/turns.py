"""User turns for tokens that may not start one, whose limits and rejections would last for good."""

from __future__ import annotations

import dataclasses
import threading

from gateway.pipeline.conversation import Conversation
from gateway.pipeline.engine import Engine
from gateway.policy.values import Identity
from gateway.store.tokens import Token

_TURN_SECONDS = 3600
_MOST_KNOWN = 10_000


class Turns:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ends: dict[str, float] = {}  # by root session; it only spares the store a look
        self._lock = threading.Lock()

    def end_if_due(self, token: Token, who: Identity) -> None:
        store = self._engine.store
        if "turns" in token.may or (now := store.now()) < self._ends.get(who.root, 0):
            return
        name = store.keys.digest(f"turn {who.root}".encode())
        with store.transaction(name):
            known = store.effects.recall(name)
            ends = float(known.call.removeprefix("until ")) if known else 0
            if is_due := ends <= now:
                ends = now + _TURN_SECONDS
                store.effects.expect(name, f"until {ends}")
        if is_due and known:
            Conversation(self._engine, dataclasses.replace(who, session=who.root)).new_turn()
        with self._lock:
            self._ends[who.root] = ends
            if len(self._ends) > _MOST_KNOWN:
                del self._ends[next(iter(self._ends))]
