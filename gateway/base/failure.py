"""An exception as plain data, so that it is judged alike in the host and from a worker."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any

from gateway.base.errors import Transient
from gateway.base.text import shorten

_MAX_MESSAGE = 100_000


@dataclass(frozen=True, slots=True)
class Failure:
    types: tuple[str, ...]  # `module.Name` of its class, then of each base
    message: str
    http_status: int | None = None
    retry_after: float | None = None
    nothing_changed: bool = False
    reason_types: tuple[str, ...] = ()  # of the error that urllib wraps

    @property
    def name(self) -> str:
        return self.types[0].rpartition(".")[2] if self.types else "Exception"


def describe(error: BaseException) -> Failure:
    try:
        message = str(error)
    except Exception:
        message = ""
    message = shorten(message, _MAX_MESSAGE).encode(errors="backslashreplace").decode()
    types = _type_names(error)
    if isinstance(error, Transient):
        return Failure(types, message, None, error.retry_after, bool(error.nothing_changed))
    status = retry_after = reason = None
    # These attributes are other people's properties, and may raise anything.
    with contextlib.suppress(Exception):
        reason = getattr(error, "reason", None)
        response = getattr(error, "response", None)
        carrier = error if response is None else response
        code = getattr(carrier, "status_code", None) or getattr(carrier, "status", None)
        if isinstance(code, int) and 100 <= code <= 599:
            status = int(code)
            retry_after = _retry_after(getattr(carrier, "headers", None) or {})
    wrapped = _type_names(reason) if isinstance(reason, BaseException) else ()
    return Failure(types, message, status, retry_after, False, wrapped)


def _type_names(error: BaseException) -> tuple[str, ...]:
    return tuple(f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__[:-1])


def _retry_after(headers: Any) -> float | None:
    if milliseconds := headers.get("retry-after-ms"):
        return float(milliseconds) / 1000
    value = headers.get("retry-after") or headers.get("Retry-After")
    if not value:
        return None
    try:
        return float(value)
    except ValueError:
        from email.utils import parsedate_to_datetime

        return max(0.0, float(parsedate_to_datetime(value).timestamp()) - time.time())
