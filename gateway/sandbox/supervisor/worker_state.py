"""The supervisor's state for one worker and the processes that the worker has started."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gateway.sandbox import processes, wire
from gateway.sandbox.permissions import MIB, SandboxPermissions

MAX_THREADS = 2048


@dataclass(eq=False)
class WorkerState:
    number: int
    control: socket.socket  # to the host; no tool can reach it
    scratch: str
    pid: int = 0  # the worker's pid, which is also the id of its session
    writable: Sequence[str] = ()  # the paths that are granted to its session alone
    commands: wire.Frames = field(default_factory=lambda: wire.Frames(MIB))
    brokered: bool = False
    forked: bool = False
    process_bound: int = 1  # at least the number of its processes, so most forks need no count
    ending: bool = False
    survivors: bool = False
    cpu_before_call: float | None = None
    names: dict[Any, set[str]] = field(default_factory=dict)  # host names, by their address

    def notify_host(self, kind: bytes, value: Any = None) -> None:
        # Never block on the host. The host reads this socket during a call.
        with contextlib.suppress(OSError):
            body = b"" if value is None else json.dumps(value).encode()
            self.control.send(wire.frame(kind, body), socket.MSG_DONTWAIT)

    def report(self, tried: str, grant: str | None = None) -> None:
        self.notify_host(wire.BLOCKED, [tried, grant])

    def members(self) -> list[int]:
        if self.brokered:
            return processes.in_session(self.pid) if self.forked else [self.pid]
        # Without a broker a child can leave the session, but its worker adopts it.
        return list({*processes.in_session(self.pid), *processes.descendants(self.pid)})

    def measure(self) -> dict[int, processes.Process]:
        return {pid: process for pid in self.members() if (process := processes.inspect(pid))}

    def exceeded_limit(self, permissions: SandboxPermissions) -> tuple[str, str | None] | None:
        """Return a limit that the processes together exceed, and the grant that would raise it."""
        members = self.measure()
        if sum(process.resident for process in members.values()) > permissions.memory and (
            sum(processes.proportional_memory(*member) for member in members.items())
            > permissions.memory
        ):
            size = permissions.memory // MIB
            return f"use more than {size} MiB of memory", f"memory: {2 * size}MiB"
        if permissions.cpu and self.cpu_before_call is not None:
            used = sum(process.cpu for process in members.values()) - self.cpu_before_call
            if used > permissions.cpu:
                return (
                    f"use more than {permissions.cpu:g} s of CPU time",
                    f"cpu: {2 * permissions.cpu:g}s",
                )
        if sum(process.threads for process in members.values()) > MAX_THREADS:
            return f"run more than {MAX_THREADS} threads", None
        if not self.brokered and len(members) > permissions.processes:
            return too_many_processes(permissions)
        return None


def too_many_processes(permissions: SandboxPermissions) -> tuple[str, str]:
    return (
        f"run more than {permissions.processes} processes",
        f"processes: {2 * permissions.processes}",
    )
