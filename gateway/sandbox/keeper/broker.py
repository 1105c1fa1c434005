"""Deciding the system calls that neither Landlock nor a fixed filter can judge."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections.abc import Mapping

from gateway.sandbox import processes, wire
from gateway.sandbox.keeper.cell import Cell, too_many_processes
from gateway.sandbox.keeper.metadata import Outside, change_metadata
from gateway.sandbox.keeper.network import Network
from gateway.sandbox.keeper.notice import Notice, as_int, fail
from gateway.sandbox.plan import Plan
from gateway.sandbox.syscalls import METADATA

_SA_RESTART = 0x10000000
_SA_FLAGS_OFFSET = 8


class Broker:
    def __init__(
        self, plan: Plan, listener: int, template: Cell, by_session: Mapping[int, Cell]
    ) -> None:
        assert plan.filters
        self.listener = listener
        self.forks_due = 0  # workers that were ordered, and that the template has yet to fork
        self._sessions_due = 0
        self._grants = plan.grants
        self._calls = plan.filters.trapped
        self._template = template
        self._by_session = by_session
        self._network = Network(plan.grants.network, plan.addresses)
        self._network.inherited = template.names

    def answer_one(self) -> None:
        try:
            notice = Notice(self.listener)
        except OSError:
            return
        cell = self._by_session.get(processes.session_of(notice.pid) or 0)
        try:
            if cell is None or cell.ending:
                raise fail(errno.EPERM)
            self._decide(notice, self._calls[notice.number], cell)
        except OSError as error:
            notice.refuse(error.errno or errno.EPERM)

    def _decide(self, notice: Notice, call: str, cell: Cell) -> None:
        if call in ("clone", "fork", "vfork"):
            self._fork(notice, cell)
        elif call == "setsid":
            self._new_session(notice, cell)
        elif call == "rt_sigaction":
            _restart_after_child_signal(notice)
        elif call == "connect":
            self._network.connect(notice, cell)
        elif call == "listen":
            cell.report("listen for connections")
            notice.refuse(errno.EACCES)
        elif call in METADATA:
            self._change_metadata(notice, call, cell)
        else:
            self._aim_at_process(notice, call, cell)

    def _fork(self, notice: Notice, cell: Cell) -> None:
        if notice.pid == self._template.pid and self.forks_due:
            self.forks_due -= 1
            self._sessions_due += 1
            notice.proceed()
            return
        if not cell.forked:
            cell.forked = True
            cell.tell(wire.FORKED)
        if cell.most_processes >= self._grants.processes:
            cell.most_processes = len(cell.members())
        if cell.most_processes >= self._grants.processes:
            cell.report(*too_many_processes(self._grants))
            raise fail(errno.EAGAIN)
        cell.most_processes += 1
        notice.proceed()

    def _new_session(self, notice: Notice, cell: Cell) -> None:
        """Only a new worker gets one. For the rest it is pretended, so that none can hide."""
        if cell is self._template and self._sessions_due:
            self._sessions_due -= 1
            notice.proceed()
        else:
            notice.succeed(notice.pid)

    def _change_metadata(self, notice: Notice, call: str, cell: Cell) -> None:
        writable = {*self._grants.write, cell.scratch}
        if self._grants.mode == "warm":
            writable.add(self._template.scratch)
        try:
            change_metadata(notice, call, writable)
        except Outside as outside:
            cell.tell(wire.REFUSED_PATH, ["change", outside.args[0]])
            notice.refuse(errno.EPERM)
        else:
            notice.succeed()

    def _aim_at_process(self, notice: Notice, call: str, cell: Cell) -> None:
        target = as_int(notice.arguments[0])
        if call == "kill" and target < -1:
            self._signal_group(notice, cell, -target)
            return
        session = None if target == -1 else processes.session_of(target or notice.pid)
        if session == cell.pid:
            notice.proceed()
        elif session is None and target != -1:
            notice.refuse(errno.ESRCH)
        else:
            verb = "signal" if "kill" in call or "sig" in call else "change"
            cell.report(f"{verb} process {target}, which the tool did not start")
            notice.refuse(errno.EPERM)

    def _signal_group(self, notice: Notice, cell: Cell, group: int) -> None:
        for pid in cell.members():
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == group:
                    notice.proceed()
                    return
        if processes.session_of(group) != cell.pid:
            raise fail(errno.ESRCH)
        # The process believes that it leads a session, so its group is its family.
        for pid in (group, *processes.descendants(group)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, as_int(notice.arguments[1]))
        notice.succeed()


def _restart_after_child_signal(notice: Notice) -> None:
    """Make SIGCHLD restart system calls.

    A signal can interrupt a fork that waits for the broker. Shells do not expect that, and would
    fail whenever one command of a pipeline ended while the next was being started.
    """
    if address := notice.arguments[1]:
        with contextlib.suppress(OSError):
            (flags,) = struct.unpack("Q", notice.read(address + _SA_FLAGS_OFFSET, 8))
            if not flags & _SA_RESTART:
                notice.write(address + _SA_FLAGS_OFFSET, struct.pack("Q", flags | _SA_RESTART))
    notice.proceed()
