"""For whoever runs the service: health, metrics, and what a token is."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.base.errors import StoreError
from gateway.server import metrics
from gateway.server.api import shapes
from gateway.server.api.operation import EVERYBODY, Asked, Operation, as_json
from gateway.server.door import HEALTH_PATHS
from gateway.server.service import Service, on_thread

_FRESH_FOR = 0.25
_PATIENCE = 2.0


def describe_token(asked: Asked) -> Any:
    """Describe the token that you sent."""
    return asked.token.described()


def get_metrics(asked: Asked) -> Response:
    """Get this node's metrics, for Prometheus."""
    text = asked.service.metrics.text(asked.service.backlog.count())
    return Response(text, media_type=metrics.CONTENT_TYPE)


OPERATIONS = (
    Operation("GET", "/v1/me", EVERYBODY, describe_token, shapes.Me),
    Operation("GET", "/metrics", ("auditor",), get_metrics, "text/plain"),
)


class _Readiness:
    """Anybody may ask, so all who do share one test of the store."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._test: asyncio.Future[bool] | None = None
        self._stale_at = 0.0

    async def answer(self, request: Request) -> Response:
        if self._test is None or (self._test.done() and time.monotonic() > self._stale_at):
            self._test, self._stale_at = on_thread(self._can_write), time.monotonic() + _FRESH_FOR
        done, _ = await asyncio.wait([self._test], timeout=_PATIENCE)
        if done and done.pop().result() and not self._service.stopping:
            return as_json({"status": "ok"})
        return as_json({"status": "unavailable"}, 503, {"retry-after": "1"})

    def _can_write(self) -> bool:
        store = self._service.store
        try:
            store.database.check_present()
            store.catch_up()
            with store.transaction():
                store.database.change("DELETE FROM tokens WHERE id = ''")
        except StoreError:
            return False
        return True


async def _alive(request: Request) -> Response:
    return as_json({"status": "ok"})


def health_routes(service: Service) -> list[Route]:
    return list(map(Route, HEALTH_PATHS, (_alive, _Readiness(service).answer)))
