"""What all routes share: tokens, limits, and the slot that each request holds.

A node keeps nothing here that another node would need.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from starlette.requests import Request

from gateway.base.caller import Caller
from gateway.base.errors import StoreError
from gateway.runtime.messages import CallOptions
from gateway.runtime.runtime import Runtime
from gateway.server.errors import HttpError, store_unavailable
from gateway.server.limits import Limits, PendingLimit, Quotas, RateLimiter
from gateway.server.metrics import Metrics
from gateway.server.sessions import TimedTurns
from gateway.store.tokens import ROLES, Role, Token, Tokens

_FAILURES_AT_ONCE = 20
_SMALL_BODY = 16 * 1024  # so many bytes of each body count against no quota
_SLOW_BODY_SECONDS = 0.05
_BUSY_PAUSE = 0.1
_INVALID_TOKEN = "The token is unknown, revoked or expired."


class Service:
    def __init__(self, runtime: Runtime, url: str, limits: Limits) -> None:
        self.runtime, self.store, self.limits = runtime, runtime.store, limits
        self.url = url  # as clients know it, with no slash at the end
        self.tokens = Tokens(runtime.store, runtime.name)
        self.pending = PendingLimit(runtime, limits.pending)
        self.turns = TimedTurns(runtime)
        self.quotas = {role: Quotas(limits) for role in ROLES}
        self.waiting_slots: set[Slot] = set()
        self.metrics = Metrics(runtime, self.count_running, self.count_waiting, self.pending.count)
        self.stopping = False
        self._rate = RateLimiter(limits.rate, limits.burst_seconds, "requests with this token")
        self._failures = RateLimiter(
            limits.failures, _FAILURES_AT_ONCE / limits.failures, "failed sign-ins"
        )

    def count_running(self) -> int:
        return sum(quotas.running.taken for quotas in self.quotas.values())

    def count_waiting(self) -> int:
        return len(self.waiting_slots)

    async def find_token(self, secret: str, caller: Caller) -> Token | None:
        """Return the valid token or sign-in with this secret. Raises HttpError past its rate.

        A made-up secret costs no query, and no number of them can lock a real token out.
        """
        if (digest := self.tokens.digest_if_genuine(secret)) is None:
            return None
        self._rate.take(digest)
        return await self.store.read(caller, partial(self.tokens.find, secret))

    async def authenticate(
        self, request: Request, roles: tuple[Role, ...], caller: Caller, secret: str | None = None
    ) -> Token:
        """Return the token with this secret, or the request's bearer token. Raises HttpError."""
        is_bearer = secret is None
        if secret is None:
            scheme, _, rest = request.headers.get("authorization", "").partition(" ")
            secret = rest.strip() if scheme.lower() == "bearer" else ""
        token = await self.find_token(secret, caller)
        if token and token.parent and not is_bearer:
            raise HttpError(403, "forbidden", "That is a browser's sign-in, and not a token.")
        if token is None or token.parent:
            self._failures.take(request.client.host if request.client else "")
            why = _INVALID_TOKEN if secret else "Send a token, as `Authorization: Bearer TOKEN`."
            raise HttpError(401, "unauthenticated", f"{why} `gateway tokens create` makes one.")
        require_role(token, roles)
        return token

    def stop(self) -> None:
        """End every wait. Calls that have started go on."""
        self.stopping = True
        for slot in list(self.waiting_slots):
            slot.cancel_if_unwanted()


def require_role(token: Token, roles: tuple[Role, ...]) -> None:
    if token.role not in roles:
        wanted = " or ".join(f"an {role}'s" for role in roles)
        raise HttpError(403, "forbidden", f"This needs {wanted} token, not an {token.role}'s.")


async def read_body(
    request: Request, most: int, seconds: float, on_size: Callable[[int], None] = lambda _: None
) -> bytes:
    """Read a body of at most so many bytes within so many seconds. Raises HttpError."""

    def check_size(size: int) -> None:
        if size > most:
            raise HttpError(413, "too_large", f"A body may have {most:,} bytes at most.")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            async for piece in request.stream():
                body += piece
                check_size(len(body))
                on_size(len(body))
        return bytes(body)
    message = f"Send the body in {seconds:g} s."
    raise HttpError(408, "too_slow", message, headers={"connection": "close"})


class Slot:
    """One request's share of its role's quotas, held for a `with` block.

    The request counts as running, except between `start_waiting` and `stop_waiting`. If a waiting
    request must not go on, the slot cancels its caller, and `error` says why.
    """

    def __init__(self, service: Service, token: Token, caller: Caller) -> None:
        self.service, self.token, self.caller = service, token, caller
        self.error: HttpError | None = None
        self.client_has_left = False
        self._holder = token.parent or token.id  # a token's sign-ins share its quotas
        self._quotas, self._body_bytes = service.quotas[token.role], 0

    def __enter__(self) -> Self:
        self._quotas.running.take(self._holder)
        return self

    def __exit__(self, *details: object) -> None:
        (self._quotas.waiting if self.is_waiting else self._quotas.running).release(self._holder)
        self._quotas.bodies.release(self._holder, self._body_bytes)
        self.service.waiting_slots.discard(self)

    @property
    def is_waiting(self) -> bool:
        return self in self.service.waiting_slots

    async def read_body(self, request: Request) -> bytes:
        """Read the request's body. A large body counts against a quota until the slot is left."""

        def take_room(size: int) -> None:
            if (more := size - _SMALL_BODY - self._body_bytes) > 0:
                self._quotas.bodies.take(self._holder, more)
                self._body_bytes += more

        limits, began = self.service.limits, time.monotonic()
        body = await read_body(request, limits.body, limits.body_seconds, take_room)
        if time.monotonic() > began + _SLOW_BODY_SECONDS:
            await self.check_token()  # or a client could hold a request back past a revocation
        return body

    async def check_token(self) -> None:
        """Raise HttpError if the token has been revoked or has expired since the request began."""
        service = self.service
        if not await service.store.read(self.caller, partial(service.tokens.get, self.token.id)):
            raise HttpError(401, "unauthenticated", _INVALID_TOKEN)

    def call_options(self, patience: float) -> CallOptions:
        """Return the options for a call that is made with this slot's caller."""
        return CallOptions(
            patience=patience,
            ask=lambda *_: None,  # approvers find the request in the inbox
            holds_queue=False,
            outlives_caller=True,
            before_wait=self.start_waiting,
            after_wait=self.stop_waiting,
        )

    def start_waiting(self) -> None:
        if self.is_waiting:  # a wait that was cancelled is followed by no `stop_waiting`
            return None
        try:
            self._quotas.waiting.take(self._holder)
        except HttpError as error:
            return self._cancel(error)
        self._quotas.running.release(self._holder)
        self.service.waiting_slots.add(self)
        return self.cancel_if_unwanted()

    async def stop_waiting(self) -> None:
        """Wait for room to run, since one grant can release more calls than may run at once."""
        while self.is_waiting and not self.caller.cancelled:
            with contextlib.suppress(HttpError):
                self._quotas.running.take(self._holder)
                self._quotas.waiting.release(self._holder)
                self.service.waiting_slots.remove(self)
                break
            await self.caller.sleep(_BUSY_PAUSE)
        try:
            await self.check_token()
        except (HttpError, StoreError) as error:
            self._cancel(error if isinstance(error, HttpError) else store_unavailable())

    def cancel_if_unwanted(self) -> None:
        """Cancel the caller if the node is stopping or the client has left."""
        if self.service.stopping:
            message = "This node is stopping, so the call did not run. Send it again."
            self._cancel(HttpError(503, "stopping", message, retry_after=1))
        elif self.client_has_left:
            self.caller.cancel()

    def _cancel(self, error: HttpError) -> None:
        self.error = error
        self.caller.cancel()
