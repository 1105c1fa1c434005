"""The worker pool: the supervisor and the workers that serve tools with the same permissions."""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from gateway.base import threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.forks import on_fork
from gateway.base.running import NO_PATHS, SessionPaths
from gateway.sandbox import wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.folders import inodes_of, make_private_folder
from gateway.sandbox.semaphore import Semaphore
from gateway.sandbox.startup import GAVE_UP, DiedWhileLoading, NotReady, wait_until_ready
from gateway.sandbox.supervisor_client import SupervisorClient
from gateway.sandbox.worker_client import WorkerClient

_SPARES = 2
# In a burst, workers start in turn, so that each one is ready within the start timeout. This also
# bounds the spare workers that are left over when many callers give up at once.
_MAX_LOADING = 32
_MIN_START_TIMEOUT = 10.0
_MEMORY_CHECK_TIMEOUT = 2.0
_CLOSED = "the gateway was closed"
_DID_NOT_START = "its sandbox did not start"


@functools.cache
def _process_slots() -> Semaphore:
    """Return the limit on running fresh workers, which all pools of this process share.

    A worker needs three descriptors, so workers use at most three quarters of those allowed.
    """
    import resource  # Windows has no such module

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    slots = Semaphore(2**20 if limit == resource.RLIM_INFINITY else limit // 4)
    on_fork(slots, Semaphore.reset)
    return slots


class WorkerPool:
    """Lends workers to calls. Any number of threads and event loops may use one pool.

    The pool starts its processes when a call needs them, and then calls `on_start`. If `on_start`
    returns False, the next call tries it again. A worker serves one set of session paths for life.
    """

    def __init__(
        self, config: SandboxConfig, explainer: DenialExplainer, on_start: Callable[[], bool]
    ) -> None:
        self.config = config
        self.explainer = explainer
        self.brokered = True
        self.imported_values: dict[str, Any] = {}
        self._on_start = on_start
        self._warm = config.permissions.mode == "warm"
        self._start_timeout = _MIN_START_TIMEOUT
        self._closed = False
        self._reset()
        on_fork(self, WorkerPool._reset_after_fork)

    def _reset(self) -> None:
        # One tool's slow calls must leave some of the process's slots for other tools.
        size = self.config.permissions.workers if self._warm else _process_slots().size * 2 // 3
        self._slots = Semaphore(size)
        self._limits = [self._slots] if self._warm else [self._slots, _process_slots()]
        self._starting = Semaphore(1)  # held while the supervisor starts
        self._loading = Semaphore(_MAX_LOADING)
        self._lock = threading.RLock()  # a finalizer may close the pool on a thread that holds it
        self._supervisor: SupervisorClient | None = None  # the one that new workers come from
        self._supervisors: list[SupervisorClient] = []  # all that have not been stopped
        self._start_is_unreported = False
        self._idle: list[WorkerClient] = []  # the one that was used last is at the end
        self._lent: set[WorkerClient] = set()
        self._must_keep_memory = False  # `reap` found changed memory, and no call has run since
        self.last_used = time.monotonic()
        # Why a warm worker ended, until the result of a call with its paths has reported that.
        self.lost_memory: dict[SessionPaths, str] = {}

    def _reset_after_fork(self) -> None:
        lost = self.paths_with_memory()
        self._reset()
        self.lost_memory = dict.fromkeys(lost, "the host process was forked")

    @property
    def is_running(self) -> bool:
        return bool(self._supervisors)

    @property
    def has_memory(self) -> bool:
        """Whether a warm worker may hold variables from earlier calls."""
        return self._warm and bool(self._slots.in_use or any(idle.calls for idle in self._idle))

    def paths_with_memory(self) -> set[SessionPaths]:
        workers = (*self._lent, *(idle for idle in self._idle[:] if idle.calls))
        return {worker.paths for worker in workers} if self._warm else set()

    def test_load(self, timeout: float) -> None:
        """Load the tools in a real worker, and block until that is done. Raises NotReady."""
        began = time.monotonic()
        self._start_timeout = timeout
        worker, _ = run_blocking(self.acquire(began + timeout, Caller()))
        self._start_timeout = max(_MIN_START_TIMEOUT, 5 * (time.monotonic() - began))
        self.release(worker, reusable=self._warm)

    async def acquire(
        self, deadline: float, caller: Caller, paths: SessionPaths = NO_PATHS
    ) -> tuple[WorkerClient, float]:
        """Return a ready worker, and the seconds that starting it took. Raises NotReady.

        The wait for a free slot counts against `deadline`, but the time to start a worker does not.
        """
        held: list[Semaphore] = []
        try:
            for limit in self._limits:
                if await limit.acquire(deadline, caller):
                    held.append(limit)
                self._check_still_wanted(deadline, caller)
            began = time.monotonic()
            for path in paths.write:
                make_private_folder(path)
            worker = await self._idle_worker(paths, caller)
            worker = worker or await self._new_worker(deadline, caller, paths)
            self._lent.add(worker)
        except BaseException as error:
            self._release_slots(held)
            if isinstance(error, OSError):
                raise NotReady(f"{_DID_NOT_START} ({error})") from None
            raise
        return worker, time.monotonic() - began

    def release(self, worker: WorkerClient, *, reusable: bool, why: str = "") -> None:
        """Take a worker back. If it is not reusable, `why` explains the loss of its memory."""
        with self._lock:
            self._lent.discard(worker)
            if reusable and not self._closed:
                worker.reset()
                self._idle.append(worker)
                if len(self._idle) > max(self._slots.size, self.config.idle_workers):
                    self._discard(self._idle.pop(0), "other sessions needed workers")
            else:
                self._discard(worker, why)
        if not self._warm and (supervisor := self._supervisor):
            supervisor.request_workers(_SPARES)
        self._release_slots(self._limits)

    def _check_still_wanted(self, deadline: float, caller: Caller) -> None:
        if self._closed:
            raise NotReady(_CLOSED)
        if caller.cancelled:
            raise NotReady(GAVE_UP)
        if time.monotonic() >= deadline:
            raise NotReady("its deadline passed before a worker was free")

    def _release_slots(self, held: list[Semaphore]) -> None:
        self.last_used = time.monotonic()
        for limit in held:
            limit.release()
        if self._start_is_unreported:
            self._start_is_unreported = not self._on_start()
        if len(self._supervisors) > 1:
            self._stop_replaced_supervisors()

    def _stop_replaced_supervisors(self) -> None:
        """A supervisor that has been replaced may still have calls, until the pool is idle."""
        with self._lock:
            idle = not self._slots.in_use
            replaced = [
                old
                for old in self._supervisors
                if idle and old is not self._supervisor and not old.stopping
            ]
        if replaced:
            for old in replaced:
                old.ask_to_stop()
            threads.start_or_run(functools.partial(self._stop, replaced), lambda *_: None)

    def _discard(self, worker: WorkerClient, why: str) -> None:
        worker.kill()
        worker.close()
        if self._warm and worker.calls:
            self.lost_memory[worker.paths] = why

    async def _idle_worker(self, paths: SessionPaths, caller: Caller) -> WorkerClient | None:
        with self._lock:
            self._must_keep_memory = False
            worker = next((idle for idle in reversed(self._idle) if idle.paths == paths), None)
            if worker is None:
                return None
            self._idle.remove(worker)
        is_gone = worker.is_gone()
        if not is_gone and worker.inodes == inodes_of((*paths.read, *paths.write)):
            return worker
        try:
            await worker.end(caller)
        finally:
            self._discard(worker, worker.cause_of_death() if is_gone else "its folder was replaced")
        return None

    async def _new_worker(
        self, deadline: float, caller: Caller, paths: SessionPaths
    ) -> WorkerClient:
        if not await self._loading.acquire(deadline + self._start_timeout, caller):
            raise NotReady(GAVE_UP if caller.cancelled else "too many workers were starting")
        try:
            return await self._load_worker(time.monotonic() + self._start_timeout, caller, paths)
        finally:
            self._loading.release()

    async def _load_worker(
        self, deadline: float, caller: Caller, paths: SessionPaths
    ) -> WorkerClient:
        # A spare worker or its supervisor may have died. No tool has run yet, so a retry is safe.
        failure = NotReady(_DID_NOT_START)
        for _ in range(_SPARES + 2):
            supervisor = await self._running_supervisor(deadline, caller)
            worker = await supervisor.take_worker(deadline, caller)
            if worker is None:
                if supervisor.alive:
                    break
                continue
            if self.config.permissions.templates:
                worker.confine_to(paths, inodes_of((*paths.read, *paths.write)))
            try:
                self._note_values(await wait_until_ready(worker, deadline, caller))
            except DiedWhileLoading as error:
                failure = error
                if worker.status is None or not supervisor.is_running():
                    supervisor.alive = False
            else:
                return worker
        raise NotReady(GAVE_UP) if caller.cancelled else failure

    def _note_values(self, report: dict[str, Any]) -> None:
        if isinstance(values := report.get("values"), dict):
            self.imported_values = values

    def _granted_inodes(self) -> list[int | None]:
        """A granted file that was replaced needs a new supervisor, unless memory would be lost."""
        permissions = self.config.permissions
        roots = (template.root for template in permissions.templates)
        return inodes_of(roots if self._warm else permissions.named_paths)

    def _usable_supervisor(self) -> SupervisorClient | None:
        current = self._supervisor
        usable = current and current.alive and current.granted_inodes == self._granted_inodes()
        return current if usable else None

    async def _running_supervisor(self, deadline: float, caller: Caller) -> SupervisorClient:
        """Return the supervisor. If there is none, one caller starts it and the others wait."""
        if supervisor := self._usable_supervisor():
            return supervisor
        if not await self._starting.acquire(deadline, caller):
            raise NotReady(GAVE_UP if caller.cancelled else "its sandbox was still starting")
        if supervisor := self._usable_supervisor():
            self._starting.release()
            return supervisor

        def start(blocking: Caller) -> SupervisorClient:
            try:
                return run_blocking(self._start_supervisor(deadline, blocking))
            finally:
                self._starting.release()

        return await caller.offload_blocking(start)

    async def _start_supervisor(self, deadline: float, caller: Caller) -> SupervisorClient:
        self._supervisor = None
        self._check_still_wanted(deadline, caller)
        supervisor = SupervisorClient(self.config, self.explainer, self._granted_inodes())
        with self._lock:
            self._supervisors.append(supervisor)
        try:
            if self._closed:  # `close` ran too early to see this supervisor
                raise NotReady(_CLOSED)
            fork_server = await supervisor.take_worker(deadline, caller)
            if fork_server is None:
                raise NotReady(GAVE_UP if caller.cancelled else _DID_NOT_START)
            report = await wait_until_ready(fork_server, deadline, caller, is_fork_server=True)
            supervisor.keep_open(fork_server)
        except BaseException:
            self._stop([supervisor])
            raise
        self.brokered = fork_server.brokered
        self._note_values(report)
        if report.get("forkable") is False and not self.config.import_in_worker:
            self.config = dataclasses.replace(self.config, import_in_worker=True)
            self._stop([supervisor])
            return await self._start_supervisor(deadline, caller)
        self._supervisor = supervisor
        self._start_is_unreported = not self._on_start()
        return supervisor

    def reap(self, *, keep_memory: bool) -> bool:
        """End the pool's processes if no call is running. Returns whether they were ended.

        With `keep_memory`, the processes stay if a warm worker has state that would be lost.
        """
        # Calls wait meanwhile, so that none starts a second copy of a warm worker's memory.
        if (keep_memory and self._must_keep_memory) or not self._slots.acquire_all():
            return False
        try:
            with self._lock:
                idle, self._idle = self._idle, []
            if keep_memory and not all(map(_has_nothing_to_lose, idle)):
                self._idle, self._must_keep_memory = idle, True
                return False
            for worker in idle:
                run_blocking(worker.end(Caller()))
                self._discard(worker, "it had been idle")
            self._supervisor, supervisors = None, self._supervisors[:]
        finally:
            self._slots.release(self._slots.size)
        self._stop(supervisors)
        return True

    def begin_close(self) -> None:
        """Refuse new calls, and tell the supervisors to end every process. Does not wait."""
        self._closed = True
        for supervisor in self._supervisors[:]:
            supervisor.ask_to_stop()

    def close(self) -> None:
        """End every process, and wait until all are gone.

        A call that is running ends as crashed, and closes its own worker's descriptors.
        """
        self.begin_close()
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.close()
        self._stop(self._supervisors[:])

    def _stop(self, supervisors: list[SupervisorClient]) -> None:
        for supervisor in supervisors:
            supervisor.stop()
        with self._lock:
            self._supervisors = [other for other in self._supervisors if other not in supervisors]


def _has_nothing_to_lose(worker: WorkerClient) -> bool:
    """Return whether a new worker could replace this idle one without any loss of state."""
    if not worker.calls or worker.is_gone() or not worker.send(wire.frame(wire.IS_UNCHANGED)):
        return True
    kind, body = run_blocking(worker.receive(time.monotonic() + _MEMORY_CHECK_TIMEOUT, Caller()))
    return kind == wire.IS_UNCHANGED and bool(body) and not worker.forked
