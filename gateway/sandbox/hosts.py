"""Parses and matches `network:` entries. Nothing here resolves a name or opens a socket."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

WEB_PORTS = (80, 443)
_FORMS = 'Write a host, as in api.example.com, "*.example.org", db.internal:5432 or "[::1]:8080".'
_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Python releases disagree about the first range. The second is an internal service of a cloud
# provider, although its address looks public.
_NOT_PUBLIC = (ipaddress.IPv4Network("192.0.0.0/24"), ipaddress.IPv4Network("168.63.129.16/32"))


@dataclass(frozen=True, slots=True)
class HostGrant:
    host: str | Network  # a name, "*.suffix", "*", or addresses
    port: int | None

    def opens(self, port: int) -> bool:
        return port == self.port if self.port else port in WEB_PORTS

    def covers_name(self, name: str) -> bool:
        if not isinstance(self.host, str):
            return False
        return name.endswith(self.host[1:]) if self.host[0] == "*" else name == self.host

    def covers_address(self, address: Address) -> bool:
        return not isinstance(self.host, str) and address in self.host


def check_host_grant(text: str) -> None:
    """Raise ValueError, with the fix, if `text` is not a `network:` entry."""
    parse_host_grant(text)


def parse_host_grant(text: str) -> HostGrant:
    if "://" in text:
        host = re.split(r"[/?#]", text.partition("://")[2])[0].rpartition("@")[2]
        raise ValueError(f"A network grant is a host, not a URL. Write `{host or 'example.com'}`.")
    if bracketed := re.fullmatch(r"\[([^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"The port in `{text}` must be one number from 1 to 65535.")
    number = int(port) if port else None
    try:
        network = ipaddress.ip_network(host)
    except ValueError:
        return HostGrant(_name_pattern(host, text), number)
    if network.num_addresses == 1:
        network = ipaddress.ip_network(unmapped(network.network_address))
    return HostGrant(network, number)


def _name_pattern(host: str, text: str) -> str:
    if host == "*":
        return host
    wildcard = "*." if host.startswith("*.") else ""
    name = host.removeprefix(wildcard).removesuffix(".").lower()
    if "*" in name:
        raise ValueError(f'In `{text}`, `*` can stand only at the start, as in "*.example.org".')
    if "/" in name:
        raise ValueError(
            f"`{text}` is neither a host nor a range such as 10.0.0.0/16. A grant has no path: "
            f"write `{host.partition('/')[0]}`."
        )
    if not name.isascii():
        # The two IDNA standards encode some names differently, which gives different hosts.
        raise ValueError(f"Write `{text}` in its ASCII form, which begins with xn--.")
    if not is_host_name(name):
        raise ValueError(f"`{text}` is not a host name or an address. {_FORMS}")
    return wildcard + name


def is_host_name(name: str) -> bool:
    labels = name.split(".")
    # Resolvers read 127.1 and 0x7f000001 as addresses.
    numeric = re.fullmatch(r"[0-9]+|0x[0-9a-f]*", labels[-1])
    return len(name) <= 253 and not numeric and all(map(_LABEL.fullmatch, labels))


def unmapped(address: Address) -> Address:
    return getattr(address, "ipv4_mapped", None) or address


def is_public(address: Address) -> bool:
    address = unmapped(address)
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo:
            return False
    special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


def endpoint(host: str | Address, port: int) -> str:
    """Format a host and a port as they are written in a grant."""
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


class HostRules:
    """One tool's `network:` list."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._grants = [parse_host_grant(entry) for entry in entries]

    def may_resolve(self, name: str) -> bool:
        return is_host_name(name) and any(grant.covers_name(name) for grant in self._grants)

    def exact_names(self, port: int) -> list[str]:
        hosts = (grant.host for grant in self._grants if grant.opens(port))
        return [host for host in hosts if isinstance(host, str) and host[0] != "*"]

    def opens_name(self, name: str, port: int) -> bool:
        return any(grant.covers_name(name) and grant.opens(port) for grant in self._grants)

    def may_connect(self, address: Address, port: int, names: Iterable[str] = ()) -> bool:
        """Check a connection. `names` are the names that the gateway resolved to `address`."""
        address = unmapped(address)
        naming = [grant for grant in self._grants if grant.covers_address(address)]
        if any(grant.opens(port) for grant in naming):
            return True
        reachable = is_public(address) or any(grant.port is None for grant in naming)
        return reachable and any(self.opens_name(name, port) for name in names)
