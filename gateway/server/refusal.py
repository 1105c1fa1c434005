"""Why a request is not served."""

from __future__ import annotations

import math

from starlette.responses import Response

from gateway.base.jsonvalue import dump


class Refused(Exception):
    """Raise it anywhere in a request. `code` is for programs, and is one of a fixed few."""

    def __init__(self, status: int, code: str, message: str, *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.message = message.encode(errors="backslashreplace").decode()
        self.headers = {"retry-after": str(math.ceil(retry_after))} if retry_after else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    def response(self) -> Response:
        body = dump({"error": self.code, "message": self.message})
        return Response(body, self.status, self.headers, "application/json")


def store_is_away() -> Refused:
    """The cause names files and hosts, so it goes to the operator alone."""
    message = "The gateway's store can't be used, so nothing can run. Try again shortly."
    return Refused(503, "store_unavailable", message, retry_after=1)
