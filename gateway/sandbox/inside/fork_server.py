"""The fork server confines itself, imports the tools once, and then forks and reaps workers."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import json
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

from gateway.base.running import NO_PATHS, SessionPaths
from gateway.sandbox import linux, wire
from gateway.sandbox.config import SandboxConfig, scratch_folder
from gateway.sandbox.inside import confine, patches, unfinished
from gateway.sandbox.inside.denial_reporter import DenialReporter
from gateway.sandbox.inside.worker import Channel, Tools, exec_program, serve


class ForkServer:
    def __init__(self, config: SandboxConfig, link: socket.socket, scratch_root: str) -> None:
        self._config = config
        self._link = link
        self._scratch_root = scratch_root
        self._scratch = scratch_folder(scratch_root, 0)
        self._landlock: confine.Landlock | None = None
        self._reporter: DenialReporter | None = None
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
            gc.freeze()  # otherwise a garbage collection in a worker would copy every page
            linux.set_batch_scheduling(True)
            self._fork_on_demand()
        finally:
            os._exit(1)

    def _confine(self) -> None:
        config = self._config
        os.chdir(config.working_folder)
        listener = None
        if config.method == "landlock" and config.filters:
            self._landlock = confine.Landlock(config, self._scratch_root, self._scratch)
            listener = confine.install_seccomp(config.filters)
        elif config.method == "nono":
            confine.apply_nono(config, self._scratch_root)
        self._brokered = listener is not None
        descriptors = [] if listener is None else [listener]
        socket.send_fds(self._link, [wire.RECORD.pack(wire.CONFINED, 0, 0)], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        confine.set_limits(config)

    def _load(self, channel: Channel) -> None:
        config = self._config
        os.environ.clear()
        os.environ.update(config.env)
        time.tzset()
        self._use_scratch(self._scratch)
        sys.argv[:] = [""]
        patches.import_like_the_host(config.imports)
        unfinished.watch_files()
        if config.method != "none":
            self._reporter = DenialReporter(config.access, {self._scratch, "/proc"})
            self._reporter.report = channel.report_path
            self._reporter.install()
            patches.hide_env_files(self._reporter.may_read)
            if linux.IS_LINUX:
                patches.keep_semaphores_private()
        if config.import_in_worker:
            channel.send(wire.frame(wire.READY))
            return
        before = _stateful_descriptors()
        self._tools = Tools(config)
        unfinished.flush_files()  # otherwise each worker would write the buffered data again
        self._tools.warm_up()  # encoding the first result imports modules, so do that once
        forkable = _stateful_descriptors() <= before and _is_single_threaded_after_fork()
        channel.send_json(
            wire.READY, {"forkable": forkable, "values": self._tools.imported_values()}
        )

    def _use_scratch(self, folder: str) -> None:
        for name in ("TMPDIR", "XDG_CACHE_HOME"):
            if name not in self._config.env:
                os.environ[name] = folder
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # tempfile caches the first folder that it finds

    def _fork_on_demand(self) -> None:
        if self._reporter:
            self._reporter.report = None
        link = self._link
        dying: list[int] = []
        waiter = select.poll()
        waiter.register(link, select.POLLIN)
        while True:
            if waiter.poll(2 if dying else None):
                record, descriptors, _, _ = socket.recv_fds(link, wire.RECORD.size, 2)
                if not record:
                    return
                kind, worker, pid = wire.RECORD.unpack(record)
                if kind == wire.REAP:
                    dying.append(pid)
                elif os.fork() == 0:
                    self._become_worker(worker, *descriptors)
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

    def _become_worker(self, worker: int, channel_fd: int, output: int) -> NoReturn:
        status = 1
        try:
            config = self._config
            linux.die_with_parent()
            os.setsid()
            self._link.sendall(wire.RECORD.pack(wire.SPAWNED, worker, os.getpid()))
            self._link.close()
            _send_output_to(output)
            os.set_inheritable(channel_fd, False)
            channel = Channel(channel_fd)
            # The host detects a crash when the channel closes, so no child may hold it open.
            os.register_at_fork(after_in_child=lambda: self._close_channel(channel))
            scratch = scratch_folder(self._scratch_root, worker)
            self._use_scratch(scratch)
            # Landlock confines only this thread, so no tool code may run before this point.
            paths = self._receive_paths(channel) if config.permissions.templates else NO_PATHS
            if self._landlock:
                self._landlock.narrow(scratch, paths)
            if self._reporter and paths != NO_PATHS:
                self._reporter.access = config.access.adding(paths)
            if self._reporter:
                self._reporter.own_folders = {scratch, self._scratch, f"/proc/{os.getpid()}"}
            if not self._brokered:
                linux.adopt_orphans()
            if config.permissions.cpu and config.permissions.mode == "fresh" and not linux.IS_LINUX:
                confine.set_limit(resource.RLIMIT_CPU, math.ceil(config.permissions.cpu))
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()  # otherwise every call would draw the same numbers
            if config.command:
                exec_program(config.command, channel)
            serve(config, self._tools, channel, self._reporter, scratch)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _receive_paths(self, channel: Channel) -> SessionPaths:
        # A call waits for everything after the paths arrive, so a spare worker gets ready first.
        if self._tools:
            self._tools.warm_up()
        linux.set_batch_scheduling(False)
        if (message := channel.receive()) is None:
            os._exit(0)
        return SessionPaths(*map(tuple, json.loads(message[1])))

    def _close_channel(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            os.close(channel.descriptor)
        channel.descriptor = -1
        if self._reporter:
            self._reporter.report = None


def _send_output_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _stateful_descriptors() -> set[int]:
    """Return the open connections and files, whose state forks would share. Logs do not count."""
    found = set()
    for descriptor in range(3, 256):
        with contextlib.suppress(OSError):
            appends = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
            if not appends and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _is_single_threaded_after_fork() -> bool:
    """Return whether this process has only one thread after a fork.

    Fork-safe libraries, such as OpenBLAS, stop their threads when the process forks.
    """
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        return False
    if not linux.IS_LINUX:
        return sys.platform != "darwin"  # macOS system libraries do not survive a fork
    if os.stat("/proc/self/task").st_nlink <= 3:
        return True
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return os.stat("/proc/self/task").st_nlink <= 3
