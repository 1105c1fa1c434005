"""The async driver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from gateway.base import threads
from gateway.base.caller import Caller

T = TypeVar("T")


async def in_thread(work: Callable[[Caller], T]) -> T:
    """Run the synchronous pipeline for an async caller.

    Cancelling tells the work to stop, and waits until it has settled its records.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    caller = Caller(loop)
    ended: list[tuple[Any, BaseException | None]] = []
    signal = asyncio.Event()

    def done(value: Any, error: BaseException | None) -> None:
        ended.append((value, error))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(signal.set)

    threads.start(lambda: work(caller), done)
    try:
        await signal.wait()
    except asyncio.CancelledError:
        caller.cancel()
        while not ended:  # anyio cancels again at every await
            with contextlib.suppress(asyncio.CancelledError):
                await signal.wait()
        raise
    value, error = ended[0]
    if error is not None:
        raise error
    result: T = value
    return result
