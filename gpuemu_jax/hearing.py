"""Who is told what a Pallas kernel did: the case that is being fuzzed, and live calls that are being checked."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import jax

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_core.sdk.kernels import DeviceRecord, Report, Witness
from gpuemu_core.sdk.live import LOG, with_reports

Finding = KernelFault | Unsupported | Warning


class Listener:
    """Hears the launches of one call, which must all be right on the same device."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._ruled_out: dict[str, KernelFault | None] = {}

    def rule_out(self, chips: Mapping[str, KernelFault | None]) -> None:
        """Each with the launch's fault there, or None if it was not written for that chip."""
        for chip, fault in chips.items():
            self._ruled_out[chip] = self._ruled_out.get(chip) or fault
        fault = next(filter(None, self._ruled_out.values()), None)
        if fault and len(self._ruled_out) > 1:
            message = f"{fault}. Another kernel of the same call rules out the other device"
            self.report(KernelFault(fault.kind, message, fault.details))
            self._ruled_out.clear()


# One for each call that is being fuzzed. Not per thread: kernels run on XLA's threads.
_fuzzed: list[Listener] = []
# Of the live calls that this thread is inside. Another thread's fault is no fault of theirs.
_watching: ContextVar[tuple[Listener, ...]] = ContextVar("gpuemu_listeners", default=())
_watching_anywhere: list[Listener] = []
# Part of every key of JAX's caches: a kernel that was compiled for nobody to hear is compiled again.
_compiled_for = jax.make_user_context(default_value=None)


def is_fuzzing() -> bool:
    return bool(_fuzzed)


def listeners() -> list[Listener]:
    is_xlas = isinstance(threading.current_thread(), threading._DummyThread)
    return [*(_watching_anywhere if is_xlas else _watching.get()), *_fuzzed[-1:]]


def tell(finding: Finding) -> None:
    for listener in listeners():
        listener.report(finding)


@contextlib.contextmanager
def fuzzing(report: Report) -> Iterator[None]:
    _fuzzed.append(Listener(report))
    try:
        with _compiled_for("a campaign"):
            yield
    finally:
        _fuzzed.pop()


def as_when_watched() -> contextlib.AbstractContextManager[object]:
    """Compiling again costs time, so it waits until JAX has loaded its interpreters to lower some kernel."""
    has_interpreted = "jax._src.pallas.mosaic_gpu.interpret" in sys.modules
    if has_interpreted and jax.default_backend() == "cpu":
        return _compiled_for("a live call")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


class PallasWitness(Witness):
    """Hears of a live call's faults, which its wrapper may catch."""

    def __init__(self) -> None:
        self._heard: list[Finding] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        listener = Listener(self._heard.append)
        token = _watching.set((*_watching.get(), listener))
        _watching_anywhere.append(listener)
        try:
            with as_when_watched():
                yield
        finally:
            _watching_anywhere.remove(listener)
            _watching.reset(token)

    def record(self) -> DeviceRecord:
        found = with_reports(DeviceRecord(), self._heard)
        for warning in found.warnings:
            _log_once(warning)
        return found


@functools.lru_cache(maxsize=1024)
def _log_once(warning: str) -> None:
    """A live call that passes has no report to say this in."""
    LOG.warning("gpuemu: %s", warning)
