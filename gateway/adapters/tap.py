"""Reads a streamed response as it passes to the SDK, and settles its bill when it ends."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from gateway.adapters import openai_chat
from gateway.adapters.billing import Bill
from gateway.adapters.wire import objects, plain
from gateway.base.caller import async_caller

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def tapped(response: Any, bill: Bill) -> Any:
    """Return a copy of a streamed response, which settles the bill when the stream ends."""
    headers = response.headers.copy()
    for name in ("content-encoding", "content-length"):  # the tap passes on decoded bytes
        headers.pop(name, None)
    return type(response)(
        response.status_code,
        headers=headers,
        stream=_stream_class(type(response).__module__.partition(".")[0])(response, bill),
        request=response._request,
        extensions=response.extensions,
        history=response.history,
    )


@functools.cache
def _stream_class(package: str) -> type:
    """OpenAI's SDK takes either httpx or httpx2, and each wants streams of its own class."""
    http = sys.modules[package]
    return type("Tap", (_Tap, http.SyncByteStream, http.AsyncByteStream), {})


class _Tap:
    def __init__(self, response: Any, bill: Bill) -> None:
        self._response = response
        self._bill = bill
        self._assembler = bill.route.wire.assembler()
        self._buffer = bytearray()
        self._ready = bytearray()
        self._several_choices = False
        self._events = 0
        self._was_refused = False  # its first event was an error, so no model has run
        self._over = False

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._response.iter_bytes():
            passed = self._read(chunk)
            # Settle first: an SDK stops reading at the last event.
            if self._over:
                self._settle()
            yield passed
        rest = self._rest()
        self._settle()
        yield rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_bytes():
            passed = self._read(chunk)
            if self._over:
                await self._asettle()
            yield passed
        rest = self._rest()
        await self._asettle()
        yield rest

    def close(self) -> None:
        # The garbage collector may call this inside a store's lock, so another thread settles.
        # If no thread can start, the worst case stays reserved.
        if self._bill.open and not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):
                thread = threading.Thread(target=self._settle, name="gateway-settle")
                thread.start()
                thread.join(1)
        self._response.close()

    async def aclose(self) -> None:
        try:
            await self._asettle()
        finally:
            await self._response.aclose()

    async def _asettle(self) -> None:
        if self._bill.open:
            with async_caller() as caller:
                await self._bill.store.offload(caller, self._settle)

    def _settle(self) -> None:
        if not self._bill.open:
            return
        if self._assembler.complete:
            self._bill.settle(self._assembler.response())
        elif self._was_refused:
            self._bill.release()
        else:
            self._bill.break_off(self._assembler.response())

    def _read(self, chunk: bytes) -> bytes:
        """Return the whole events that this chunk completes."""
        searched = max(len(self._buffer) - 3, 0)
        self._buffer += chunk
        ends = [match.end() for match in _EVENT_END.finditer(self._buffer, searched)]
        events = [bytes(self._buffer[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
        del self._buffer[: ends[-1] if ends else 0]
        self._ready += b"".join(map(self._pass, events))
        # Callers often stop at a chat's `finish_reason`, so that event waits for the usage.
        if self._assembler.complete and not self._over and not self._several_choices:
            return b""
        passed, self._ready = bytes(self._ready), bytearray()
        return passed

    def _rest(self) -> bytes:
        return bytes(self._ready) + self._pass(bytes(self._buffer))

    def _pass(self, raw: bytes) -> bytes:
        data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
        if data.strip() == b"[DONE]":
            self._over = True
            return raw
        try:
            event = plain(json.loads(data))
        except (ValueError, RecursionError):
            return raw  # for the SDK to judge
        if not isinstance(event, dict) or event.get("type") == "ping":
            return raw
        self._events += 1
        self._was_refused = self._events == 1 and "error" in (event.get("type"), *event)
        self._assembler.add(event)
        self._several_choices |= any(c.get("index") for c in objects(event.get("choices")))
        # A chat completion's usage follows its last choice, so only `[DONE]` ends it.
        if self._bill.route.wire is not openai_chat:
            self._over = self._assembler.complete and event.get("type") != "message_delta"
        elif self._bill.hides_usage and "usage" in event and not event.get("choices"):
            return b""  # the caller did not ask for usage, and expects a choice in each chunk
        return raw
