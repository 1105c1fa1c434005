"""The template: confines itself, imports the tools once, then only forks and reaps workers."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import math
import os
import resource
import select
import socket
import stat
import sys
import time
import traceback
from typing import NoReturn

from gateway.sandbox import linux, wire
from gateway.sandbox.inside import adapt, confine, leftovers
from gateway.sandbox.inside.witness import Witness
from gateway.sandbox.inside.worker import Channel, Tools, become, serve
from gateway.sandbox.plan import Plan, scratch_folder


class Template:
    def __init__(self, plan: Plan, link: socket.socket, scratch_root: str) -> None:
        self._plan = plan
        self._link = link
        self._scratch_root = scratch_root
        self._scratch = scratch_folder(scratch_root, 0)
        self._landlock: confine.Landlock | None = None
        self._witness: Witness | None = None
        self._tools: Tools | None = None
        self._brokered = False

    def run(self, channel: Channel, output: int) -> NoReturn:
        try:
            os.setsid()
            linux.die_with_parent()
            _send_output_to(output)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            try:
                self._confine()
                self._load(channel)
            except BaseException as error:
                channel.report_failure(error)
                raise SystemExit from None
            os.close(channel.descriptor)
            _send_output_to(nowhere)
            gc.freeze()  # a collection in a worker would otherwise copy every page
            linux.yield_to_others(True)
            self._fork_on_demand()
        finally:
            os._exit(1)

    def _confine(self) -> None:
        plan = self._plan
        os.chdir(plan.working_folder)
        listener = None
        if plan.method == "landlock" and plan.filters:
            self._landlock = confine.Landlock(plan, self._scratch_root, self._scratch)
            listener = confine.install_seccomp(plan.filters)
        elif plan.method == "nono":
            confine.apply_nono(plan, self._scratch_root)
        self._brokered = listener is not None
        descriptors = [] if listener is None else [listener]
        socket.send_fds(self._link, [wire.RECORD.pack(wire.CONFINED, 0, 0)], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        confine.set_limits(plan)

    def _load(self, channel: Channel) -> None:
        plan = self._plan
        os.environ.clear()
        os.environ.update(plan.env)
        time.tzset()
        self._use_scratch(self._scratch)
        sys.argv[:] = [""]
        adapt.import_like_the_host(plan.imports)
        leftovers.watch_files()
        if plan.method != "none":
            self._witness = Witness(plan.access, {self._scratch, "/proc"})
            self._witness.report = channel.report_path
            self._witness.install()
            adapt.hide_env_files(self._witness.may_read)
            if linux.IS_LINUX:
                adapt.keep_semaphores_private()
        if plan.import_in_worker:
            channel.send(wire.frame(wire.READY))
            return
        before = _stateful_descriptors()
        self._tools = Tools(plan)
        leftovers.flush_files()  # or each worker would write its own copy of what is waiting
        self._tools.rehearse()  # the first result sets up the encoder, with imports of its own
        forkable = _stateful_descriptors() <= before and _is_alone_after_fork()
        channel.send_json(
            wire.READY, {"forkable": forkable, "values": self._tools.imported_values()}
        )

    def _use_scratch(self, folder: str) -> None:
        for name in ("TMPDIR", "XDG_CACHE_HOME"):
            if name not in self._plan.env:
                os.environ[name] = folder
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # it remembers the folder that it first found

    def _fork_on_demand(self) -> None:
        if self._witness:
            self._witness.report = None
        link = self._link
        dying: list[int] = []
        waiter = select.poll()
        waiter.register(link, select.POLLIN)
        while True:
            if waiter.poll(2 if dying else None):
                record, descriptors, _, _ = socket.recv_fds(link, wire.RECORD.size, 2)
                if not record:
                    return
                kind, cell, pid = wire.RECORD.unpack(record)
                if kind == wire.REAP:
                    dying.append(pid)
                elif os.fork() == 0:
                    self._become_worker(cell, *descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
            for pid in dying[:]:
                try:
                    reaped, status = os.waitpid(pid, os.WNOHANG)
                except ChildProcessError:  # a module has set SIGCHLD to be ignored
                    reaped, status = pid, 0
                if reaped:
                    dying.remove(pid)
                    link.sendall(wire.RECORD.pack(wire.REAPED, pid, status))

    def _become_worker(self, cell: int, line: int, output: int) -> NoReturn:
        status = 1
        try:
            plan = self._plan
            linux.die_with_parent()
            os.setsid()
            self._link.sendall(wire.RECORD.pack(wire.BORN, cell, os.getpid()))
            self._link.close()
            _send_output_to(output)
            os.set_inheritable(line, False)
            channel = Channel(line)
            # The host learns of a crash when the line closes, so no fork may hold it open.
            os.register_at_fork(after_in_child=lambda: self._leave_line(channel))
            scratch = scratch_folder(self._scratch_root, cell)
            self._use_scratch(scratch)
            if self._landlock:
                self._landlock.narrow(scratch)
            if self._witness:
                self._witness.own_folders = {scratch, self._scratch, f"/proc/{os.getpid()}"}
            if not self._brokered:
                linux.adopt_orphans()
            if plan.grants.cpu and plan.grants.mode == "fresh" and not linux.IS_LINUX:
                confine.set_limit(resource.RLIMIT_CPU, math.ceil(plan.grants.cpu))
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()  # or every call would draw the same numbers
            if plan.command:
                become(plan.command, channel)
            serve(plan, self._tools, channel, self._witness, scratch)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _leave_line(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            os.close(channel.descriptor)
        channel.descriptor = -1
        if self._witness:
            self._witness.report = None


def _send_output_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _stateful_descriptors() -> set[int]:
    """Connections and open files, whose state forks would share. A log file does no harm."""
    found = set()
    for descriptor in range(3, 256):
        with contextlib.suppress(OSError):
            appends = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if not appends and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _is_alone_after_fork() -> bool:
    """Libraries that can be forked, such as OpenBLAS, stop their threads when it happens."""
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        return False
    if not linux.IS_LINUX:
        return sys.platform != "darwin"  # whose system libraries do not survive a fork
    if os.stat("/proc/self/task").st_nlink <= 3:
        return True
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return os.stat("/proc/self/task").st_nlink <= 3
