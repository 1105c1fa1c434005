"""What every request passes before its route: Host, Origin, and the bounds on its body."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from gateway.base.diagnostics import log
from gateway.base.errors import StoreError
from gateway.server.address import Address
from gateway.server.refusal import Refused, store_is_away
from gateway.server.service import NotInForce, Service

# A load balancer probes them under any name, and they tell nothing.
HEALTH_PATHS = ("/healthz", "/readyz")
_UNLESS_SET = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))
_COMPLAIN_EVERY = 5.0


class Door:
    def __init__(self, service: Service, router: Router) -> None:
        self.router = router
        self._service, self._limits = service, service.limits
        self._address = Address(service.url)
        self._quiet_until = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, answered = time.monotonic(), False
        scope["app"] = self  # so that the router raises its refusals

        async def answer(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                present = {name for name, _ in message["headers"]}
                added = (header for header in _UNLESS_SET if header[0] not in present)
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
            refusal = self._refusal(scope, error)
            if not answered:
                await refusal.response()(scope, receive, answer)

    def _check(self, scope: Scope) -> None:
        if scope["path"] in HEALTH_PATHS:
            return
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._address.admits_host(host, scope["server"][0]):
            message = "The gateway does not answer to that Host. Start it with `--url` to name it."
            raise Refused(421, "wrong_host", message)
        if origin is not None and not self._address.admits_origin(origin, host):
            message = "Pages from other sites may not use the gateway. Behind a proxy, set `--url`."
            raise Refused(403, "wrong_origin", message)
        if int(headers.get("content-length", 0)) > self._limits.body:
            raise self._too_large()

    def _bounded(self, receive: Receive) -> Receive:
        room, deadline = self._limits.body, time.monotonic() + self._limits.body_seconds
        whole = False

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
            refusal = Refused(408, "too_slow", f"Send the body in {self._limits.body_seconds:g} s.")
            refusal.headers["connection"] = "close"
            raise refusal

        return bounded

    def _too_large(self) -> Refused:
        return Refused(413, "too_large", f"A body may have {self._limits.body:,} bytes at most.")

    def _refusal(self, scope: Scope, error: Exception) -> Refused:
        if isinstance(error, Refused):
            return error
        if isinstance(error, NotInForce):
            return self._service.failed(Request(scope))
        if isinstance(error, HTTPException):
            message = f"{error.detail}. The routes are listed at /openapi.json."
            code = "not_found" if error.status_code == 404 else "bad_request"
            refusal = Refused(error.status_code, code, message)
            refusal.headers |= error.headers or {}
            return refusal
        if isinstance(error, StoreError):
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _COMPLAIN_EVERY
                log("error", f"{error} Requests get 503 until then.")
            return store_is_away()
        # Its message could hold what the client sent.
        place = traceback.extract_tb(error.__traceback__)[-1]
        log("error", f"A request failed: {type(error).__name__} at {place.filename}:{place.lineno}")
        return Refused(500, "internal", "The gateway failed. Its operator can see where.")
