"""Keeping what Inductor compiles for the emulated GPU apart from all else that it has compiled."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda.cuda_api import current_arch
from gpuemu_triton.runtime.inductor.launching import CHOICE


def _folder(original: Callable[[], str]) -> str:
    """Generated modules are known by their path, in memory too, and a GPU's timings lie beside them."""
    return os.path.join(original(), f"gpuemu_{current_arch().name}") if emulating() else original()


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpuemu-graphs-", ignore_cleanup_errors=True)


def _graphs(owner: Any) -> Patch:
    """These caches stay on, since a key that leaves something out is one of the compiler's faults.

    They hold pickles, so each process has its own.
    """

    def build(patch: Patch) -> Any:
        def folder() -> str:
            if not emulating():
                return str(patch.original())
            return os.path.join(_private_folder().name, current_arch().name, owner.__name__)

        return staticmethod(folder)

    return Patch(owner, "_get_tmp_dir", build)


def _saving(patch: Patch) -> Any:
    """No key says which template a campaign asked for."""

    def save(key: str, graph: Any, *args: Any, **kwargs: Any) -> None:
        if not (emulating() and CHOICE in graph.source_code):
            patch.original(key, graph, *args, **kwargs)

    return staticmethod(save)


def _tuning(patch: Patch) -> Any:
    """It would leave a kernel only the config that won on a GPU."""
    return staticmethod(lambda *args, **kwargs: None if emulating() else patch.original(*args, **kwargs))


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "torch._inductor.codecache": lambda module: [
        around(module, "cache_dir", _folder),
        _graphs(module.FxGraphCache),
        Patch(module.FxGraphCache, "_save_graph", _saving),
    ],
    "torch._functorch._aot_autograd.autograd_cache": lambda module: [_graphs(module.AOTAutogradCache)],
    "torch._inductor.runtime.autotune_cache": lambda module: [Patch(module.AutotuneCache, "create", _tuning)],
}
