"""The names that the service answers to. Any web page can reach loopback, under its own name."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import urlsplit

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def public_url(text: str) -> str:
    """As a browser would send it for `Origin`. Raises ValueError."""
    parts = urlsplit(text.strip().lower())
    if parts.scheme not in _USUAL_PORTS or not _AUTHORITY.fullmatch(parts.netloc):
        raise ValueError("write the address that clients use, such as https://gateway.example.com")
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise ValueError("the service needs a host name of its own, with no path after it")
    return f"{parts.scheme}://{parts.netloc.removesuffix(_USUAL_PORTS[parts.scheme])}"


def host_name(authority: str) -> str | None:
    parts = _AUTHORITY.fullmatch(authority.lower())
    return parts and (parts[1] or parts[2])


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Address:
    def __init__(self, url: str) -> None:
        self._url, self._name = url, host_name(url.partition("://")[2])

    def admits_host(self, host: str, own_address: str) -> bool:
        """`own_address` is where the connection arrived, which is how a monitor names one node."""
        name = host_name(host)
        return name is not None and (name in (self._name, own_address) or is_loopback(name))

    def admits_origin(self, origin: str, host: str) -> bool:
        """Pages on another port of this machine are another site."""
        if origin == self._url:
            return True
        return origin == f"http://{host.lower()}" and is_loopback(host_name(host) or "")
