"""Prometheus counters, in the default registry of a program that uses prometheus_client."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpuemu_core.base.errors import missing_extra, one_line
from gpuemu_core.base.imports import when_imported
from gpuemu_core.live.config import LOG, Config
from gpuemu_core.live.tallies import stats
from gpuemu_core.live.worker import WORKER

_COUNTERS = {
    "calls": ("Calls of a decorated kernel.", ()),
    "checks": ("Calls that were judged.", ("status",)),
    "skipped": ("Calls that were due and could not be checked.", ("reason",)),
    "check_seconds": ("Time spent copying and judging.", ()),
}


class _Publisher:
    """Real counters, not a collector of its own: only they work in prometheus_client's multiprocess mode."""

    def __init__(self, client: ModuleType) -> None:
        self.forget()
        # Registered first, so that a scrape brings the counters up to date before it reads them.
        self._counters: dict[str, Any] = {}
        client.REGISTRY.register(self)
        for name, (meaning, labels) in _COUNTERS.items():
            self._counters[name] = client.Counter(f"gpuemu_{name}", meaning, ["kernel", *labels])

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._published: dict[tuple[str, ...], float] = {}

    def describe(self) -> list[Any]:
        return []

    def collect(self) -> list[Any]:
        self.publish()
        return []

    def publish(self) -> None:
        with self._lock:
            for series, value in _series():
                if series[0] in self._counters and value > self._published.get(series, -1):
                    self._counters[series[0]].labels(*series[1:]).inc(value - self._published.get(series, 0))
                    self._published[series] = value


_publishers: list[_Publisher] = []


def start(config: Config) -> None:
    _wait_for_client()
    if config.metrics_address:
        _serve(*config.metrics_address)


def publish() -> None:
    for publisher in _publishers:
        try:
            publisher.publish()
        except Exception as error:  # noqa: BLE001 - a full disk must not end the worker
            _complain(one_line(error))


def _series() -> Iterator[tuple[tuple[str, ...], float]]:
    for kernel, counts in stats().items():
        yield ("calls", kernel), counts.calls
        yield ("check_seconds", kernel), counts.seconds
        yield ("checks", kernel, "pass"), counts.passed
        yield ("checks", kernel, "fail"), counts.failed
        yield ("checks", kernel, "inconclusive"), counts.inconclusive
        yield from ((("skipped", kernel, reason), count) for reason, count in counts.skipped.items())


@functools.cache
def _wait_for_client() -> None:
    # Importing it ourselves could come before the program has chosen multiprocess mode.
    when_imported("prometheus_client", _register)


def _register(client: ModuleType) -> None:
    try:
        publisher = _Publisher(client)
    except Exception as error:  # noqa: BLE001 - this runs inside the program's own import
        _complain(one_line(error))
        return
    _publishers.append(publisher)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=publisher.forget)
    if _is_multiprocess():
        WORKER.set_tick(publish)


@functools.cache
def _serve(host: str, port: int) -> None:
    try:
        client = importlib.import_module("prometheus_client")
        registry = client.REGISTRY
        if _is_multiprocess():
            registry = client.CollectorRegistry()
            importlib.import_module("prometheus_client.multiprocess").MultiProcessCollector(registry)
        client.start_http_server(port, host, registry)
    except ImportError:
        _complain(f"GPUEMU_METRICS_ADDRESS is set, but {missing_extra('prometheus-client', 'metrics')}")
    except (OSError, ValueError) as error:
        # In multiprocess mode, whichever worker came first serves them all.
        if not (_is_multiprocess() and isinstance(error, OSError)):
            _complain(f"GPUEMU_METRICS_ADDRESS={host}:{port} cannot be served: {one_line(error)}")


def _is_multiprocess() -> bool:
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ


@functools.cache
def _complain(message: str) -> None:
    LOG.warning("gpuemu: no metrics: %s", message)
