"""The supervisor's main loop. When the host dies, it ends every process under it and exits."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gateway.base.running import SessionPaths
from gateway.sandbox import linux, processes, wire
from gateway.sandbox.config import SandboxConfig, scratch_folder
from gateway.sandbox.inside.fork_server import ForkServer
from gateway.sandbox.inside.worker import Channel
from gateway.sandbox.scratch import remove_tree
from gateway.sandbox.supervisor.worker_state import WorkerState

if TYPE_CHECKING:
    from threading import Thread

_WATCH_INTERVAL = 0.1
_IDLE_INTERVAL = 1.0


class _Stop(Exception):
    """The host or the fork server has gone."""


class Supervisor:
    def __init__(self, config: SandboxConfig, host: socket.socket, scratch_root: str) -> None:
        self._config = config
        self._host = host
        self._host_pid = os.getppid()
        self._scratch_root = scratch_root
        self._workers: dict[int, WorkerState] = {}
        self._by_session: dict[int, WorkerState] = {}
        self._count = 0
        self._cleaners: list[Thread] = []
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._unread = b""
        self._unsent: list[tuple[bytes, list[int]]] = []

    def run(self) -> None:
        try:
            self._start_fork_server()
            linux.set_batch_scheduling(True)
            self._on(self._host.fileno(), self._read_host)
            self._on(self._link.fileno(), self._read_fork_server)
            self._loop()
        except (_Stop, ConnectionError):
            pass
        finally:
            self._end_everything()

    def _start_fork_server(self) -> None:
        self._link, theirs = socket.socketpair()
        self._fork_server, channel_fd, output, for_host = self._new_worker()
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for trusted in (self._host, self._link, self._fork_server.control):
                trusted.close()
            _close_all(for_host)
            ForkServer(self._config, theirs, self._scratch_root).run(Channel(channel_fd), output)
        theirs.close()
        _close_all([channel_fd, output])
        self._fork_server.pid = pid
        self._by_session[pid] = self._fork_server
        self._fork_server.notify_host(wire.PID, pid)
        # This message is sent before any of the tool's code has run.
        record, listeners, _, _ = socket.recv_fds(self._link, wire.RECORD.size, 1)
        self._broker = None
        if listeners:
            from gateway.sandbox.supervisor.broker import Broker

            self._broker = Broker(self._config, listeners[0], self._fork_server, self._by_session)
            self._on(listeners[0], self._broker.answer_one)
        elif record:
            self._fork_server.notify_host(wire.UNBROKERED)
        self._fork_server.brokered = bool(listeners)
        self._link.setblocking(False)
        self._send_to_host(for_host)

    def _new_worker(self) -> tuple[WorkerState, int, int, list[int]]:
        """Create a worker's state and descriptors.

        Returns the state, the worker's channel and output, and the host's three descriptors.
        """
        number, self._count = self._count, self._count + 1
        scratch = scratch_folder(self._scratch_root, number)
        os.mkdir(scratch, 0o700)
        control, hosts_control = socket.socketpair()
        channel_fd, hosts_channel = socket.socketpair()
        hosts_output, output = os.pipe()
        worker = self._workers[number] = WorkerState(number, control, scratch)
        for_host = [hosts_channel.detach(), hosts_control.detach(), hosts_output]
        return worker, channel_fd.detach(), output, for_host

    def _send_to_host(self, descriptors: list[int]) -> None:
        socket.send_fds(self._host, [wire.NEW_WORKER], descriptors)
        _close_all(descriptors)

    def _on(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def _off(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def _loop(self) -> None:
        link = self._link.fileno()
        listener = self._broker.listener if self._broker else None
        last_round = time.monotonic()
        while True:
            busy = any(worker.cpu_before_call is not None for worker in self._workers.values())
            interval = _WATCH_INTERVAL if busy else _IDLE_INTERVAL
            ready = dict(self._poll.poll(1000 * (0.002 if self._unsent else interval)))
            # Read this first: the broker must know a new worker before its first system call.
            if ready.pop(link, None):
                self._read_fork_server()
            if listener in ready and not ready[listener] & select.POLLIN:
                raise _Stop
            # The broker goes last, since it must know a worker's paths before it answers.
            for descriptor in sorted(ready, key=lambda descriptor: descriptor == listener):
                if handler := self._handlers.get(descriptor):
                    handler()
            self._flush_to_fork_server()
            if time.monotonic() - last_round >= interval:
                self._check_limits()
                last_round = time.monotonic()

    def _check_limits(self) -> None:
        # Check the parent too, since a fork of a dead host could hold the host's socket open.
        if os.getppid() != self._host_pid:
            raise _Stop
        self._reap_orphans()
        for worker in list(self._by_session.values()):
            resting = self._config.permissions.mode == "fresh" and worker.cpu_before_call is None
            if worker.ending or (resting and worker is not self._fork_server):
                continue
            if worker is self._fork_server and not worker.brokered:
                continue  # its descendants are the workers, which have their own limits
            if exceeded_limit := worker.exceeded_limit(self._config.permissions):
                worker.notify_host(wire.OVER_LIMIT, exceeded_limit)
                if worker is self._fork_server:
                    raise _Stop
                self._end(worker)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if pid == self._fork_server.pid:
                    raise _Stop

    def _read_host(self) -> None:
        orders = self._host.recv(256)
        if not orders:
            raise _Stop
        for _ in orders:
            worker, channel_fd, output, for_host = self._new_worker()
            worker.brokered = self._fork_server.brokered
            if self._broker:
                self._broker.expected_forks += 1
            self._unsent.append(
                (wire.RECORD.pack(wire.SPAWN, worker.number, 0), [channel_fd, output])
            )
            self._flush_to_fork_server()
            self._on(worker.control.fileno(), partial(self._read_control, worker))
            self._send_to_host(for_host)

    def _flush_to_fork_server(self) -> None:
        # Never block here. The fork server may be waiting for the broker to allow a fork.
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                record, descriptors = self._unsent[0]
                if descriptors:
                    socket.send_fds(self._link, [record], descriptors)
                else:
                    self._link.send(record)
                _close_all(descriptors)
                del self._unsent[0]

    def _read_control(self, worker: WorkerState) -> None:
        try:
            data = worker.control.recv(65536, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        for kind, body in worker.commands.feed(data) if data else [(wire.END, b"")]:
            if kind == wire.END:
                self._end(worker)
            elif kind == wire.PATHS:
                worker.writable = SessionPaths(*json.loads(body)).write
            elif kind == wire.UNWATCH:
                worker.cpu_before_call = None
            else:
                members = worker.measure().values() if worker.pid else ()
                worker.cpu_before_call = sum(process.cpu for process in members)

    def _read_fork_server(self) -> None:
        data = self._link.recv(65536)
        if not data:
            raise _Stop
        data = self._unread + data
        whole = len(data) - len(data) % wire.RECORD.size
        self._unread = data[whole:]
        for kind, first, second in wire.RECORD.iter_unpack(data[:whole]):
            if kind == wire.SPAWNED:
                self._register_worker(first, second)
            elif (worker := self._by_session.get(first)) and worker.ending:
                self._clean_up(worker, second)

    def _register_worker(self, number: int, pid: int) -> None:
        worker = self._workers.get(number)
        # The fork server has run tool code, so it could name another process to have it killed.
        process = processes.inspect(pid)
        if (
            not worker
            or worker.pid
            or (process and process.parent not in (0, self._fork_server.pid))
        ):
            raise _Stop
        if pid <= 1 or (linux.IS_LINUX and not process):
            raise _Stop
        worker.pid = pid
        self._by_session[pid] = worker
        worker.notify_host(wire.PID, pid)
        if worker.ending:
            self._kill(worker)

    def _end(self, worker: WorkerState) -> None:
        if not worker.ending:
            worker.ending = True
            self._off(worker.control.fileno())
            if worker.pid:
                self._kill(worker)

    def _kill(self, worker: WorkerState) -> None:
        """Kill a worker's processes, and then ask the fork server to reap the worker.

        Until the worker is reaped its pid can't be reused, so no other process is killed by
        mistake.
        """
        processes.kill_group(worker.pid)
        if worker.forked or not worker.brokered:
            # The broker allows no fork meanwhile, so the number of processes can only fall.
            worker.survivors = not processes.kill_all(
                lambda: worker.members() + self._escaped_processes()
            )
            self._reap_orphans()
        self._unsent.append((wire.RECORD.pack(wire.REAP, worker.number, worker.pid), []))

    def _escaped_processes(self) -> list[int]:
        """Return the processes that left their session and whose worker has died."""
        if self._broker:
            return []
        return processes.descendants(os.getpid(), but_not_under=[self._fork_server.pid])

    def _clean_up(self, worker: WorkerState, status: int) -> None:
        del self._workers[worker.number], self._by_session[worker.pid]

        def finish(scratch_used: bool) -> None:
            if scratch_used:
                remove_tree(worker.scratch)
            worker.notify_host(wire.ENDED, [status, worker.survivors])
            worker.control.close()

        try:
            os.rmdir(worker.scratch)
        except OSError:
            from threading import (
                Thread,  # imported late, to keep the fork server small
            )

            cleaner = Thread(target=finish, args=(True,))
            try:
                cleaner.start()
            except RuntimeError:  # the system refused a thread, so the other workers must wait
                finish(True)
            else:
                self._cleaners = [cleaner, *(old for old in self._cleaners if old.is_alive())]
        else:
            finish(False)

    def _end_everything(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for session in self._by_session:
            processes.kill_group(session)

        def all_processes() -> list[int]:
            if linux.IS_LINUX:
                return processes.descendants(os.getpid())
            return [pid for session in self._by_session for pid in processes.in_session(session)]

        survivors = not processes.kill_all(all_processes)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        for cleaner in self._cleaners:
            cleaner.join()
        remove_tree(self._scratch_root)
        for worker in self._workers.values():
            worker.notify_host(wire.ENDED, [None, survivors])


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _stop(*_: object) -> None:
    raise _Stop


def main(host_descriptor: int, scratch_root: str) -> None:
    host = socket.socket(fileno=host_descriptor)
    host.set_inheritable(False)
    try:
        config: SandboxConfig = pickle.load(sys.stdin.buffer)
    except EOFError:
        return
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    linux.adopt_orphans()
    if config.method != "none":
        linux.drop_privileges()
    os.mkdir(scratch_root, 0o700)
    signal.signal(signal.SIGTERM, _stop)
    gc.freeze()
    Supervisor(config, host, scratch_root).run()
    os._exit(0)
