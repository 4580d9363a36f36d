"""The server's Prometheus metrics. No label holds a client's text, so their number is bounded."""

from __future__ import annotations

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from starlette.responses import Response


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("gpuemu_serve_requests", "Replies.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "gpuemu_serve_request_seconds", "Time to reply.", ["route"], registry=registry
        )
        self.checks = Counter("gpuemu_serve_checks", "Outputs judged.", ["op", "status"], registry=registry)
        self.collected = Counter("gpuemu_serve_collected", "New failure records.", registry=registry)
        self.admitted = Gauge("gpuemu_serve_in_flight", "Requests at work or waiting.", registry=registry)
        self._stored = Gauge("gpuemu_serve_store_bytes", "Size of the stored failures.", registry=registry)

    def reply(self, stored_bytes: int) -> Response:
        self._stored.set(stored_bytes)
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
