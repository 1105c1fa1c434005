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
from gateway.sandbox.handle import Handle
from gateway.sandbox.loading import Died, NotReady, await_ready
from gateway.sandbox.plan import Plan
from gateway.sandbox.refusals import PathJudge
from gateway.sandbox.station import Station

_SPARES = 2
_SLICE = 0.05
_MIN_START_ALLOWANCE = 10.0
_SETTLED_PATIENCE = 2.0


class Group:
    def __init__(self, plan: Plan, judge: PathJudge, on_start: Callable[[], None]) -> None:
        self.plan = plan
        self.judge = judge
        self.brokered = True
        self.imported_values: dict[str, Any] = {}
        self._on_start = on_start
        self._warm = plan.grants.mode == "warm"
        self._start_allowance = _MIN_START_ALLOWANCE
        self._closed = False
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._starting = threading.Lock()
        self._station: Station | None = None
        self._template: Handle | None = None
        self._granted_inodes: list[Any] = []
        self._superseded: list[Station] = []
        self._idle: list[Handle] = []
        self._busy = 0
        self._holds_memory = False  # found unfit for reaping, and not used since
        self.last_used = time.monotonic()
        self.lost_memory = ""  # why a warm worker went, until a call has said so

    @property
    def is_running(self) -> bool:
        return self._station is not None

    @property
    def has_memory(self) -> bool:
        return bool(self._warm and (self._busy or any(handle.calls for handle in self._idle)))

    def try_out(self, timeout: float) -> None:
        """Load the tools in a real worker. Raises NotReady."""
        began = time.monotonic()
        self._start_allowance = timeout
        try:
            handle, _ = self.acquire(began + timeout, Caller())
        except BaseException:
            self.stop()
            raise
        self._start_allowance = max(_MIN_START_ALLOWANCE, 5 * (time.monotonic() - began))
        self.release(handle, reusable=self._warm)

    def acquire(self, deadline: float, caller: Caller) -> tuple[Handle, float]:
        """A ready worker, and the seconds spent starting it, which are not the tool's to pay."""
        handle = self._take_place(deadline, caller)
        began = time.monotonic()
        try:
            if handle and handle.is_gone():
                handle.end()
                self._discard(handle, handle.cause_of_death())
                handle = None
            if handle is None:
                handle = self._new_worker(began + self._start_allowance, caller)
        except BaseException:
            if handle:
                self._discard(handle, "it was interrupted")
            self._leave_place(None)
            raise
        return handle, time.monotonic() - began

    def release(self, handle: Handle, *, reusable: bool, why: str = "") -> None:
        if reusable and not self._closed:
            handle.reset()
            self._leave_place(handle)
            return
        self._discard(handle, why)
        self._leave_place(None)
        if not self._warm and (station := self._station):
            station.stock(_SPARES)

    def _discard(self, handle: Handle, why: str) -> None:
        handle.kill()
        handle.close()
        if self._warm and handle.calls:
            self.lost_memory = why

    def _take_place(self, deadline: float, caller: Caller) -> Handle | None:
        with self._changed:
            while True:
                if self._closed:
                    raise NotReady("the gateway was closed")
                if caller.cancelled:
                    raise NotReady("the caller gave up before it started")
                if (left := deadline - time.monotonic()) <= 0:
                    raise NotReady("its deadline passed before a worker was free")
                if not self._warm or self._busy < self.plan.grants.workers:
                    self._busy += 1
                    self._holds_memory = False
                    return self._idle.pop() if self._idle else None
                self._changed.wait(min(left, _SLICE))

    def _leave_place(self, handle: Handle | None) -> None:
        with self._changed:
            self._busy -= 1
            self.last_used = time.monotonic()
            if handle:
                self._idle.append(handle)
            if self._warm:
                self._changed.notify()
            finished = self._superseded if not self._busy else []
            if finished:
                self._superseded = []
        for station in finished:
            station.stop()

    def _new_worker(self, deadline: float, caller: Caller) -> Handle:
        # Spares can die while they wait, and so can their keeper. No tool has begun yet.
        failure: NotReady = NotReady("its sandbox did not start")
        for _ in range(_SPARES + 2):
            station = self._running_station(deadline, caller)
            handle = station.take(deadline, caller)
            if handle is None:
                if station.alive:
                    break
                continue
            try:
                report = await_ready(handle, deadline, caller)
            except Died as error:
                failure = error
                station.alive = station.is_running() and handle.status is not None
                continue
            if not handle.is_gone():
                self._note_values(report)
                return handle
            handle.close()
        raise failure

    def _note_values(self, report: dict[str, Any]) -> None:
        if isinstance(values := report.get("values"), dict):
            self.imported_values = values

    def _inodes(self) -> list[Any]:
        """A rule holds for a file, not a name: one that is saved anew needs a new rule."""
        if self._warm:
            return []
        found: list[Any] = []
        for path in (*self.plan.grants.read, *self.plan.grants.write):
            try:
                found.append(os.stat(path).st_ino)
            except OSError:
                found.append(None)
        return found

    def _running_station(self, deadline: float, caller: Caller) -> Station:
        while not self._starting.acquire(timeout=_SLICE):
            if caller.cancelled or time.monotonic() > deadline:
                raise NotReady("its sandbox was still starting")
        try:
            inodes = self._inodes()
            if self._station and self._station.alive and inodes == self._granted_inodes:
                return self._station
            self._retire_station()
            if self._closed:
                raise NotReady("the gateway was closed")
            self._granted_inodes = inodes
            station = self._start(deadline, caller)
        finally:
            self._starting.release()
        self._on_start()
        return station

    def _retire_station(self) -> None:
        """Other calls may still be running on it."""
        with self._changed:
            station, self._station = self._station, None
            if station:
                self._superseded.append(station)
            if self._template:
                self._template.close()

    def _start(self, deadline: float, caller: Caller) -> Station:
        try:
            station = Station(self.plan, self.judge)
        except OSError as error:
            raise NotReady(f"its sandbox did not start ({error})") from None
        try:
            template = station.take(deadline, caller)
            if template is None:
                raise NotReady("its sandbox did not start")
            report = await_ready(template, deadline, caller)
        except BaseException:
            station.stop()
            raise
        self.brokered = template.brokered
        self._note_values(report)
        with self._changed:
            self._station, self._template = station, template
        if self._closed:
            self.stop()
        if report.get("forkable") is False and not self.plan.import_in_worker:
            self.plan = dataclasses.replace(self.plan, import_in_worker=True)
            self._retire_station()
            return self._start(deadline, caller)
        return station

    def reap(self, *, keep_memory: bool) -> bool:
        """End its processes if no call is running. A later call starts them again."""
        with self._changed:
            if self._busy or (keep_memory and self._holds_memory):
                return False
            # Calls wait for a place meanwhile, so that none starts a second copy of the memory.
            places = self.plan.grants.workers if self._warm else 0
            self._busy += places
            idle, self._idle = self._idle, []
            station, template = self._station, self._template
            if not self._warm:
                self._station = self._template = None
        reaped = not keep_memory or all(map(_is_settled, idle))
        if reaped:
            if self._warm:
                self._station = self._template = None
            for handle in idle:
                self._discard(handle, "it had been idle")
            if template:
                template.close()
        with self._changed:
            self._busy -= places
            if not reaped:
                self._idle = idle
                self._holds_memory = True
            self._changed.notify_all()
        if reaped and station:
            station.stop()
        return reaped

    def ask_to_close(self) -> None:
        self._closed = True
        if station := self._station:
            station.ask_to_stop()

    def stop(self) -> None:
        self._retire_station()
        with self._changed:
            idle, self._idle = self._idle, []
            stations, self._superseded = self._superseded, []
        for handle in idle:
            handle.close()
        for station in stations:
            station.stop()

    def disown(self) -> None:
        """In a fork of the host, which starts processes of its own when it needs them."""
        had_memory = self.has_memory
        for station in filter(None, (self._station, *self._superseded)):
            station.disown()
        self._begin_empty()
        if had_memory:
            self.lost_memory = "the host process was forked"


def _is_settled(handle: Handle) -> bool:
    if not handle.calls or handle.is_gone() or not handle.send(wire.frame(wire.SETTLED)):
        return True
    kind, body = handle.wait(time.monotonic() + _SETTLED_PATIENCE, Caller())
    return kind == wire.SETTLED and bool(body) and not handle.forked
