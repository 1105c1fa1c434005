"""Checks `Host` and `Origin` before every route, and turns exceptions into error responses.

Any web page can reach loopback under a name of its own, so the service answers only to known names.
"""

from __future__ import annotations

import ipaddress
import re
import time
import traceback
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.server.errors import HttpError, store_unavailable
from gateway.server.service import Service

# A load balancer probes these paths under any host name, and they reveal nothing.
HEALTH_PATHS = ("/healthz", "/readyz")
_DEFAULT_HEADERS = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))
_REPORT_EVERY = 5.0
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Middleware:
    def __init__(self, service: Service, router: Router) -> None:
        self.router, self._service, self._quiet_until = router, service, 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, answered = time.monotonic(), False
        scope["app"] = self  # makes the router raise its 404 and 405

        async def answer(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                present = {name for name, _ in message["headers"]}
                added = (header for header in _DEFAULT_HEADERS if header[0] not in present)
                message["headers"] = [*message["headers"], *added]
                route = getattr(scope.get("route"), "path", "(none)")
                seconds = time.monotonic() - began
                self._service.metrics.requests.labels(route, message["status"]).observe(seconds)
            await send(message)

        try:
            if scope["path"] not in HEALTH_PATHS:
                headers = Headers(scope=scope)
                host, origin = headers.get("host", ""), headers.get("origin")
                check_names(self._service.url, scope["server"][0], host, origin)
            await self.router(scope, receive, answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = self._as_http_error(error).response()
            if not answered:
                await response(scope, receive, answer)

    def _as_http_error(self, error: Exception) -> HttpError:
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            message = f"{error.detail}. The routes are listed at /openapi.json."
            code = "not_found" if error.status_code == 404 else "bad_request"
            return HttpError(error.status_code, code, message, headers=error.headers)
        if isinstance(error, StoreError):
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _REPORT_EVERY
                message = "{error} Requests get 503 until then."
                diagnostics.error("store_unavailable", message, error=error)
            return store_unavailable()
        # The exception's message is left out, because it could hold what the client sent.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fields = {"error": type(error).__name__, "place": f"{frame.filename}:{frame.lineno}"}
        diagnostics.error("request_failed", "A request failed: {error} at {place}", **fields)
        return HttpError(500, "internal", "The gateway failed. Its operator can see where.")


def check_names(url: str, own_address: str, host: str, origin: str | None) -> None:
    """`own_address` is where the connection arrived. A monitor uses it to name one node."""
    name = host_name(host)
    if not (name and (name in (host_name(url.partition("://")[2]), own_address) or is_local(name))):
        message = "The gateway does not answer to that Host. Start it with `--url` to name it."
        raise HttpError(421, "wrong_host", message)
    # A page on another port of this machine is another site.
    if origin not in (None, url) and not (origin == f"http://{host.lower()}" and is_local(name)):
        message = "Pages from other sites may not use the gateway. Behind a proxy, set `--url`."
        raise HttpError(403, "wrong_origin", message)


def public_url(text: str) -> str:
    """Return the URL as a browser would send it in `Origin`. Raises ValueError."""
    parts = urlsplit(text.strip().lower())
    if parts.scheme not in _USUAL_PORTS or not _AUTHORITY.fullmatch(parts.netloc):
        raise ValueError("write the address that clients use, such as https://gateway.example.com")
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise ValueError("the service needs a host name of its own, with no path after it")
    return f"{parts.scheme}://{parts.netloc.removesuffix(_USUAL_PORTS[parts.scheme])}"


def host_name(authority: str) -> str | None:
    parts = _AUTHORITY.fullmatch(authority.lower())
    return parts and (parts[1] or parts[2])


def is_local(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
