"""One node's Prometheus metrics. No label takes a value that a client can choose."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest
from starlette.responses import Response

from gateway.core.types import Result
from gateway.runtime.runtime import Runtime

Count = Callable[[], int]

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 60)


class Metrics:
    def __init__(self, runtime: Runtime, running: Count, waiting: Count, pending: Count) -> None:
        self._runtime = runtime
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "gateway_http_request_seconds",
            "Time until a response began, any long poll included.",
            ("route", "status"),
            registry=registry,
            buckets=_BUCKETS,
        )
        self._results = Counter(
            "gateway_results", "Results handed to agents.", ("tool", "status"), registry=registry
        )
        for name, meaning, read in (
            ("running_requests", "Requests at work.", running),
            ("waiting_requests", "Queued calls, long polls and streams.", waiting),
            ("pending_approvals", "Calls that wait for a person, on all nodes.", pending),
        ):
            Gauge(f"gateway_{name}", meaning, registry=registry).set_function(read)

    def count_result(self, result: Result) -> None:
        listed = result.tool in self._runtime.policy.tools
        self._results.labels(result.tool if listed else "(unlisted)", result.status).inc()

    def response(self) -> Response:
        """This reads the store, so it may block."""
        return Response(generate_latest(self._registry), media_type=_CONTENT_TYPE)
