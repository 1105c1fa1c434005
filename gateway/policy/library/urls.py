"""Rule functions for URLs and hosts. A URL that two clients could read differently is refused."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from gateway.policy.library.inputs import Texts, quoted, texts

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}
_AUTHORITY = re.compile(
    r"(?P<user>[\w.~%!$&'()*+,=:-]*@)?(?P<host>\[[0-9a-fA-F:.]+\]|[^\[\]:@]+)(:(?P<port>\d{0,5}))?",
    re.ASCII,
)
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_HOST = 254


@dataclass(frozen=True, slots=True)
class Url:
    scheme: str
    host: str
    port: int | None  # the scheme's default port if the URL has none
    has_user: bool


def parse_url(url: str) -> Url:
    if not url.isprintable() or url.startswith(" "):
        raise ValueError(f"The URL {quoted(url)} holds a blank or a control character. Remove it.")
    parts = urlsplit(url)
    if not parts.scheme or not parts.netloc:
        raise ValueError(f"{quoted(url)} is not a full URL, such as https://example.com/page.")
    authority = _AUTHORITY.fullmatch(parts.netloc)
    if not authority or "\\" in parts.netloc:
        raise ValueError(f"The host of {quoted(url)} is ambiguous. Write scheme://host/path.")
    port = int(authority["port"]) if authority["port"] else _DEFAULT_PORTS.get(parts.scheme)
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"The port of {quoted(url)} must be between 1 and 65535.")
    return Url(parts.scheme, canonical_host(authority["host"]), port, bool(authority["user"]))


def canonical_host(name: str) -> str:
    """Return a host name in its canonical form: lower case, ASCII, and no final dot."""
    if name.startswith("["):
        address = ipaddress.IPv6Address(name[1:-1])
        return str(address.ipv4_mapped or address)
    if len(name) > _MAX_HOST:
        raise ValueError(f"The host name {quoted(name)} is too long.")
    plain = (name if name.isascii() else _punycode(name)).lower().removesuffix(".")
    if not _NAME.fullmatch(plain):
        raise ValueError(f"{quoted(name)} is not a host name.")
    if _NUMBER.fullmatch(plain.rpartition(".")[2]):
        try:
            ipaddress.IPv4Address(plain)
        except ValueError:
            raise ValueError(f"Write the address {quoted(name)} as four decimal numbers.") from None
    return plain


def _punycode(name: str) -> str:
    import idna

    # Clients follow either of two standards, which send a name such as faß.de to different hosts.
    try:
        encoded = idna.encode(name, uts46=True)
        if encoded == name.encode("idna").lower():
            return encoded.decode()
    except UnicodeError:
        pass
    raise ValueError(f"The host name {quoted(name)} is ambiguous. Write it in its xn-- form.")


def host_matches(name: str, pattern: str) -> bool:
    """`*.example.org` covers every name below example.org, but not example.org itself."""
    if pattern.startswith("*."):
        return name.endswith("." + canonical_host(pattern[2:]))
    return name == canonical_host(pattern)


def host(url: str) -> str:
    return parse_url(url).host


def scheme(url: str) -> str:
    return parse_url(url).scheme


def host_in(url: str, hosts: Texts) -> bool:
    parsed = parse_url(url)
    found = False
    for pattern in texts(hosts):
        wanted = _AUTHORITY.fullmatch(pattern)
        if not wanted or wanted["user"]:
            raise ValueError(f"host_in takes hosts, such as example.com, not {quoted(pattern)}.")
        on_port = not wanted["port"] or int(wanted["port"]) == parsed.port
        found |= host_matches(parsed.host, wanted["host"]) and on_port
    return found
