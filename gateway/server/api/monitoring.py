"""The operations for watching the service: its log, budgets, metrics and health."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.audit.calls import summary
from gateway.base.async_caller import AsyncCaller
from gateway.base.errors import StoreError
from gateway.server import queries
from gateway.server.api import schemas
from gateway.server.api.operation import ApiRequest, Operations, as_response
from gateway.server.errors import HttpError
from gateway.server.middleware import HEALTH_PATHS
from gateway.server.service import Service
from gateway.store.tokens import PEOPLE, ROLES

OPERATIONS = Operations()

_FRESH_SECONDS = 0.25
_PROBE_TIMEOUT = 2.0


@OPERATIONS.add("GET /v1/me", ROLES, schemas.Me)
async def describe_token(api: ApiRequest) -> Any:
    """Describe the token that you sent."""
    return api.token.described()


@OPERATIONS.add("GET /v1/budgets", PEOPLE, schemas.Budgets)
def list_budgets(api: ApiRequest) -> Any:
    """Show each budget's limit, what is spent and what running calls hold."""
    return {"budgets": queries.budgets(api.runtime, api.token)}


@OPERATIONS.add("GET /v1/log", ("auditor",), schemas.Log, query=schemas.LogQuery)
def search_log(api: ApiRequest) -> Any:
    """Search the policy's calls, newest first. Secrets are masked."""
    calls, cursor = queries.log_page(api.runtime, api.token, api.query)
    return {"calls": calls, "next": cursor}


@OPERATIONS.add("GET /v1/log/{id}", ("auditor",), schemas.Story, statuses={404: "No such call."})
def get_story(api: ApiRequest) -> Any:
    """Show one call, with all of its records."""
    if not (records := queries.records_of(api.runtime, api.token, api.path["id"])):
        raise HttpError(404, "not_found", "The log has no such call.")
    return {"call": summary(api.runtime.store, records), "records": records}


@OPERATIONS.add("GET /metrics", ("auditor",), "text/plain")
def get_metrics(api: ApiRequest) -> Response:
    """Get this node's metrics, for Prometheus."""
    queries.require_unconfined(api.token, "Metrics")
    return api.slot.service.metrics.response()


class _Readiness:
    """Anybody may ask, so all requests share one probe of the store. It takes no quota."""

    def __init__(self, service: Service) -> None:
        self._service, self._stale_at = service, 0.0
        self._probe: asyncio.Future[bool] | None = None

    async def answer(self, request: Request) -> Response:
        if self._probe is None or (self._probe.done() and time.monotonic() > self._stale_at):
            self._probe = asyncio.ensure_future(AsyncCaller().offload(self._can_write))
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        done, _ = await asyncio.wait([self._probe], timeout=_PROBE_TIMEOUT)
        if done and done.pop().result() and not self._service.stopping:
            return as_response({"status": "ok"})
        return as_response({"status": "unavailable"}, 503, {"retry-after": "1"})

    def _can_write(self) -> bool:
        store = self._service.store
        try:
            store.database.check_present()
            store.retry_queue.flush()
            with store.transaction():
                store.database.change("DELETE FROM tokens WHERE id = ''")
        except StoreError:
            return False
        return True


def health_routes(service: Service) -> list[Route]:
    alive, ready = HEALTH_PATHS
    return [
        Route(alive, as_response({"status": "ok"}), methods=["GET"]),
        Route(ready, _Readiness(service).answer),
    ]
