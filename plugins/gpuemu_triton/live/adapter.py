"""Sampling a kernel's launches. The kernel stays the object that it was: only its `run` is shadowed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from triton.runtime.jit import KernelInterface

from gpuemu_core.sdk.basics import KernelFault, ValidationError
from gpuemu_core.sdk.kernels import (
    DeviceRecord,
    LiveAdapter,
    Unchecked,
    Verdict,
    Witness,
)
from gpuemu_core.sdk.live import KEYS, LiveSite, Retry, judge_stopped
from gpuemu_device.recording import emulating
from gpuemu_triton.live.capture import Capture, Launched

Judge = Callable[[Launched], Verdict]


class TritonLive(LiveAdapter):
    framework = "torch"

    def witness(self, inputs: Sequence[Any], limit: float) -> Witness | None:
        if (session := emulating()) is None:
            return None
        from gpuemu_triton.live.witness import CallSession

        return CallSession(session, inputs, limit)

    def wrap(self, kernel: Any, site: LiveSite) -> Any:
        """Below any autotuner and heuristics, a launch has its final arguments, and their hooks have run."""
        if not isinstance(kernel, KernelInterface):
            return None
        function = kernel
        while isinstance(getattr(function, "fn", None), KernelInterface):
            function = function.fn
        function.run = _sampling(function, site, functools.partial(_judge, site, set()))
        return kernel


def _sampling(function: Any, site: LiveSite, judge_launch: Judge) -> Callable[..., Any]:
    kind = type(function)  # Its method is looked up at each launch, since sessions replace it.
    sampler = site.sampler

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return kind.run(function, *args, **kwargs)
        is_quiet = next(sampler.counter) < sampler.due_at
        try:
            key = _key_of(args, kwargs)
            is_quiet = key in sampler.seen and is_quiet
        except Exception:  # noqa: BLE001 - Triton says what is wrong with the arguments, if anything is
            key, is_quiet = None, False
        if not is_quiet:
            sampler.uncount()  # `due` counts it again
            if not _is_trial() and site.due(key):
                return _checked_launch(function, site, judge_launch, args, kwargs)
        return kind.run(function, *args, **kwargs)

    return run


def _key_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Most arguments are integers, which are their own keys. A grid's function is new at every launch."""
    grid = kwargs["grid"]
    values = [value for value in (*args, *kwargs.values()) if value is not grid]
    keys = [value if type(value) is int else KEYS[type(value)](value) for value in values]
    return *keys, *kwargs, None if callable(grid) else tuple(grid)


def _is_trial() -> bool:
    """Copies made during a trial would be timed with it, and could change which config wins."""
    if (session := emulating()) is not None:
        return session.tuning.in_trial
    frame = sys._getframe(1)
    while frame.f_code.co_name == "run" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "kernel_call" and frame.f_code.co_filename.endswith("autotuner.py")


def _checked_launch(
    function: Any, site: LiveSite, judge_launch: Judge, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    grid: Any = kwargs.get("grid")
    begun: Capture | Exception = Unchecked("not launched by Triton's compiler")

    def capturing(bound: dict[str, Any]) -> Any:
        # Triton asks for the grid last of all, so nothing comes between this copy and the launch.
        nonlocal begun
        sizes = grid(bound) if callable(grid) else grid
        try:
            begun = Capture(bound, sizes, unlimited=site.mode == "raise")
        except Exception as error:  # noqa: BLE001 - counted below; the launch goes ahead
            begun = error
        return sizes

    try:
        compiled = type(function).run(function, *args, **{**kwargs, "grid": capturing})
    except BaseException as error:
        if isinstance(error, KernelFault) and isinstance(begun, Capture):
            # The caller gets the device's own error, and may well catch it.
            stopped = functools.partial(judge_stopped, DeviceRecord(findings=[error]))
            with contextlib.suppress(ValidationError):
                site.submit_task(stopped, begun.finish(None).forms, 0)
        else:
            site.error(Retry("the kernel raised"))
        raise
    try:
        if isinstance(begun, Exception):
            raise begun
        if compiled is None:
            raise Unchecked("not launched by Triton's compiler")
        launched = begun.finish(compiled)
    except Exception as error:  # noqa: BLE001 - counted and logged once
        site.error(error)
    else:
        site.submit_task(functools.partial(judge_launch, launched), launched.forms, launched.nbytes)
    return compiled


def _judge(site: LiveSite, dependent: set[str], launched: Launched) -> Verdict:
    """On the worker, which also pays for these imports."""
    from gpuemu_triton.live import replay, roles, written

    analysis = roles.analyse(launched)
    seen = roles.observation(launched, analysis)
    if not site.request.is_bare:
        return written.judge_written(launched, analysis, seen, site.request, dependent)
    return replay.judge_replay(launched, analysis, seen)
