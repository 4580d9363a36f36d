"""GPUEMU_WATCH=auto: a user's kernel inside torch.compile, which Inductor copies and launches by itself.

Only the name in the generated module is rebound. So Inductor's own kernels cost nothing more, and what it caches is
as it was.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from gpuemu_core.sdk.kernels import SUSPENDED, NotNow, Unchecked
from gpuemu_core.sdk.live import LiveSite, Request
from gpuemu_device.recording import emulating
from gpuemu_triton.live import adapter


class _Bound(dict[str, Any]):
    grid: Sequence[int]


def _grid_of(bound: _Bound) -> Sequence[int]:
    """Inductor passes no grid. It is worked out only for a launch that is checked."""
    return bound.grid


class Watched:
    """Stands in for a `CachingAutotuner`."""

    def __init__(self, tuner: Any, kind: str) -> None:
        self._tuner, self._kind, self._has_run = tuner, kind, False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_tuner"], name)

    def run(self, *args: Any, **kwargs: Any) -> None:
        if SUSPENDED.get():
            self._tuner.run(*args, **kwargs)
        elif not self._has_run and _will_tune(self._tuner):
            # Its trials may reset arguments after any copy of them has been made.
            self._tuner.run(*args, **kwargs)
            self._has_run = True
            if self._site.due(None):
                self._site.error(NotNow("Inductor was tuning it"))
        else:
            self._sampled(*args, grid=_grid_of, **kwargs)

    @functools.cached_property
    def _site(self) -> LiveSite:
        function = self._tuner.fn
        passed = [parameter.name for parameter in function.params if not parameter.is_constexpr]
        kernel = types.SimpleNamespace(__module__="torch._inductor", arg_names=passed)
        site = LiveSite(kernel, Request(name=f"{function.__name__} (compiled)", kind=self._kind))
        site.start()
        return site

    @functools.cached_property
    def _sampled(self) -> Any:
        return adapter.sampling(self._site, self._launch)

    def _launch(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """As a kernel's own `run`: it asks for the grid just before it launches, and returns what was compiled."""
        compiled: Any = None
        if grid is not _grid_of:
            try:
                bound, compiled = self._bind(args, kwargs), self._compiled
                grid(bound)
            except Exception as error:  # noqa: BLE001 - it is counted, and the launch goes ahead
                compiled = error
        self._tuner.run(*args, **kwargs)
        return compiled

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Bound:
        tuner, bound = self._tuner, _Bound()
        if emulating() is None and kwargs["stream"] != torch.cuda.current_stream().cuda_stream:
            raise Unchecked("launched on another stream")
        args, bound.grid = tuner._interpret_args_grid(tuple(args), tuner.launchers[0].config)
        given = dict(zip(self._site.kernel.arg_names, args, strict=True))
        constants = self._meta["constants"]
        bound.update({name: given[name] if name in given else constants[name] for name in tuner.fn.arg_names})
        return bound

    @functools.cached_property
    def _meta(self) -> Any:
        return self._tuner._create_compile_meta(self._tuner.launchers[0].config)

    @functools.cached_property
    def _compiled(self) -> Any:
        """As much of a compiled kernel as its IR is read from. One from a worker or a cache has lost its source."""
        tuner, meta = self._tuner, self._meta
        function = tuner.fn if tuner.fn.fn is not None else tuner._reload_kernel().fn
        options = tuner._create_compile_options(tuner.launchers[0].config, meta)
        target = triton.runtime.driver.active.get_current_target()
        return types.SimpleNamespace(
            src=ASTSource(function, meta["signature"], meta["constants"], meta["configs"][0]),
            metadata=types.SimpleNamespace(**{**options, "target": target}),
            function=function,
        )


def _will_tune(tuner: Any) -> bool:
    descends = tuner.inductor_meta.get("coordinate_descent_tuning")
    return emulating() is None and bool(len(tuner.launchers) != 1 or descends)
