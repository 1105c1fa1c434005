"""Applies a policy's `retention` about once an hour, on a thread of its own."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable
from functools import partial

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.policy.model import Retention
from gateway.store import Store, background, retention
from gateway.store.schema import SET_META

INTERVAL = 3600.0

_PAUSE = 0.002  # between batches, to let a waiting writer in
_CLOSING_SECONDS = 2.0
_NOTHING = Retention()


class _Stopped(Exception):
    """The gateway is closing."""


class RetentionJob:
    """It has a thread only if the policy sets a limit."""

    _is_started: bool

    def __init__(self, store: Store, policy: str) -> None:
        self._store, self._policy, self._limits = store, policy, _NOTHING
        self._reset()
        on_fork(self, RetentionJob._reset)

    def follow(self, limits: Retention) -> None:
        """Put these limits in force."""
        self._store.log.set_retention(self._policy, limits.log)
        self._limits = limits
        if limits != _NOTHING and not self._is_started:
            self._is_started = True
            # The context carries a test's clock.
            background.start(
                "gateway-retention", partial(contextvars.copy_context().run, self._run)
            )

    def close(self) -> None:
        self._closing.set()
        if self._working.acquire(timeout=_CLOSING_SECONDS):
            self._working.release()

    def _reset(self) -> None:
        self._is_started, self._closing, self._working = False, threading.Event(), threading.Lock()

    def _run(self) -> None:
        with contextlib.suppress(_Stopped):
            while True:
                try:
                    with self._working:
                        self._pause()
                        self._apply_if_due()
                except StoreError as error:
                    self._pause()  # a store that has been closed needs no warning
                    message = "`retention` was not applied, and will be tried again. {error}"
                    diagnostics.warning("retention_failed", message, error=error)
                self._pause(INTERVAL / 12)

    def _apply_if_due(self) -> None:
        """The store says when the limits were last applied, since many gateways may share it."""
        store, name = self._store, f"retention applied {self._policy}"
        last = store.database.rows("SELECT value FROM meta WHERE name = ?", (name,))
        if not last or abs(store.true_time() - float(last[0][0])) >= INTERVAL:
            apply(store, self._policy, self._limits, store.expiry_time(), self._pause)
            with store.transaction():
                store.database.change(SET_META, (name, str(store.true_time())))

    def _pause(self, seconds: float = _PAUSE) -> None:
        if self._closing.wait(seconds):
            raise _Stopped


def apply(
    store: Store, policy: str, limits: Retention, now: float, pause: Callable[[], object]
) -> None:
    """Delete what is older than the limits. `pause` is called between batches, and may raise."""
    with store.database.aside() as database:
        steps = []
        if limits.results:
            steps.append(retention.expire_results(database, now - limits.results, policy))
        if limits.replay_keys:
            steps.append(retention.expire_calls(database, now - limits.replay_keys, policy))
        if limits.sessions:
            before = now - limits.sessions
            steps.append(retention.expire_sessions(database, store.keys, before, policy))
        for step in steps:
            for _ in step:
                pause()
    if limits.log:
        from gateway.audit.prune import prune_expired

        prune_expired(store, policy, now, lambda *_: pause())
