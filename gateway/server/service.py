"""What every route shares. A node keeps nothing here that another would need."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from starlette.requests import Request

from gateway.base import threads
from gateway.runtime.runtime import Runtime
from gateway.server.backlog import Backlog
from gateway.server.changes import Changes
from gateway.server.limits import SMALL_BODY, Limits, Places, RateLimiter
from gateway.server.metrics import Metrics
from gateway.server.refusal import Refused
from gateway.server.turns import Turns
from gateway.store.tokens import Role, Token, Tokens

T = TypeVar("T")

_FAILURES_AT_ONCE = 20


class NotInForce(Exception):
    """Raised on a thread. The door counts it as a failed sign-in."""


def bearer_secret(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


class Service:
    def __init__(self, engine: Runtime, url: str, limits: Limits) -> None:
        self.runtime, self.store, self.limits = engine, engine.store, limits
        self.url = url  # as clients know it, with no slash at the end
        self.tokens = Tokens(engine.store, engine.name)
        self.changes = Changes()
        self.backlog = Backlog(engine, limits.pending)
        self.turns = Turns(engine)
        self.bodies = Places(limits.bodies * limits.body, "large bodies in hand")
        self.running = Places(limits.running, "requests at work")
        self.waiting = Places(limits.waiting, "long polls and streams open")
        self.metrics = Metrics(engine, self.running, self.waiting)
        self.stopping = False  # once true, whatever waits should answer and end
        self._rate = RateLimiter(limits.rate, limits.burst_seconds, "requests with this token")
        self._failures = RateLimiter(
            limits.failures, _FAILURES_AT_ONCE / limits.failures, "failed sign-ins"
        )

    async def run(self, work: Callable[[], T], holder: str = "") -> T:
        """Do blocking work on a thread, in one of the `running` places."""
        with self.running.one(holder):
            return await on_thread(work)

    async def authenticate(self, request: Request, secret: str) -> Token:
        """The token or sign-in, within its rate. Raises Refused, with 401 or 429."""
        holder = self.admit(request, secret)
        token = await self.run(lambda: self.tokens.find(secret), holder)
        if token is None:
            raise self.failed(request)
        return token

    @contextlib.asynccontextmanager
    async def body(self, request: Request, holder: str, secret: str = "") -> AsyncIterator[bytes]:
        """It takes up room until the block ends. Give `secret` if that has yet to be looked up."""
        body, held = bytearray(), 0
        try:
            async for piece in request.stream():
                body += piece
                if (more := len(body) - SMALL_BODY - held) > 0:
                    if secret and not held:  # or revoked tokens could take all the room
                        await self._require_in_force(secret, holder)
                    self.bodies.take(holder, more)
                    held += more
            whole = bytes(body)
            body.clear()
            yield whole
        finally:
            self.bodies.leave(holder, held)

    async def _require_in_force(self, secret: str, holder: str) -> None:
        if await self.run(lambda: self.tokens.find(secret), holder) is None:
            raise NotInForce

    def require_to_go_on(self, token: Token) -> None:
        """Blocking. For a call that has had to wait before it could start."""
        if self.stopping:
            message = "This node is stopping, so the call did not run. Send it again."
            raise Refused(503, "stopping", message, retry_after=1)
        if self.tokens.get(token.id) is None:
            raise NotInForce

    def bearer(self, secret: str, roles: tuple[Role, ...]) -> Token:
        """Blocking. The token behind an `Authorization` header, if it has one of these roles."""
        token = self.tokens.find(secret)
        if token is None or token.parent:
            raise NotInForce
        if token.role not in roles:
            wanted = " or ".join(f"an {role}'s" for role in roles)
            raise Refused(403, "forbidden", f"This needs {wanted} token, not an {token.role}'s.")
        return token

    def admit(self, request: Request, secret: str) -> str:
        """What can be checked without the store. Returns the name that its limits go by.

        So made-up secrets cost little, and no number of them locks a real one out.
        """
        if (holder := self.tokens.digest_if_genuine(secret)) is None:
            raise self.failed(request, missing=not secret)
        self._rate.take(holder)
        return holder

    def failed(self, request: Request, *, missing: bool = False) -> Refused:
        """Counts a failed sign-in, and gives the answer to it."""
        try:
            self._failures.take(request.client.host if request.client else "")
        except Refused as too_many:
            return too_many
        why = "The token is unknown, revoked or expired."
        if missing:
            why = "Send a token, as `Authorization: Bearer TOKEN`."
        return Refused(401, "unauthenticated", f"{why} `gateway tokens create` makes one.")

    def stop(self) -> None:
        self.stopping = True
        self.changes.wake_all()


def on_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """The work is never told to stop: a call that has started ends as it would have."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(value: Any, error: BaseException | None) -> None:
        if future.cancelled():
            return
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    def done(value: Any, error: BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, value, error)

    threads.start(work, done)
    return future
