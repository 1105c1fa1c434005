"""The checks before every route (Host, Origin and the body's limits), and error responses."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.server.address import Address
from gateway.server.errors import HttpError, store_unavailable
from gateway.server.service import Service

# A load balancer probes these paths under any host name, and they reveal nothing.
HEALTH_PATHS = ("/healthz", "/readyz")
_DEFAULT_HEADERS = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))
_REPORT_EVERY = 5.0


class Middleware:
    def __init__(self, service: Service, router: Router) -> None:
        self.router = router
        self._service, self._limits = service, service.limits
        self._address = Address(service.url)
        self._quiet_until = 0.0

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
                self._service.metrics.count_request(route, message["status"], seconds)
            await send(message)

        try:
            self._check(scope)
            await self.router(scope, self._bounded(receive), answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = self._as_http_error(error).response()
            if not answered:
                await response(scope, receive, answer)

    def _check(self, scope: Scope) -> None:
        if scope["path"] in HEALTH_PATHS:
            return
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._address.admits_host(host, scope["server"][0]):
            message = "The gateway does not answer to that Host. Start it with `--url` to name it."
            raise HttpError(421, "wrong_host", message)
        if origin is not None and not self._address.admits_origin(origin, host):
            message = "Pages from other sites may not use the gateway. Behind a proxy, set `--url`."
            raise HttpError(403, "wrong_origin", message)
        if int(headers.get("content-length", 0)) > self._limits.body:
            raise self._too_large()

    def _bounded(self, receive: Receive) -> Receive:
        limits, whole = self._limits, False
        room, deadline = limits.body, time.monotonic() + limits.body_seconds

        async def bounded() -> Message:
            nonlocal room, whole
            if whole:
                return await receive()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    message = await receive()
                room -= len(message.get("body", b""))
                if room < 0:
                    raise self._too_large()
                whole = not message.get("more_body")
                return message
            http_error = HttpError(408, "too_slow", f"Send the body in {limits.body_seconds:g} s.")
            http_error.headers["connection"] = "close"
            raise http_error

        return bounded

    def _too_large(self) -> HttpError:
        return HttpError(413, "too_large", f"A body may have {self._limits.body:,} bytes at most.")

    def _as_http_error(self, error: Exception) -> HttpError:
        if isinstance(error, HttpError):
            return error
        if isinstance(error, HTTPException):
            message = f"{error.detail}. The routes are listed at /openapi.json."
            code = "not_found" if error.status_code == 404 else "bad_request"
            http_error = HttpError(error.status_code, code, message)
            http_error.headers |= error.headers or {}
            return http_error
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
