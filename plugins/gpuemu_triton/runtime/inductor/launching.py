"""Running the code that Inductor generated for a GPU, whether just now or as a saved `output_code.py`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from gpuemu_device.patches import Patch, around, stand_in
from gpuemu_device.recording import Recording, emulating
from gpuemu_device.torch_cuda.modes import is_compiling
from gpuemu_device.torch_cuda.transfers import CUDA
from gpuemu_triton.runtime.autotune import _UNUSABLE, rehearse_each, using
from gpuemu_triton.runtime.driver import DRIVER
from gpuemu_triton.runtime.kernels import EmulatedKernel

CHOICE = "gpuemu_choice"  # in a template's metadata: its settings, and how many there were to choose from
_launchers: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_generated: weakref.WeakSet[Any] = weakref.WeakSet()  # not the program's own, nor those of saved code


def _load(compiler: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
    """Without the worker processes, and the binaries, that a GPU needs."""
    tuner = getattr(sys.modules["torch._inductor.codecache"].PyCodeCache.load(source_code), kernel_name)
    if is_compiling() and not tuner.custom_kernel:
        _generated.add(tuner)
    return tuner


def launcher(session: Recording, tuner: Any, index: int) -> Any:
    """Inductor's own launcher, around a kernel that is built from what it would give Triton's compiler."""
    from torch._inductor.runtime.triton_heuristics import TritonCompileResult

    built, config = _launchers.setdefault(tuner, {}), tuner.configs[index]
    if (session.arch, index) not in built:
        meta = tuner._create_compile_meta(config)
        source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        kernel = EmulatedKernel(
            source, DRIVER.get_current_target(), tuner._create_compile_options(config, meta)
        )
        result = TritonCompileResult(kernel, config, meta, tuner.inductor_meta)
        built[session.arch, index] = result.make_launcher()
    return built[session.arch, index]


def first_usable(session: Recording, count: int, build: Callable[[int], Any]) -> Any:
    """What `build` gives for the config that the session asks for, or for the next that a GPU could run."""
    *others, last = [((session.request.config or 0) + step) % count for step in range(count)]
    for index in others:
        with suppress(*_UNUSABLE):
            return build(index)
    return build(last)


def _run(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = emulating()
    if session is None:
        return original(tuner, *args, **kwargs)
    count, is_first = len(tuner.configs), tuner not in _launchers
    with session.attempting(tuner.fn.__name__, launches=False):
        launch = first_usable(session, count, functools.partial(launcher, session, tuner))
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=CUDA))
    if count > 1 and is_first:
        position = tuner.configs.index
        rehearse_each(
            session, tuner.configs, lambda each: launcher(session, tuner, position(each))(*args, **kwargs)
        )
        tuner.reset_to_zero_args(*args)  # as after a GPU's trials
    config = launch.config
    if CHOICE in tuner.inductor_meta:
        text, count = tuner.inductor_meta[CHOICE]
        config = triton.Config({"template": text}, num_warps=config.num_warps, num_stages=config.num_stages)
    session.tuning.is_generated = tuner in _generated
    try:
        with using(session, config, count):
            return launch(*args, **kwargs)
    finally:
        session.tuning.is_generated = False


def _assert_layout(
    original: Callable[..., Any], tensor: Any, size: Sequence[int], stride: Sequence[int], *operator: str
) -> Any:
    """An operator that ran torch's CPU code may have laid its result out otherwise than a GPU's does."""
    try:
        return original(tensor, size, stride, *operator)
    except AssertionError:
        is_torchs = any(name.startswith("torch.ops.aten.") for name in operator)
        if not (emulating() and is_torchs and tensor.is_cuda and tensor.shape == tuple(size)):
            raise
    tensor.set_(torch.empty_strided(size, stride, dtype=tensor.dtype, device=CUDA).copy_(tensor))
    return True


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "torch._inductor.async_compile": lambda module: [
        stand_in(module.AsyncCompile, "triton", _load),
        stand_in(module.AsyncCompile, "use_process_pool", lambda *_: False),
        around(torch._C._dynamo.guards, "assert_size_stride", _assert_layout),
    ],
    "torch._inductor.runtime.triton_heuristics": lambda module: [
        around(module.CachingAutotuner, "run", _run)
    ],
}
