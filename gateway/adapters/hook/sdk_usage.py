"""Model usage under the Agent SDK, read from the transcript that it mirrors to a session store."""

from __future__ import annotations

import threading
from collections import Counter
from decimal import Decimal
from functools import partial
from typing import Any

from claude_agent_sdk import SessionStore

from gateway.adapters import anthropic_messages
from gateway.adapters.prices import PriceList, UnknownPrice
from gateway.adapters.wire import Json, digest, member, text_of
from gateway.base.caller import async_caller
from gateway.runtime.messages import ModelUse
from gateway.runtime.session import RuntimeSession


class UsageMirror:
    """A session store that charges each reply, and passes it on to the user's own store."""

    def __init__(self, session: RuntimeSession, inner: Any) -> None:
        self._session, self._models, self._inner = session, session.models, inner
        self._charged: dict[str, ModelUse] = {}
        self._unpriced: str | None = None
        self._lock = threading.Lock()

    async def append(self, key: Any, entries: list[Any]) -> None:
        replies = [member(e, "message") for e in entries if e.get("type") == "assistant"]
        with async_caller() as caller:
            for reply in replies:
                await self._session.runtime.store.offload(caller, partial(self._charge, reply))
        if self._inner is not None:
            await self._inner.append(key, entries)

    async def load(self, key: Any) -> Any:
        return None if self._inner is None else await self._inner.load(key)

    def __getattr__(self, name: str) -> Any:
        # The SDK probes for optional methods, and takes the protocol's own to mean "absent".
        if name.startswith("_") or getattr(type(self._inner), name, None) is getattr(
            SessionStore, name, NotImplemented
        ):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def exhausted(self) -> str | None:
        """Say why no further model request may be sent, if so."""
        left = self._models.left()
        if left is not None and self._unpriced:
            return str(UnknownPrice(self._unpriced))
        return "The budget for model usage is used up." if left is not None and left <= 0 else None

    def _charge(self, reply: Json) -> None:
        """A reply is written once for each of its blocks, and its usage may grow on the way."""
        id, parts = text_of(reply.get("id")), anthropic_messages.usage(reply)
        whole = PriceList(self._models.prices).use(reply, parts, id)
        with self._lock:
            before = self._charged.get(id) or ModelUse(whole.model, id, Decimal(0))
            tokens = Counter(whole.tokens) - Counter(before.tokens)
            if not tokens:
                return
            if whole.cost is None:
                self._unpriced = whole.model
            cost = whole.cost and max(whole.cost - (before.cost or 0), Decimal(0))
            mark = digest(
                id, sorted(whole.tokens.items()), *self._session.identity.user_fields().items()
            )
            self._models.charge(ModelUse(whole.model, mark, cost, dict(tokens)))
            self._charged[id] = whole
