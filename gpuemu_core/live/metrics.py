"""Prometheus counters: in the default registry of a program that uses prometheus_client, and at an address."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from gpuemu_core.base.errors import missing_extra, one_line
from gpuemu_core.base.imports import when_imported
from gpuemu_core.live.config import Config
from gpuemu_core.live.log import say
from gpuemu_core.live.shared_counts import Series, SharedCounts
from gpuemu_core.live.tallies import TALLIES, Tally, stats
from gpuemu_core.live.worker import WORKER

_COUNTERS = {
    "calls": ("Calls of a watched kernel.", ()),
    "checks": ("Calls that were judged.", ("status",)),
    "verdicts": ("Passes and failures, on real and on generated inputs.", ("inputs", "status")),
    "skipped": ("Calls that were due and could not be checked.", ("reason",)),
    "check_seconds": ("Time spent copying and judging.", ()),
}
# Other processes hear of this one's counts each second, or less often where it has more kernels than this.
_KERNELS_A_SECOND = 40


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
            for series, value in _series().items():
                if series[0] in self._counters and value > self._published.get(series, -1):
                    self._counters[series[0]].labels(*series[1:]).inc(value - self._published.get(series, 0))
                    self._published[series] = value


class _Endpoint:
    """One of the processes that were given this address serves the sum. If it dies, another takes over."""

    def __init__(self, host: str, port: int) -> None:
        self._client = importlib.import_module("prometheus_client")
        self._host, self._port, self._server, self._lock = host, port, None, threading.Lock()
        self._shared: SharedCounts | None = None
        self._refusals, self._advice = 0, ""
        try:
            self._shared = SharedCounts(host, port)
        except OSError as error:
            self._advice = (
                f"; workers cannot share it ({one_line(error)}), so point TMPDIR or "
                "PROMETHEUS_MULTIPROC_DIR at a folder that they can all write to"
            )

    def forget(self) -> None:
        self._lock = threading.Lock()
        if self._server is not None:  # Left open, it would keep the port after the parent's death.
            self._server.socket.close()
            self._server = None
        if self._shared is not None:
            self._shared.after_fork()

    def publish(self) -> None:
        if self._shared is not None and not _is_multiprocess():
            with self._lock:
                self._shared.write(_series())

    def serve(self) -> None:
        with self._lock:
            if self._server is not None or (self._shared is not None and not self._shared.elect()):
                return
            registry = self._client.CollectorRegistry()
            if _is_multiprocess():
                importlib.import_module("prometheus_client.multiprocess").MultiProcessCollector(registry)
            else:
                registry.register(self)
            try:
                self._server = self._client.start_http_server(self._port, self._host, registry)[0]
            except (OSError, ValueError) as error:
                if self._shared is not None:
                    self._shared.resign()
                # A dying worker frees its lock a moment before its port.
                self._refusals += 1
                is_sure = self._refusals > 1 or time.monotonic() < _clock["started"] + 1
                if is_sure and (self._shared is not None or not _is_multiprocess()):
                    address = f"GPUEMU_METRICS_ADDRESS={self._host}:{self._port}"
                    _complain(f"{address} cannot be served: {one_line(error)}{self._advice}")

    def collect(self) -> Iterator[Any]:
        """This process's default registry, with gpuemu's counters summed over all."""
        ours = tuple(f"gpuemu_{name}" for name in _COUNTERS)
        yield from (family for family in self._client.REGISTRY.collect() if family.name not in ours)
        total = _series() if self._shared is None else self._shared.added_to(_series())
        make = importlib.import_module("prometheus_client.core").CounterMetricFamily
        for name, (meaning, labels) in _COUNTERS.items():
            family = make(f"gpuemu_{name}", meaning, labels=["kernel", *labels])
            for series, value in total.items():
                if series[0] == name:
                    family.add_metric(series[1:], value)
            yield family


_publishers: list[_Publisher | _Endpoint] = []
_clock = {"started": 0.0, "publish_at": 0.0, "serve_at": 0.0, "failures": 0.0}


def start(config: Config) -> None:
    _wait_for_client()
    if config.metrics_address:
        _open_endpoint(*config.metrics_address)


def publish() -> None:
    for publisher in _publishers:
        try:
            publisher.publish()
        except Exception as error:  # noqa: BLE001 - a full disk must not end the worker
            _complain(one_line(error))


def _tick() -> None:
    now = time.monotonic()
    if now >= _clock["publish_at"] or Tally.failing != _clock["failures"]:
        _clock.update(failures=Tally.failing, publish_at=now + max(1.0, len(TALLIES) / _KERNELS_A_SECOND))
        publish()
    if now >= _clock["serve_at"]:
        _clock["serve_at"] = now + 1.0
        _serve()


def _serve() -> None:
    for endpoint in _publishers:
        try:
            if isinstance(endpoint, _Endpoint):
                endpoint.serve()
        except Exception as error:  # noqa: BLE001 - as when its folder has been cleaned away
            _complain(one_line(error))


def _series() -> Series:
    series: dict[tuple[str, ...], float] = {}
    for kernel, counts in stats().items():
        series |= {
            ("calls", kernel): counts.calls,
            ("check_seconds", kernel): counts.seconds,
            ("checks", kernel, "pass"): counts.passed,
            ("checks", kernel, "fail"): counts.failed,
            ("checks", kernel, "inconclusive"): counts.inconclusive,
            ("verdicts", kernel, "real", "pass"): counts.passed - counts.generated_passed,
            ("verdicts", kernel, "real", "fail"): counts.failed - counts.generated_failed,
        }
        if counts.generated:
            series["verdicts", kernel, "generated", "pass"] = counts.generated_passed
            series["verdicts", kernel, "generated", "fail"] = counts.generated_failed
        series |= {("skipped", kernel, reason): count for reason, count in counts.skipped.items()}
    return series


@functools.cache
def _wait_for_client() -> None:
    # Importing it ourselves could come before the program has chosen multiprocess mode.
    when_imported("prometheus_client", _register)


def _register(client: ModuleType) -> None:
    try:
        _add(_Publisher(client))
    except Exception as error:  # noqa: BLE001 - this runs inside the program's own import
        _complain(one_line(error))
    if _is_multiprocess():
        WORKER.add_tick(_tick)


@functools.cache
def _open_endpoint(host: str, port: int) -> None:
    try:
        _add(_Endpoint(host, port))
    except ImportError:
        _complain(f"GPUEMU_METRICS_ADDRESS is set, but {missing_extra('prometheus-client', 'metrics')}")
        return
    _clock["started"] = time.monotonic()
    _serve()
    WORKER.add_tick(_tick)


def _add(publisher: _Publisher | _Endpoint) -> None:
    _publishers.append(publisher)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=publisher.forget)


def _is_multiprocess() -> bool:
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ


@functools.cache
def _complain(message: str) -> None:
    say(logging.WARNING, f"no metrics: {message}")
