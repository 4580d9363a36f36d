"""Triton's own passes, run as far as PTX. They need no GPU."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from triton import knobs
from triton.compiler import make_backend

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_device.cache import cached
from gpuemu_ptx.engine.modules import Kernel, LoadedModule
from gpuemu_triton.frontend import FRONT_END, cache_key, new_context
from gpuemu_triton.signatures import TRITON

_fp8_generations: list[int] = []


@dataclass(frozen=True)
class TensorMap:
    """How the compiler wants a descriptor argument encoded. The names are Triton's."""

    swizzle: int
    elem_size: int
    elem_type: int
    block_size: tuple[int, ...]
    is_im2col: bool = False


@dataclass(frozen=True)
class Compiled:
    """The names are those of Triton's metadata."""

    name: str
    ptx: str
    num_warps: int  # with those that warp specialisation adds
    num_ctas: int
    shared: int
    global_scratch_size: int
    global_scratch_align: int
    launch_cooperative_grid: bool
    tensordesc_meta: tuple[TensorMap, ...] | None = None

    @property
    def kernel(self) -> Kernel:
        return _loaded(self.ptx, self.name)


@functools.lru_cache(maxsize=256)
def _loaded(ptx: str, name: str) -> Kernel:
    return LoadedModule(ptx, warps_in_step=True).kernel(name)


def _claim_fp8_casts(capability: int) -> None:
    """Triton fills a table of them once in a process, for the first GPU that it compiles one for."""
    _fp8_generations.append(generation := min(max(capability, 88), 90))
    if generation != _fp8_generations[0]:
        raise Unsupported("this version of Triton compiles fp8 casts for only one kind of GPU in a process")


def compile_to_ptx(source: Any, target: Any, given: Mapping[str, Any]) -> Compiled:
    """What Triton rejects raises Triton's error."""
    backend = make_backend(target)
    options = backend.parse_options(dict(given))

    def build() -> bytes:
        context, codegen = new_context(backend), backend.get_codegen_implementation(options)
        stages: dict[str, Any] = {}
        backend.add_stages(stages, options, source.language)
        del stages[backend.binary_ext]
        metadata = {"target": target, **vars(options)}
        module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
        if TRITON < (3, 9) and "f8E" in str(module):
            _claim_fp8_casts(target.arch)
        for stage in stages.values():
            module = stage(module, metadata)
        return msgspec.json.encode(msgspec.convert({**metadata, "ptx": module}, Compiled, strict=False))

    with FRONT_END:
        has_own_passes = knobs.runtime.add_stages_inspection_hook is not None
        key = None if has_own_passes else cache_key(source, target, options)
        return msgspec.json.decode(cached(f"ptx {key}", build) if key else build(), type=Compiled)
