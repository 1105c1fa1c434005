"""The keeper's view of one worker and all that it has started."""

from __future__ import annotations

import contextlib
import json
import socket
from dataclasses import dataclass, field
from typing import Any

from gateway.sandbox import processes, wire
from gateway.sandbox.permissions import MIB, SandboxPermissions

MAX_THREADS = 2048


@dataclass(eq=False)
class Cell:
    number: int
    control: socket.socket  # to the host; no tool can reach it
    scratch: str
    pid: int = 0  # the worker's, and so the id of its session
    brokered: bool = False
    forked: bool = False
    most_processes: int = 1  # an upper bound, so that most forks need no count
    ending: bool = False
    survivors: bool = False
    cpu_before_call: float | None = None
    names: dict[Any, set[str]] = field(default_factory=dict)  # by the address they resolved to

    def tell(self, kind: bytes, value: Any = None) -> None:
        # The host drains this during a call, and the keeper must never wait for it.
        with contextlib.suppress(OSError):
            body = b"" if value is None else json.dumps(value).encode()
            self.control.send(wire.frame(kind, body), socket.MSG_DONTWAIT)

    def report(self, tried: str, grant: str | None = None) -> None:
        self.tell(wire.BLOCKED, [tried, grant])

    def members(self) -> list[int]:
        if self.brokered:
            return processes.in_session(self.pid) if self.forked else [self.pid]
        # Without a broker a child can leave the session, but its worker adopts it.
        return list({*processes.in_session(self.pid), *processes.descendants(self.pid)})

    def measure(self) -> dict[int, processes.Process]:
        return {pid: process for pid in self.members() if (process := processes.inspect(pid))}

    def excess(self, grants: SandboxPermissions) -> tuple[str, str | None] | None:
        """The limit that its processes have passed together, and the grant that would raise it."""
        members = self.measure()
        if sum(process.resident for process in members.values()) > grants.memory and (
            sum(processes.own_share_of_memory(*member) for member in members.items())
            > grants.memory
        ):
            size = grants.memory // MIB
            return f"use more than {size} MiB of memory", f"memory: {2 * size}MiB"
        if grants.cpu and self.cpu_before_call is not None:
            used = sum(process.cpu for process in members.values()) - self.cpu_before_call
            if used > grants.cpu:
                return f"use more than {grants.cpu:g} s of CPU time", f"cpu: {2 * grants.cpu:g}s"
        if sum(process.threads for process in members.values()) > MAX_THREADS:
            return f"run more than {MAX_THREADS} threads", None
        if not self.brokered and len(members) > grants.processes:
            return too_many_processes(grants)
        return None


def too_many_processes(grants: SandboxPermissions) -> tuple[str, str]:
    return f"run more than {grants.processes} processes", f"processes: {2 * grants.processes}"
