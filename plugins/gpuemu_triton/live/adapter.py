"""Sampling a kernel's launches. The kernel stays the object that it was: only its `run` is shadowed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from triton.runtime.jit import KernelInterface

from gpuemu_core.sdk.basics import KernelFault, ValidationError
from gpuemu_core.sdk.kernels import (
    DeviceRecord,
    Form,
    Function,
    LaunchListener,
    LiveAdapter,
    NotNow,
    Unchecked,
    Verdict,
    Witness,
)
from gpuemu_core.sdk.live import KEYS, Finding, LiveSite, Retry, judge_stopped
from gpuemu_core.sdk.saving import Saving, Unsaved
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda.storage import dtype_name
from gpuemu_triton.live import onlooker
from gpuemu_triton.live.capture import Capture, Launched
from gpuemu_triton.live.judging import judge_launch

Judge = Callable[[Launched], Verdict]


class TritonLive(LiveAdapter):
    framework = "torch"

    def witness(self, inputs: Sequence[Any], limit: float) -> Witness | None:
        if (session := emulating()) is None:
            return None
        from gpuemu_triton.live.witness import CallSession

        return CallSession(session, inputs, limit)

    def launches(self, launched: LaunchListener) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if emulating() else onlooker.launches(launched)

    def wrap(self, kernel: Any, site: LiveSite) -> Any:
        """Below any autotuner and heuristics, a launch has its final arguments, and their hooks have run."""
        if not isinstance(kernel, KernelInterface):
            return None
        function = kernel
        while isinstance(getattr(function, "fn", None), KernelInterface):
            function = function.fn
        # The class's method is looked up at each launch, since sessions replace it.
        function.run = sampling(site, lambda *args, **kwargs: type(function).run(function, *args, **kwargs))
        return kernel


def sampling(site: LiveSite, launch: Function) -> Function:
    """A stand-in for `launch`, which is a kernel's `run`."""
    sampler, judge = site.sampler, functools.partial(judge_launch, site.request, set())
    site.saving = functools.partial(_save, site)

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):
            return launch(*args, **kwargs)
        is_quiet = next(sampler.counter) < sampler.due_at
        try:
            key = _key_of(args, kwargs)
            is_quiet = key in sampler.seen and is_quiet
        except Exception:  # noqa: BLE001 - Triton says what is wrong with the arguments, if anything is
            key, is_quiet = None, False
        if not is_quiet:
            sampler.uncount()  # `due` counts it again
            if not _is_trial() and site.due(key):
                if site.request.kind is not None and emulating() is not None:
                    return _emulated_launch(launch, site, args, kwargs)
                return _checked_launch(launch, site, judge, args, kwargs)
        return launch(*args, **kwargs)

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
    while frame.f_code.co_name in ("run", "<lambda>") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "kernel_call" and frame.f_code.co_filename.endswith("autotuner.py")


def _emulated_launch(launch: Function, site: LiveSite, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The launch runs under the very checks that a replay would make, so nothing is copied or run again."""
    forms = {}
    for name, value in (*zip(site.kernel.arg_names, args, strict=False), *kwargs.items()):
        if isinstance(value, torch.Tensor):
            forms[name] = Form(tuple(value.shape), dtype_name(value.dtype), value.stride(), "emulated")
    try:
        compiled = launch(*args, **kwargs)
    except BaseException as error:
        _stopped(
            site, error, forms, _afterwards(site, args, kwargs) if isinstance(error, KernelFault) else None
        )
        raise
    if torch.cuda.is_current_stream_capturing():
        site.error(NotNow("capturing a CUDA graph"))
    else:
        site.submit_task(lambda: Verdict("pass"), forms, 0)
    return compiled


def _afterwards(site: LiveSite, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launched | None:
    """A launch that the device stopped, with its memory as it left it."""
    try:
        given = {name: value for name, value in kwargs.items() if name in site.kernel.arg_names}
        bound = site.kernel.signature.bind(*args, **given)
        bound.apply_defaults()
        grid = kwargs["grid"](dict(bound.arguments)) if callable(kwargs["grid"]) else kwargs["grid"]
        return Capture(bound.arguments, grid, unlimited=False, lends=True).finish(None)
    except Exception:  # noqa: BLE001 - the failure is stored without it
        return None


def _stopped(
    site: LiveSite, error: BaseException, forms: Mapping[str, Form] | None, launched: Launched | None
) -> None:
    """The caller gets the device's own error, and may well catch it."""
    if isinstance(error, KernelFault) and forms is not None:
        with contextlib.suppress(ValidationError):
            verdict = functools.partial(judge_stopped, DeviceRecord(findings=[error]))
            site.submit_task(_Task(verdict, launched), forms, 0)
    else:
        site.error(Retry("the kernel raised"))


def _checked_launch(
    launch: Function, site: LiveSite, judge: Judge, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    grid: Any = kwargs.get("grid")
    begun: Capture | Exception = Unchecked("not launched by Triton's compiler")

    def capturing(bound: dict[str, Any]) -> Any:
        # Triton asks for the grid last of all, so nothing comes between this copy and the launch.
        nonlocal begun
        sizes = grid(bound) if callable(grid) else grid
        try:
            begun = Capture(bound, sizes, unlimited=site.mode == "raise", lends=site.request.is_bare)
        except Exception as error:  # noqa: BLE001 - counted below; the launch goes ahead
            begun = error
        return sizes

    try:
        compiled = launch(*args, **{**kwargs, "grid": capturing})
    except BaseException as error:
        is_fault = isinstance(error, KernelFault) and isinstance(begun, Capture)
        stopped = cast(Capture, begun).finish(None) if is_fault else None
        _stopped(site, error, stopped.forms if stopped else None, stopped)
        raise
    try:
        if isinstance(compiled, Exception):  # why it cannot be described
            raise compiled
        if isinstance(begun, Exception):
            raise begun
        if compiled is None:
            raise Unchecked("not launched by Triton's compiler")
        launched = begun.finish(compiled)
    except Exception as error:  # noqa: BLE001 - counted and logged once
        site.error(error)
    else:
        site.submit_task(_Task(functools.partial(judge, launched), launched), launched.forms, launched.nbytes)
    return compiled


@dataclass(frozen=True)
class _Task:
    """A launch's verdict, and the launch for the store."""

    verdict: Callable[[], Verdict]
    launched: Launched | None

    def __call__(self) -> Verdict:
        return self.verdict()


def _save(site: LiveSite, finding: Finding, check: Any) -> Saving:
    from gpuemu_triton.live.saved import save_launch

    if check.task.launched is None:
        raise Unsaved("its arguments could not be copied")
    return save_launch(site, check.task.launched)
