"""The processes that serve tools with the same grants."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from gateway.base.caller import Caller
from gateway.sandbox import wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.startup import DiedWhileLoading, NotReady, await_ready
from gateway.sandbox.supervisor_client import SupervisorClient
from gateway.sandbox.worker_client import WorkerClient

_SPARES = 2
_SLICE = 0.05
_MIN_START_ALLOWANCE = 10.0
_SETTLED_PATIENCE = 2.0


class WorkerPool:
    def __init__(
        self, config: SandboxConfig, explainer: DenialExplainer, on_start: Callable[[], None]
    ) -> None:
        self.config = config
        self.explainer = explainer
        self.brokered = True
        self.imported_values: dict[str, Any] = {}
        self._on_start = on_start
        self._warm = config.permissions.mode == "warm"
        self._start_allowance = _MIN_START_ALLOWANCE
        self._closed = False
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._starting = threading.Lock()
        self._supervisor: SupervisorClient | None = None
        self._fork_server: WorkerClient | None = None
        self._granted_inodes: list[Any] = []
        self._superseded: list[SupervisorClient] = []
        self._idle: list[WorkerClient] = []
        self._busy = 0
        self._holds_memory = False  # found unfit for reaping, and not used since
        self.last_used = time.monotonic()
        self.lost_memory = ""  # why a warm worker went, until a call has said so

    @property
    def is_running(self) -> bool:
        return self._supervisor is not None

    @property
    def has_memory(self) -> bool:
        return bool(self._warm and (self._busy or any(worker.calls for worker in self._idle)))

    def test_load(self, timeout: float) -> None:
        """Load the tools in a real worker. Raises NotReady."""
        began = time.monotonic()
        self._start_allowance = timeout
        try:
            worker, _ = self.acquire(began + timeout, Caller())
        except BaseException:
            self.stop()
            raise
        self._start_allowance = max(_MIN_START_ALLOWANCE, 5 * (time.monotonic() - began))
        self.release(worker, reusable=self._warm)

    def acquire(self, deadline: float, caller: Caller) -> tuple[WorkerClient, float]:
        """A ready worker, and the seconds spent starting it, which are not the tool's to pay."""
        worker = self._take_place(deadline, caller)
        began = time.monotonic()
        try:
            if worker and worker.is_gone():
                worker.end()
                self._discard(worker, worker.cause_of_death())
                worker = None
            if worker is None:
                worker = self._new_worker(began + self._start_allowance, caller)
        except BaseException:
            if worker:
                self._discard(worker, "it was interrupted")
            self._leave_place(None)
            raise
        return worker, time.monotonic() - began

    def release(self, worker: WorkerClient, *, reusable: bool, why: str = "") -> None:
        if reusable and not self._closed:
            worker.reset()
            self._leave_place(worker)
            return
        self._discard(worker, why)
        self._leave_place(None)
        if not self._warm and (supervisor := self._supervisor):
            supervisor.stock(_SPARES)

    def _discard(self, worker: WorkerClient, why: str) -> None:
        worker.kill()
        worker.close()
        if self._warm and worker.calls:
            self.lost_memory = why

    def _take_place(self, deadline: float, caller: Caller) -> WorkerClient | None:
        with self._changed:
            while True:
                if self._closed:
                    raise NotReady("the gateway was closed")
                if caller.cancelled:
                    raise NotReady("the caller gave up before it started")
                if (left := deadline - time.monotonic()) <= 0:
                    raise NotReady("its deadline passed before a worker was free")
                if not self._warm or self._busy < self.config.permissions.workers:
                    self._busy += 1
                    self._holds_memory = False
                    return self._idle.pop() if self._idle else None
                self._changed.wait(min(left, _SLICE))

    def _leave_place(self, worker: WorkerClient | None) -> None:
        with self._changed:
            self._busy -= 1
            self.last_used = time.monotonic()
            if worker:
                self._idle.append(worker)
            if self._warm:
                self._changed.notify()
            finished = self._superseded if not self._busy else []
            if finished:
                self._superseded = []
        for supervisor in finished:
            supervisor.stop()

    def _new_worker(self, deadline: float, caller: Caller) -> WorkerClient:
        # Spares can die while they wait, and so can their supervisor. No tool has begun yet.
        failure: NotReady = NotReady("its sandbox did not start")
        for _ in range(_SPARES + 2):
            supervisor = self._running_supervisor(deadline, caller)
            worker = supervisor.take(deadline, caller)
            if worker is None:
                if supervisor.alive:
                    break
                continue
            try:
                report = await_ready(worker, deadline, caller)
            except DiedWhileLoading as error:
                failure = error
                supervisor.alive = supervisor.is_running() and worker.status is not None
                continue
            if not worker.is_gone():
                self._note_values(report)
                return worker
            worker.close()
        raise failure

    def _note_values(self, report: dict[str, Any]) -> None:
        if isinstance(values := report.get("values"), dict):
            self.imported_values = values

    def _inodes(self) -> list[Any]:
        """A rule holds for a file, not a name: one that is saved anew needs a new rule."""
        if self._warm:
            return []
        found: list[Any] = []
        for path in (*self.config.permissions.read, *self.config.permissions.write):
            try:
                found.append(os.stat(path).st_ino)
            except OSError:
                found.append(None)
        return found

    def _running_supervisor(self, deadline: float, caller: Caller) -> SupervisorClient:
        while not self._starting.acquire(timeout=_SLICE):
            if caller.cancelled or time.monotonic() > deadline:
                raise NotReady("its sandbox was still starting")
        try:
            inodes = self._inodes()
            if self._supervisor and self._supervisor.alive and inodes == self._granted_inodes:
                return self._supervisor
            self._retire_supervisor()
            if self._closed:
                raise NotReady("the gateway was closed")
            self._granted_inodes = inodes
            supervisor = self._start(deadline, caller)
        finally:
            self._starting.release()
        self._on_start()
        return supervisor

    def _retire_supervisor(self) -> None:
        """Other calls may still be running on it."""
        with self._changed:
            supervisor, self._supervisor = self._supervisor, None
            if supervisor:
                self._superseded.append(supervisor)
            if self._fork_server:
                self._fork_server.close()

    def _start(self, deadline: float, caller: Caller) -> SupervisorClient:
        try:
            supervisor = SupervisorClient(self.config, self.explainer)
        except OSError as error:
            raise NotReady(f"its sandbox did not start ({error})") from None
        try:
            fork_server = supervisor.take(deadline, caller)
            if fork_server is None:
                raise NotReady("its sandbox did not start")
            report = await_ready(fork_server, deadline, caller)
        except BaseException:
            supervisor.stop()
            raise
        self.brokered = fork_server.brokered
        self._note_values(report)
        with self._changed:
            self._supervisor, self._fork_server = supervisor, fork_server
        if self._closed:
            self.stop()
        if report.get("forkable") is False and not self.config.import_in_worker:
            self.config = dataclasses.replace(self.config, import_in_worker=True)
            self._retire_supervisor()
            return self._start(deadline, caller)
        return supervisor

    def reap(self, *, keep_memory: bool) -> bool:
        """End its processes if no call is running. A later call starts them again."""
        with self._changed:
            if self._busy or (keep_memory and self._holds_memory):
                return False
            # Calls wait for a place meanwhile, so that none starts a second copy of the memory.
            places = self.config.permissions.workers if self._warm else 0
            self._busy += places
            idle, self._idle = self._idle, []
            supervisor, fork_server = self._supervisor, self._fork_server
            if not self._warm:
                self._supervisor = self._fork_server = None
        reaped = not keep_memory or all(map(_is_unchanged, idle))
        if reaped:
            if self._warm:
                self._supervisor = self._fork_server = None
            for worker in idle:
                self._discard(worker, "it had been idle")
            if fork_server:
                fork_server.close()
        with self._changed:
            self._busy -= places
            if not reaped:
                self._idle = idle
                self._holds_memory = True
            self._changed.notify_all()
        if reaped and supervisor:
            supervisor.stop()
        return reaped

    def ask_to_close(self) -> None:
        self._closed = True
        if supervisor := self._supervisor:
            supervisor.ask_to_stop()

    def stop(self) -> None:
        self._retire_supervisor()
        with self._changed:
            idle, self._idle = self._idle, []
            supervisors, self._superseded = self._superseded, []
        for worker in idle:
            worker.close()
        for supervisor in supervisors:
            supervisor.stop()

    def reset_after_fork(self) -> None:
        """In a fork of the host, which starts processes of its own when it needs them."""
        had_memory = self.has_memory
        for supervisor in filter(None, (self._supervisor, *self._superseded)):
            supervisor.reset_after_fork()
        self._begin_empty()
        if had_memory:
            self.lost_memory = "the host process was forked"


def _is_unchanged(worker: WorkerClient) -> bool:
    if not worker.calls or worker.is_gone() or not worker.send(wire.frame(wire.IS_UNCHANGED)):
        return True
    kind, body = worker.wait(time.monotonic() + _SETTLED_PATIENCE, Caller())
    return kind == wire.IS_UNCHANGED and bool(body) and not worker.forked
