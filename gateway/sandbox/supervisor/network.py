"""A tool's only route to the network.

A tool's connect() never runs. The supervisor connects, and puts the socket into the tool's process.
The supervisor also resolves names, so it knows which granted name an address belongs to, and it
connects to exactly the address that it checked.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import json
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Mapping

from gateway.sandbox import hosts
from gateway.sandbox.hosts import Address, HostRules
from gateway.sandbox.supervisor import dns
from gateway.sandbox.supervisor.notification import Notification, as_int, fail
from gateway.sandbox.supervisor.worker_state import WorkerState

_DNS_PORT = 53
_MAX_THREADS = 256
_MAX_REMEMBERED = 4096
# The C library tries these sockets by itself and works without them, so they are not reported.
_OPTIONAL_SERVICES = ("/var/run/nscd/", "/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/dev/log")


def _grant(*entries: str) -> str:
    return f"network: {json.dumps(entries)}"


class Network:
    def __init__(self, entries: tuple[str, ...], pinned: Mapping[str, tuple[str, ...]]) -> None:
        self._rules = HostRules(entries)
        self._pinned = pinned
        self._thread_slots = threading.Semaphore(_MAX_THREADS)
        self.inherited: dict[Address, set[str]] = {}  # names that the fork server resolved

    def connect(self, notification: Notification, worker: WorkerState) -> None:
        raw = notification.read(
            notification.arguments[1], max(2, min(as_int(notification.arguments[2]), 128))
        )
        (family,) = struct.unpack_from("H", raw)
        address: Address
        if family == socket.AF_INET and len(raw) >= 8:
            address = ipaddress.IPv4Address(raw[4:8])
        elif family == socket.AF_INET6 and len(raw) >= 24:
            address = ipaddress.IPv6Address(raw[8:24])
        else:
            if family == socket.AF_UNIX:
                path = os.fsdecode(raw[2:].replace(b"\0", b"@", raw[2:3] == b"\0").split(b"\0")[0])
                if not path.startswith(_OPTIONAL_SERVICES):
                    worker.report(f"connect to the unix socket {path}")
            raise fail(errno.EACCES)
        (port,) = struct.unpack_from("!H", raw, 2)
        if not self._thread_slots.acquire(blocking=False):
            raise fail(errno.EAGAIN)
        arguments = (notification, worker, address, port)
        try:
            threading.Thread(target=self._serve, args=arguments, daemon=True).start()
        except RuntimeError:
            self._thread_slots.release()
            target = hosts.endpoint(address, port)
            worker.report(f"connect to {target} (the system refused a thread for the connection)")
            raise fail(errno.EAGAIN) from None

    def _serve(
        self, notification: Notification, worker: WorkerState, address: Address, port: int
    ) -> None:
        try:
            if port == _DNS_PORT:
                self._serve_dns(notification, worker)
            elif self._is_allowed(worker, address, port):
                _dial(notification, address, port)
            else:
                notification.refuse(errno.EACCES)
        except OSError as error:
            notification.refuse(error.errno or errno.EACCES)
        finally:
            self._thread_slots.release()

    def _is_allowed(self, worker: WorkerState, address: Address, port: int) -> bool:
        rules = self._rules
        address = hosts.unmapped(address)
        names = {*worker.names.get(address, ()), *self.inherited.get(address, ())}
        if rules.may_connect(address, port, names):
            return True
        if not names:
            # The tool may have found a granted name in /etc/hosts, without asking.
            for name in rules.exact_names(port):
                with contextlib.suppress(OSError):
                    if address in self._resolve(name):
                        names.add(name)
            if rules.may_connect(address, port, names):
                return True
        target = hosts.endpoint(address, port)
        if not names:
            worker.report(f"connect to {target}", _grant(target))
            return False
        name = min(names)
        needed = [] if rules.opens_name(name, port) else [hosts.endpoint(name, port)]
        tried = f"connect to {hosts.endpoint(name, port)}"
        if not hosts.is_public(address):
            tried += f", which is at the private address {address}"
            needed.append(target)
        worker.report(tried, _grant(*needed))
        return False

    def _resolve(self, name: str) -> list[Address]:
        found = self._pinned.get(name) or [
            str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        ]
        return list(dict.fromkeys(hosts.unmapped(ipaddress.ip_address(text)) for text in found))

    def _serve_dns(self, notification: Notification, worker: WorkerState) -> None:
        """Answer the tool's DNS queries here, whichever server it tried to connect to."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as stream:
            with theirs:
                _install_socket(notification, theirs)
            notification.succeed()
            known: dict[str, list[Address]] = {}  # one look-up serves the A and AAAA questions
            while len(size := stream.read(2)) == 2:
                try:
                    question = dns.parse_question(stream.read(int.from_bytes(size)))
                except ValueError:
                    return
                reply = self._answer(question, worker, known)
                ours.sendall(len(reply).to_bytes(2) + reply)

    def _answer(
        self, question: dns.Question, worker: WorkerState, known: dict[str, list[Address]]
    ) -> bytes:
        name = question.name
        if not self._rules.may_resolve(name):
            if hosts.is_host_name(name) and not name.endswith(".arpa"):
                worker.report(f"look up {name}", _grant(name))
            return dns.answer(question, error=dns.NO_SUCH_NAME)
        if name not in known:
            known.clear()
            try:
                known[name] = self._resolve(name)
            except OSError as error:
                passing = error.errno == socket.EAI_AGAIN
                return dns.answer(
                    question, error=dns.SERVER_FAILURE if passing else dns.NO_SUCH_NAME
                )
        if len(worker.names) > _MAX_REMEMBERED:
            worker.names.clear()
        for address in known[name]:
            names = worker.names.setdefault(address, set())
            if len(names) > _MAX_REMEMBERED:
                names.clear()
            names.add(name)
        return dns.answer(question, known[name])


def _descriptor_flags(notification: Notification) -> int:
    try:
        with open(f"/proc/{notification.pid}/fdinfo/{as_int(notification.arguments[0])}") as file:
            return next(int(line.split()[1], 8) for line in file if line.startswith("flags:"))
    except FileNotFoundError:
        raise fail(errno.EBADF) from None


def _install_socket(notification: Notification, connection: socket.socket) -> None:
    flags = _descriptor_flags(notification)
    connection.setblocking(not flags & os.O_NONBLOCK)
    target = as_int(notification.arguments[0])
    notification.replace_descriptor(target, connection.fileno(), bool(flags & os.O_CLOEXEC))


def _dial(notification: Notification, address: Address, port: int) -> None:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with socket.socket(family) as connection:
        # Options set before connect() are lost with the old socket. Most clients want these two.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setblocking(False)
        notification.confirm()
        code = connection.connect_ex((str(address), port))
        if code == errno.EINPROGRESS and not _descriptor_flags(notification) & os.O_NONBLOCK:
            code = _wait_until_connected(connection, notification.confirm)
        if code in (0, errno.EINPROGRESS):
            _install_socket(notification, connection)
    if code:
        notification.refuse(code)
    else:
        notification.succeed()


def _wait_until_connected(connection: socket.socket, still_wanted: Callable[[], None]) -> int:
    waiter = select.poll()
    waiter.register(connection, select.POLLOUT)
    while not waiter.poll(100):
        still_wanted()
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
