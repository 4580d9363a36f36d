"""How each of Pallas's backends runs a grid, and which of them a kernel may be for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_jax.interpreter.machine import equations_in

Params = Mapping[str, Any]  # of a `pallas_call`


@dataclass(frozen=True)
class Device:
    name: str
    chip: str
    package: str  # of jax._src.pallas, where the classes that only it knows come from
    is_pipelined: bool  # A kernel gets copies of its blocks. Otherwise it gets pointers into the arrays.
    is_parallel: bool  # along an axis that the kernel says nothing of

    def parallel_axes(self, params: Params) -> list[int]:
        mapping = params["grid_mapping"]
        own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
        stated = getattr(params["compiler_params"], "dimension_semantics", None)
        if params.get("mesh") is not None:
            stated = ["parallel"] * len(own)
        if stated is None:
            stated = ["parallel" if self.is_parallel else "arbitrary"] * len(own)
        if len(stated) != len(own):
            kernel = params["jaxpr"].debug_info.func_name
            raise KernelFault("crash", f"{kernel} has {len(own)} grid axes, and semantics for {len(stated)}")
        parallel = [axis for axis, word in zip(own, stated, strict=True) if "parallel" in str(word).lower()]
        return sorted([*mapping.vmapped_dims, *parallel])

    def copies(self, block: Any) -> bool:
        return self.is_pipelined and not is_in_main_memory(block.transformed_block_aval)


TPU = Device("a TPU", "TPU", "mosaic", is_pipelined=True, is_parallel=False)
TRITON = Device("a GPU with Triton", "GPU", "triton", is_pipelined=False, is_parallel=True)
MOSAIC_GPU = Device("a GPU with Mosaic", "GPU", "mosaic_gpu", is_pipelined=True, is_parallel=True)

_ONLY_ON = {
    **dict.fromkeys(("atomic_rmw", "atomic_cas", "debug_barrier_p", "max_contiguous"), TRITON),
    **dict.fromkeys(("dma_start", "dma_wait", "roll", "bitcast"), TPU),
}
SUBLANES, LANES = 8, 128  # of a tile of 32-bit values on a TPU


def devices_for(params: Params) -> list[Device]:
    """The one that the kernel names. If it names none, each that JAX could compile it for."""
    if named := next(_named(params), None):
        return [named]
    # Until JAX 0.11, a GPU takes Mosaic unless the kernel or this flag says otherwise.
    has_mosaic = jax.config.values.get("jax_pallas_use_mosaic_gpu", False)
    return [TRITON, *[TPU] * (not tpu_refusal(params)), *[MOSAIC_GPU] * has_mosaic]


def is_named(params: Params) -> bool:
    return any(_named(params))


def tpu_refusal(params: Params) -> str | None:
    """Why JAX would not compile a kernel that names no device for a TPU."""
    for block in params["grid_mapping"].block_mappings:
        sizes = [getattr(dim, "block_size", 1) for dim in block.block_shape]
        last = zip(sizes[::-1], block.array_aval.shape[::-1], (LANES, SUBLANES), strict=False)
        if not sizes or any(size != length and size % tile for size, length, tile in last):
            return f"takes no block of shape {sizes} from an array of shape {list(block.array_aval.shape)}"
    for equation in equations_in(params["jaxpr"]):
        if equation.primitive.name == "swap" and not equation.outvars[0].aval.shape:
            return "stores no single number in a block"
    return None


def is_in_main_memory(aval: Any) -> bool:
    return getattr(aval.memory_space, "name", None) in ("ANY", "HBM", "GMEM")


def _named(params: Params) -> Iterator[Device]:
    """Outright, and then by using what only one device has."""
    kernel, mapping = params["jaxpr"], params["grid_mapping"]
    equations = list(equations_in(kernel))
    variables = [*kernel.invars, *(atom for equation in equations for atom in equation.invars)]
    spaces = [getattr(variable.aval, "memory_space", None) for variable in variables]
    for mark in (params["compiler_params"], params.get("mesh"), params["interpret"], *spaces):
        packages = type(mark).__module__.split(".")
        yield from (device for device in (TPU, TRITON, MOSAIC_GPU) if device.package in packages)
    if mapping.num_index_operands or mapping.num_dynamic_grid_bounds or mapping.num_scratch_operands:
        yield TPU
    if any(block.pipeline_mode for block in mapping.block_mappings):
        yield TPU
    for equation in equations:
        if equation.primitive.name in _ONLY_ON:
            yield _ONLY_ON[equation.primitive.name]
        elif equation.primitive.name == "masked_load":
            _, _, mask, _ = equation.params["args_tree"].unflatten(equation.invars)
            yield from [TRITON] * (mask is not None)
