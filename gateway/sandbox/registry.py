"""The pools and programs of one sandbox, and the thread that ends idle pools' processes."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from gateway.base import diagnostics
from gateway.base.errors import SandboxError
from gateway.base.forks import on_fork
from gateway.sandbox.backend import Backend
from gateway.sandbox.config import Settings
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.program import Program
from gateway.sandbox.runner import SandboxRunner
from gateway.sandbox.snapshot import Snapshot
from gateway.sandbox.staleness import HostVariables
from gateway.sandbox.variables import Binding

_REAPER_JOIN_TIMEOUT = 5.0


@dataclass(eq=False)
class PoolEntry:
    """A pool, and the tools that it was created for. Each list has one item for each tool."""

    tools: Sequence[ConfinedTool]
    backend: Backend
    snapshot: Snapshot
    pool: WorkerPool
    host_variables: list[HostVariables]
    imported_differently: list[list[Binding]] = field(default_factory=list)
    runners: weakref.WeakSet[SandboxRunner] = field(default_factory=weakref.WeakSet)

    @property
    def permissions(self) -> SandboxPermissions:
        return self.tools[0].permissions

    def serves(self, tools: Sequence[ConfinedTool]) -> bool:
        """Return whether the pool can be kept for these tools, which have its permissions."""
        handlers = {tool.name: tool.handler for tool in self.tools}
        if any(handlers.get(tool.name) != tool.handler for tool in tools):
            return False
        # If the host's variables have changed, a new pool is better, unless memory would be lost.
        return self.pool.has_memory or not any(map(HostVariables.changed, self.host_variables))


class PoolRegistry:
    """The registry has no reference to its Sandbox, so that a dropped Sandbox is collected."""

    def __init__(self, settings: Settings) -> None:
        self.entries: list[PoolEntry] = []
        self._closed = False
        self._settings = settings
        self._reset()
        on_fork(self, PoolRegistry._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()  # held while `entries` is replaced
        self._programs: list[Program] = []
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a finalizer
        self._reaper: threading.Thread | None = None
        self._start_lock = threading.Lock()

    def check_open(self) -> None:
        if self._closed:
            raise SandboxError("The sandbox has been closed.")

    def add_pools(self, entries: Sequence[PoolEntry]) -> None:
        self.entries = [*self.entries, *entries]
        self.check_open()  # `close` may have run too early to see these pools

    def add_program(self, program: Program) -> None:
        with self._start_lock:
            self._programs = [program, *(other for other in self._programs if other.is_running)]
        if self._closed:
            program.end()
        self.check_open()

    def wake_reaper(self) -> bool:
        """Have the reaper thread look at the pools. Returns False if it could not be started."""
        with self._start_lock:
            if self._reaper is None:
                reaper = threading.Thread(
                    target=self._reap_until_closed, name="gateway-sandbox-reaper", daemon=True
                )
                try:
                    reaper.start()
                except RuntimeError as error:
                    diagnostics.warning(
                        "sandbox_reaper_not_started",
                        "The thread that ends idle sandbox processes did not start ({error}). "
                        "The next call tries again.",
                        error=error,
                    )
                    return False
                self._reaper = reaper
        self._wake.put(None)
        return True

    def _reap_until_closed(self) -> None:
        self._reaper = threading.current_thread()
        interval = min(self._settings.idle_fresh, self._settings.idle_warm) / 4
        while not self._closed:
            with contextlib.suppress(Empty):
                self._wake.get(timeout=interval)
            self._reap()
        self._end_everything()

    def _reap(self) -> None:
        settings = self._settings
        running = [entry for entry in self.entries if entry.pool.is_running]
        surplus = len(running) - settings.idle_pools
        for entry in sorted(running, key=lambda entry: entry.pool.last_used):
            pool = entry.pool
            idle_limit = settings.idle_warm if pool.has_memory else settings.idle_fresh
            expired = time.monotonic() - pool.last_used > idle_limit
            if not self._closed and (expired or (surplus > 0 and not pool.has_memory)):
                surplus -= pool.reap(keep_memory=bool(entry.runners))
        if self.lock.acquire(blocking=False):
            self.entries = [e for e in self.entries if e.runners or e.pool.is_running]
            self.lock.release()

    def close(self) -> None:
        self._closed = True
        for entry in self.entries:
            entry.pool.begin_close()
        self._wake.put(None)
        # A finalizer may interrupt the reaper in the middle of its work. The processes are
        # already ending, and the reaper waits for them when it leaves its loop.
        if self._reaper is not threading.current_thread():
            self._end_everything()
            if self._reaper:
                self._reaper.join(_REAPER_JOIN_TIMEOUT)

    def _end_everything(self) -> None:
        for entry in self.entries:
            entry.pool.close()
        for program in self._programs:
            program.end()
