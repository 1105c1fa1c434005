"""Decides the system calls that neither Landlock nor a static seccomp filter can check."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections.abc import Mapping

from gateway.sandbox import processes, wire
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.supervisor.metadata import OutsideWriteGrants, change_metadata
from gateway.sandbox.supervisor.network import Network
from gateway.sandbox.supervisor.notification import Notification, as_int, fail
from gateway.sandbox.supervisor.worker_state import WorkerState, too_many_processes
from gateway.sandbox.syscalls import METADATA

_SA_RESTART = 0x10000000
_SA_FLAGS_OFFSET = 8


class Broker:
    def __init__(
        self,
        config: SandboxConfig,
        listener: int,
        fork_server: WorkerState,
        by_session: Mapping[int, WorkerState],
    ) -> None:
        assert config.filters
        self.listener = listener
        self.expected_forks = 0  # requested workers that the fork server has yet to fork
        self._expected_sessions = 0
        self._permissions = config.permissions
        self._calls = config.filters.trapped
        self._fork_server = fork_server
        self._by_session = by_session
        self._network = Network(config.permissions.network, config.addresses)
        self._network.inherited = fork_server.names

    def answer_one(self) -> None:
        try:
            notification = Notification(self.listener)
        except OSError:
            return
        worker = self._by_session.get(processes.session_of(notification.pid) or 0)
        try:
            if worker is None or worker.ending:
                raise fail(errno.EPERM)
            self._decide(notification, self._calls[notification.number], worker)
        except OSError as error:
            notification.refuse(error.errno or errno.EPERM)

    def _decide(self, notification: Notification, call: str, worker: WorkerState) -> None:
        if call in ("clone", "fork", "vfork"):
            self._fork(notification, worker)
        elif call == "setsid":
            self._new_session(notification, worker)
        elif call == "rt_sigaction":
            _restart_after_child_signal(notification)
        elif call == "connect":
            self._network.connect(notification, worker)
        elif call == "listen":
            worker.report("listen for connections")
            notification.refuse(errno.EACCES)
        elif call in METADATA:
            self._change_metadata(notification, call, worker)
        else:
            self._act_on_process(notification, call, worker)

    def _fork(self, notification: Notification, worker: WorkerState) -> None:
        if notification.pid == self._fork_server.pid and self.expected_forks:
            self.expected_forks -= 1
            self._expected_sessions += 1
            notification.proceed()
            return
        if not worker.forked:
            worker.forked = True
            worker.notify_host(wire.FORKED)
        if worker.process_bound >= self._permissions.processes:
            worker.process_bound = len(worker.members())
        if worker.process_bound >= self._permissions.processes:
            worker.report(*too_many_processes(self._permissions))
            raise fail(errno.EAGAIN)
        worker.process_bound += 1
        notification.proceed()

    def _new_session(self, notification: Notification, worker: WorkerState) -> None:
        """Allow setsid only for a new worker.

        Any other process gets a faked success. It stays in its worker's session, where it can be
        found and killed.
        """
        if worker is self._fork_server and self._expected_sessions:
            self._expected_sessions -= 1
            notification.proceed()
        else:
            notification.succeed(notification.pid)

    def _change_metadata(self, notification: Notification, call: str, worker: WorkerState) -> None:
        writable = {*self._permissions.write, *worker.writable, worker.scratch}
        if self._permissions.shares_scratch:
            writable.add(self._fork_server.scratch)
        try:
            change_metadata(notification, call, writable)
        except OutsideWriteGrants as outside:
            worker.notify_host(wire.DENIED_PATH, ["change", outside.args[0]])
            notification.refuse(errno.EPERM)
        else:
            notification.succeed()

    def _act_on_process(self, notification: Notification, call: str, worker: WorkerState) -> None:
        target = as_int(notification.arguments[0])
        if call == "kill" and target < -1:
            self._signal_group(notification, worker, -target)
            return
        session = None if target == -1 else processes.session_of(target or notification.pid)
        if session == worker.pid:
            notification.proceed()
        elif session is None and target != -1:
            notification.refuse(errno.ESRCH)
        else:
            verb = "signal" if "kill" in call or "sig" in call else "change"
            worker.report(f"{verb} process {target}, which the tool did not start")
            notification.refuse(errno.EPERM)

    def _signal_group(self, notification: Notification, worker: WorkerState, group: int) -> None:
        for pid in worker.members():
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == group:
                    notification.proceed()
                    return
        if processes.session_of(group) != worker.pid:
            raise fail(errno.ESRCH)
        # The process's setsid was faked, so treat its descendants as its process group.
        for pid in (group, *processes.descendants(group)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, as_int(notification.arguments[1]))
        notification.succeed()


def _restart_after_child_signal(notification: Notification) -> None:
    """Make SIGCHLD restart system calls.

    A signal can interrupt a fork that waits for the broker. Shells do not expect that, and would
    fail whenever one command of a pipeline ended while the next was being started.
    """
    if address := notification.arguments[1]:
        with contextlib.suppress(OSError):
            (flags,) = struct.unpack("Q", notification.read(address + _SA_FLAGS_OFFSET, 8))
            if not flags & _SA_RESTART:
                notification.write(
                    address + _SA_FLAGS_OFFSET, struct.pack("Q", flags | _SA_RESTART)
                )
    notification.proceed()
