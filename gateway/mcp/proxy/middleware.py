"""Decides who may use the proxy over HTTP. Web pages and other users can reach loopback too."""

from __future__ import annotations

import hmac
import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_SOCKET_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")

Address = tuple[str, int]


def can_tell_users() -> bool:
    return os.path.exists(_SOCKET_TABLES[0])


def refusal(
    headers: Mapping[str, str], token: str | None, client: Address, server: Address
) -> tuple[int, str] | None:
    """If the request must be refused, return the HTTP status and the reason."""
    if not _LOOPBACK.fullmatch(headers.get("host", "")):
        return 421, "The Host header must name loopback."
    # A page on another port of this machine is another site too.
    if "origin" in headers and headers["origin"].lower() != f"http://{headers['host'].lower()}":
        return 403, "Pages from other sites may not use this server."
    if token:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
            return 401, "Send the value of GATEWAY_MCP_TOKEN as a bearer token."
    elif _user_at(client, server) not in (os.geteuid(), 0):
        return 403, "Only the user who started the gateway may use it, unless it has a token."
    return None


def _user_at(client: Address, server: Address) -> int | None:
    for path in _SOCKET_TABLES:
        if os.path.exists(path):
            with open(path) as table:
                if (user := owner_in(table, client, server)) is not None:
                    return user
    return None


def owner_in(table: Iterable[str], client: Address, server: Address) -> int | None:
    """Return the user id of an open connection's client, from a kernel table of sockets."""
    local, remote = _as_listed(client), _as_listed(server)
    for row in table:
        if local in row:
            _, own, other, state, _, _, _, user, *_ = row.split()
            # A socket that has been closed is listed as root's.
            if own.endswith(local) and other.endswith(remote) and state == "01":
                return int(user)
    return None


def _as_listed(address: Address) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"
