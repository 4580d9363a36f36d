"""Code that Inductor generated for a GPU, such as a saved `output_code.py`, run as it stands."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from triton.compiler import ASTSource

from gpuemu_device.patches import PatchSet, around, stand_in
from gpuemu_device.recording import emulating
from gpuemu_triton.runtime.autotune import using
from gpuemu_triton.runtime.driver import DRIVER
from gpuemu_triton.runtime.kernels import EmulatedKernel

_kernels: weakref.WeakKeyDictionary[Any, dict[Any, EmulatedKernel]] = weakref.WeakKeyDictionary()


def _load(compiler: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
    """Without the worker processes, and the binaries, that a GPU needs."""
    return getattr(sys.modules["torch._inductor.codecache"].PyCodeCache.load(source_code), kernel_name)


def _run(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = emulating()
    if session is None:
        return original(tuner, *args, **kwargs)
    index = (session.request.config or 0) % len(tuner.configs)
    config, function, meta = tuner.configs[index], tuner.fn, tuner.triton_meta
    args, grid = tuner._interpret_args_grid(args, config)
    constants = {**config.all_kwargs(), **meta["constants"], **config.kwargs}
    constants = {name: constants[name] for name in function.arg_names if name in constants}
    compiled = _kernels.setdefault(tuner, {})
    if (session.arch, index) not in compiled:
        # Its own signature, not one inferred from the arguments: Inductor asks for int64 where it needs it.
        source = ASTSource(
            function, {**meta["signature"], **dict.fromkeys(constants, "constexpr")}, constants
        )
        checked = tuner.inductor_meta.get("assert_indirect_indexing", True)
        options = {"num_warps": config.num_warps, "debug": checked, "sanitize_overflow": False}
        options["enable_fp_fusion"] = meta.get("enable_fp_fusion", True)
        with session.attempting(source.name, launches=False):
            compiled[session.arch, index] = EmulatedKernel(source, DRIVER.get_current_target(), options)
    names = [parameter.name for parameter in function.params if not parameter.is_constexpr]
    if len(names) > len(args):  # the caller leaves out those that are None
        names = [name for name in names if constants.get(name, name) is not None]
    given = {**constants, **dict(zip(names, args, strict=False)), **kwargs}
    with using(session, config, len(tuner.configs)):
        return compiled[session.arch, index][grid](*(given[name] for name in function.arg_names))


def add_patches(patches: PatchSet) -> None:
    patches.on_import(
        "torch._inductor.async_compile", lambda module: [stand_in(module.AsyncCompile, "triton", _load)]
    )
    patches.on_import(
        "torch._inductor.runtime.triton_heuristics",
        lambda module: [around(module.CachingAutotuner, "run", _run)],
    )
