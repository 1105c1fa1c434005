"""Waiting for a person's answer, with no thread and no polling."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from starlette.requests import Request

from gateway.server.changes import Watch
from gateway.server.refusal import Refused
from gateway.server.service import Service

_BUSY_PAUSE = 0.1


async def until_answered(
    service: Service, holder: str, id: str, watch: Watch, deadline: float, gone: Callable[[], bool]
) -> bool:
    """Whether the request has been answered or has run out. If so, a running place is free."""

    def time_left() -> float:
        request = service.store.requests.find(id)
        return request.expires - service.store.now() if request and request.state == "open" else 0

    def wanted() -> bool:
        return not (service.stopping or gone()) and time.monotonic() < deadline

    while wanted():
        try:
            left = await service.run(time_left, holder)
        except Refused:  # one grant can answer more requests than may run at once
            await asyncio.sleep(_BUSY_PAUSE)
            continue
        if left <= 0:
            return not (service.stopping or gone())
        await watch.wait(min(left, deadline - time.monotonic()))
    return False


@contextlib.contextmanager
def on_hang_up(request: Request, callback: Callable[[], object]) -> Iterator[Callable[[], bool]]:
    """Gives a test for whether the client has left."""

    async def listen() -> None:
        with contextlib.suppress(Refused):
            while (await request.receive())["type"] != "http.disconnect":
                pass
        callback()

    listener = asyncio.ensure_future(listen())
    try:
        yield listener.done
    finally:
        listener.cancel()
