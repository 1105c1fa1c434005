"""The HTTP errors with which the service turns a request away."""

from __future__ import annotations

import math
from typing import Any

from starlette.responses import Response

from gateway.base.jsonvalue import dump


class HttpError(Exception):
    """Raise it anywhere in a request. `code` is for programs, and comes from a short fixed list."""

    def __init__(
        self, status: int, code: str, message: str, retry_after: float = 0, headers: Any = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.message = message.encode(errors="backslashreplace").decode()
        self.headers = (
            {"retry-after": str(math.ceil(retry_after))} if retry_after else dict(headers or {})
        )
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    def response(self) -> Response:
        body = dump({"error": self.code, "message": self.message})
        return Response(body, self.status, self.headers, "application/json")


def bad_request(message: str) -> HttpError:
    return HttpError(400, "bad_request", message)


def store_unavailable() -> HttpError:
    """The cause is left out, because it names files and hosts. Only the operator sees it."""
    message = "The gateway's store can't be used, so nothing can run. Try again shortly."
    return HttpError(503, "store_unavailable", message, retry_after=1)
