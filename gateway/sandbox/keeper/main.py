"""The keeper's loop. It outlives the host just long enough to end every process under it."""

from __future__ import annotations

import contextlib
import gc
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

from gateway.sandbox import linux, processes, wire
from gateway.sandbox.inside.template import Template
from gateway.sandbox.inside.worker import Channel
from gateway.sandbox.keeper.cell import Cell
from gateway.sandbox.plan import Plan, scratch_folder
from gateway.sandbox.scratch import remove_tree

if TYPE_CHECKING:
    from threading import Thread

_WATCH_INTERVAL = 0.1
_IDLE_INTERVAL = 1.0


class _Stop(Exception):
    """The host or the template has gone."""


class Keeper:
    def __init__(self, plan: Plan, host: socket.socket, scratch_root: str) -> None:
        self._plan = plan
        self._host = host
        self._host_pid = os.getppid()
        self._scratch_root = scratch_root
        self._cells: dict[int, Cell] = {}
        self._by_session: dict[int, Cell] = {}
        self._count = 0
        self._cleaners: list[Thread] = []
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._unread = b""
        self._unsent: list[tuple[bytes, list[int]]] = []

    def run(self) -> None:
        try:
            self._start_template()
            linux.yield_to_others(True)
            self._on(self._host.fileno(), self._read_host)
            self._on(self._link.fileno(), self._read_template)
            self._loop()
        except (_Stop, ConnectionError):
            pass
        finally:
            self._end_everything()

    def _start_template(self) -> None:
        self._link, theirs = socket.socketpair()
        self._template, line, output, for_host = self._new_cell()
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for trusted in (self._host, self._link, self._template.control):
                trusted.close()
            _close_all(for_host)
            Template(self._plan, theirs, self._scratch_root).run(Channel(line), output)
        theirs.close()
        _close_all([line, output])
        self._template.pid = pid
        self._by_session[pid] = self._template
        self._template.tell(wire.PID, pid)
        # This message is sent before any of the tool's code has run.
        record, listeners, _, _ = socket.recv_fds(self._link, wire.RECORD.size, 1)
        self._broker = None
        if listeners:
            from gateway.sandbox.keeper.broker import Broker

            self._broker = Broker(self._plan, listeners[0], self._template, self._by_session)
            self._on(listeners[0], self._broker.answer_one)
        elif record:
            self._template.tell(wire.UNBROKERED)
        self._template.brokered = bool(listeners)
        self._link.setblocking(False)
        self._hand_to_host(for_host)

    def _new_cell(self) -> tuple[Cell, int, int, list[int]]:
        """The cell, the worker's line and output, and the host's three descriptors."""
        number, self._count = self._count, self._count + 1
        scratch = scratch_folder(self._scratch_root, number)
        os.mkdir(scratch, 0o700)
        control, hosts_control = socket.socketpair()
        line, hosts_line = socket.socketpair()
        hosts_output, output = os.pipe()
        cell = self._cells[number] = Cell(number, control, scratch)
        for_host = [hosts_line.detach(), hosts_control.detach(), hosts_output]
        return cell, line.detach(), output, for_host

    def _hand_to_host(self, descriptors: list[int]) -> None:
        socket.send_fds(self._host, [wire.ORDER], descriptors)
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
            busy = any(cell.cpu_before_call is not None for cell in self._cells.values())
            interval = _WATCH_INTERVAL if busy else _IDLE_INTERVAL
            ready = dict(self._poll.poll(1000 * (0.002 if self._unsent else interval)))
            # A worker announces itself before it makes a call that the broker must place.
            if ready.pop(link, None):
                self._read_template()
            if listener in ready and not ready[listener] & select.POLLIN:
                raise _Stop
            for descriptor in ready:
                if handler := self._handlers.get(descriptor):
                    handler()
            self._flush_to_template()
            if time.monotonic() - last_round >= interval:
                self._make_round()
                last_round = time.monotonic()

    def _make_round(self) -> None:
        # A fork of the host could hold its socket open after the host has died.
        if os.getppid() != self._host_pid:
            raise _Stop
        self._reap_orphans()
        for cell in list(self._by_session.values()):
            resting = self._plan.grants.mode == "fresh" and cell.cpu_before_call is None
            if cell.ending or (resting and cell is not self._template):
                continue
            if cell is self._template and not cell.brokered:
                continue  # its descendants are the workers, each with limits of its own
            if excess := cell.excess(self._plan.grants):
                cell.tell(wire.OVER_LIMIT, excess)
                if cell is self._template:
                    raise _Stop
                self._end(cell)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if pid == self._template.pid:
                    raise _Stop

    def _read_host(self) -> None:
        orders = self._host.recv(256)
        if not orders:
            raise _Stop
        for _ in orders:
            cell, line, output, for_host = self._new_cell()
            cell.brokered = self._template.brokered
            if self._broker:
                self._broker.forks_due += 1
            self._unsent.append((wire.RECORD.pack(wire.SPAWN, cell.number, 0), [line, output]))
            self._flush_to_template()
            self._on(cell.control.fileno(), partial(self._read_control, cell))
            self._hand_to_host(for_host)

    def _flush_to_template(self) -> None:
        # The template waits for the broker when it forks, so the keeper must not wait for it.
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                record, descriptors = self._unsent[0]
                if descriptors:
                    socket.send_fds(self._link, [record], descriptors)
                else:
                    self._link.send(record)
                _close_all(descriptors)
                del self._unsent[0]

    def _read_control(self, cell: Cell) -> None:
        try:
            commands = cell.control.recv(256, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            commands = b""
        if not commands or wire.END in commands:
            self._end(cell)
        elif commands.endswith(wire.UNWATCH):
            cell.cpu_before_call = None
        else:
            members = cell.measure().values() if cell.pid else ()
            cell.cpu_before_call = sum(process.cpu for process in members)

    def _read_template(self) -> None:
        data = self._link.recv(65536)
        if not data:
            raise _Stop
        data = self._unread + data
        whole = len(data) - len(data) % wire.RECORD.size
        self._unread = data[whole:]
        for kind, first, second in wire.RECORD.iter_unpack(data[:whole]):
            if kind == wire.BORN:
                self._note_birth(first, second)
            elif (cell := self._by_session.get(first)) and cell.ending:
                self._dismantle(cell, second)

    def _note_birth(self, number: int, pid: int) -> None:
        cell = self._cells.get(number)
        # The template has run the tool's code, so it must not be able to aim the keeper elsewhere.
        process = processes.inspect(pid)
        if not cell or cell.pid or (process and process.parent not in (0, self._template.pid)):
            raise _Stop
        if pid <= 1 or (linux.IS_LINUX and not process):
            raise _Stop
        cell.pid = pid
        self._by_session[pid] = cell
        cell.tell(wire.PID, pid)
        if cell.ending:
            self._kill(cell)

    def _end(self, cell: Cell) -> None:
        if not cell.ending:
            cell.ending = True
            self._off(cell.control.fileno())
            if cell.pid:
                self._kill(cell)

    def _kill(self, cell: Cell) -> None:
        """The template reaps only when asked, so until then the worker's pid can't be reused."""
        processes.kill_group(cell.pid)
        if cell.forked or not cell.brokered:
            # No fork is answered meanwhile, so the processes can only grow fewer.
            cell.survivors = not processes.sweep(lambda: cell.members() + self._strays())
            self._reap_orphans()
        self._unsent.append((wire.RECORD.pack(wire.REAP, cell.number, cell.pid), []))

    def _strays(self) -> list[int]:
        """Processes that left their session and whose worker has died."""
        if self._broker:
            return []
        return processes.descendants(os.getpid(), but_not_under=[self._template.pid])

    def _dismantle(self, cell: Cell, status: int) -> None:
        del self._cells[cell.number], self._by_session[cell.pid]

        def finish(littered: bool) -> None:
            if littered:
                remove_tree(cell.scratch)
            cell.tell(wire.ENDED, [status, cell.survivors])
            cell.control.close()

        try:
            os.rmdir(cell.scratch)
        except OSError:
            from threading import Thread  # not before the template is forked, which it would slow

            cleaner = Thread(target=finish, args=(True,))
            cleaner.start()
            self._cleaners = [cleaner, *(other for other in self._cleaners if other.is_alive())]
        else:
            finish(False)

    def _end_everything(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for session in self._by_session:
            processes.kill_group(session)

        def everyone() -> list[int]:
            if linux.IS_LINUX:
                return processes.descendants(os.getpid())
            return [pid for session in self._by_session for pid in processes.in_session(session)]

        survivors = not processes.sweep(everyone)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        for cleaner in self._cleaners:
            cleaner.join()
        remove_tree(self._scratch_root)
        for cell in self._cells.values():
            cell.tell(wire.ENDED, [None, survivors])


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _stop(*_: object) -> None:
    raise _Stop


def main(host_descriptor: int, scratch_root: str) -> None:
    host = socket.socket(fileno=host_descriptor)
    host.set_inheritable(False)
    try:
        plan: Plan = pickle.load(sys.stdin.buffer)
    except EOFError:
        return
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    linux.adopt_orphans()
    if plan.method != "none":
        linux.drop_privileges()
    os.mkdir(scratch_root, 0o700)
    signal.signal(signal.SIGTERM, _stop)
    gc.freeze()
    Keeper(plan, host, scratch_root).run()
    os._exit(0)
