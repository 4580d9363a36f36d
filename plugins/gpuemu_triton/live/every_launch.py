"""GPUEMU_WATCH=auto: every kernel that is launched gets what the bare decorator would give it.

The class is changed, not its instances: kernels that exist already are reached too, and they still pickle, as
Inductor needs them to. Importing this does not import torch.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

from triton.runtime.jit import JITFunction

from gpuemu_core.sdk.basics import one_line, when_imported
from gpuemu_core.sdk.kernels import SUSPENDED, Function

KIND = "Triton kernel"

# By id, since a kernel's own hash is that of its source. Each value keeps its kernel alive.
_runs: dict[int, Function] = {}
_lock = threading.RLock()


def install() -> None:
    original = JITFunction.run

    @functools.wraps(original)
    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "run" in function.__dict__:  # a user named it
            return original(function, *args, **kwargs)
        sampled = _runs.get(id(function))
        if sampled is None:
            # What Inductor generates is checked with its graph.
            if (
                kwargs.get("warmup")
                or SUSPENDED.get()
                or str(function.__module__).startswith("torch._inductor.")
            ):
                return original(function, *args, **kwargs)
            sampled = _adopt(function, functools.partial(original, function))
        return sampled(*args, **kwargs)

    JITFunction.run = run
    when_imported("torch._inductor.async_compile", _install_in_graphs)
    when_imported("torch._dynamo", lambda _: _hide_from_dynamo(run))


def _install_in_graphs(async_compile: Any) -> None:
    """Generated code calls `wait` once it has defined its kernels."""
    original = async_compile.AsyncCompile.wait

    @functools.wraps(original)
    def wait(compiler: Any, scope: dict[str, Any]) -> None:
        original(compiler, scope)
        for name, kernel in list(scope.items()):
            if type(kernel).__name__ == "CachingAutotuner" and kernel.custom_kernel:
                from gpuemu_triton.live.in_graphs import Watched

                scope[name] = Watched(kernel, KIND)

    async_compile.AsyncCompile.wait = wait


def _adopt(function: Any, launch: Function) -> Function:
    with _lock:
        if id(function) not in _runs:
            _runs[id(function)] = _sampling(function, launch)
        return _runs[id(function)]


def _sampling(function: Any, launch: Function) -> Function:
    from gpuemu_core.sdk.live import LOG, LiveSite, Request

    try:
        site = LiveSite(function, Request(kind=KIND))
        site.start()
        if "torch" not in sys.modules:
            site.skip("its arguments are not torch's")
            return launch
        from gpuemu_triton.live.adapter import sampling

        return sampling(site, launch)
    except Exception as error:  # noqa: BLE001 - the launch goes ahead
        LOG.error("gpuemu: launches of %s go unchecked: %s", function.__name__, one_line(error))
        return launch


def _hide_from_dynamo(run: Function) -> None:
    """After a graph break at a launch, Dynamo would compile the sampler, with guards on its counts."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
