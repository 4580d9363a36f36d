"""One run of a grid on one device: its programs one after another, in an order that the device may choose."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src.pallas import core

from gpuemu_core.sdk.kernels import Arithmetic
from gpuemu_jax.grid.blocks import Fetched, Pointer, WrittenBack
from gpuemu_jax.grid.cursor import Cursor
from gpuemu_jax.grid.devices import Device, Params
from gpuemu_jax.grid.garbage import Garbage
from gpuemu_jax.grid.memory import Chip, Memory
from gpuemu_jax.grid.program import Program, can_allocate, has_signals, missing_rule
from gpuemu_jax.grid.races import Order
from gpuemu_jax.grid.references import Ref
from gpuemu_jax.interpreter.machine import equations_in


def unsupported(params: Params) -> str | None:
    """The first feature of a `pallas_call` that `launch` lacks."""
    mapping, kernel, mesh = params["grid_mapping"], params["jaxpr"], params.get("mesh")
    if mesh is not None and type(mesh).__name__ not in ("TensorCoreMesh", "Mesh"):
        return f"a {type(mesh).__name__}"
    if getattr(mesh, "cluster", ()) or (getattr(mesh, "num_threads", None) or 1) > 1:
        return "clusters or several warpgroups"
    if mapping.local_grid_env or mapping.get_grid_indices:
        return "a grid of its own making"
    for block in mapping.block_mappings:
        is_plain = all(isinstance(d, core.Blocked | core.Squeezed | core.Element) for d in block.block_shape)
        if block.transforms or not is_plain:
            return "a block that is not a plain tile"
        if not isinstance(block.array_aval.dtype, np.dtype):
            return "a semaphore or a random key for an argument"
    if not all(can_allocate(variable.aval) for variable in kernel.invars):
        return "a barrier, an accumulator or a random key in memory"
    programs = [kernel, *(block.index_map_jaxpr for block in mapping.block_mappings)]
    equations = (equation for program in programs for equation in equations_in(program))
    return next(filter(None, (missing_rule(each, mapping.grid_names or ()) for each in equations)), None)


def launch(
    device: Device,
    params: Params,
    operands: Sequence[Any],
    arithmetic: Arithmetic,
    garbage: Garbage,
    *,
    checks_conduct: bool,
) -> list[np.ndarray]:
    """Bounds are always checked."""
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    pending = iter(operands)
    grid = [int(n if isinstance(n, int | np.integer) else next(pending).item()) for n in mapping.grid]
    cursor = Cursor(kernel.debug_info.func_name, grid, mapping.vmapped_dims, device.parallel_axes(params))
    order = Order(cursor, has_signals=has_signals(kernel)) if checks_conduct else None
    program = Program(arithmetic, Chip(device, cursor, garbage, order), kernel, mapping.grid_names or ())
    given, refs = list(pending), list(zip(_names(params), (v.aval for v in kernel.invars), strict=True))
    blocks = _blocks(device, params, program, given)
    scratch = [program.allocate(*each) for each in refs[mapping.num_index_operands + len(blocks) :]]

    def prefetched() -> list[Ref]:
        pairs = zip(refs[: mapping.num_index_operands], given, strict=False)
        return [Ref.to_all_of(Memory(program.chip, aval, x), name) for (name, aval), x in pairs]

    def numbers_at(index: tuple[int, ...]) -> list[list[int]]:
        maps = (block.mapping.index_map_jaxpr for block in blocks)
        return [[int(number) for number in program.run(each, [*index, *scalars])] for each in maps]

    scalars, numbers = prefetched(), None
    for index, following in itertools.pairwise(
        itertools.chain(cursor.indices(by_worker=device.is_parallel), [None])
    ):
        assert index is not None
        cursor.move_to(index)
        if order is not None:
            order.begin_program()
        numbers, cursor.equation = numbers or numbers_at(index), None
        windows = [block.enter(each) for block, each in zip(blocks, numbers, strict=True)]
        # A number that the body of a mesh closes over is passed by value.
        arguments = zip([*scalars, *windows, *scratch], refs, strict=True)
        program.run(
            kernel, [ref if hasattr(aval, "inner_aval") else ref.read() for ref, (_, aval) in arguments]
        )
        worker = 0 if following is None else cursor.worker_at(following)
        if worker != cursor.worker and any(ref.memory.is_written for ref in scalars):
            scalars = prefetched()  # Each core has its own copy.
        numbers, cursor.equation = None if following is None else numbers_at(following), None
        for at, block in enumerate(blocks):
            block.leave(numbers[at] if numbers else None, worker)
    if checks_conduct:
        program.semaphores.check_all_zero()
    return [b.array.values[: b.array.size].reshape(b.array.shape) for b in blocks[mapping.num_inputs :]]


def _names(params: Params) -> list[str]:
    """As the kernel's parameters have them."""
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    names = kernel.debug_info.arg_names or ()
    if len(names) == len(kernel.invars) and all(names):
        return list(names)
    scalars, scratch = ["a prefetched scalar"] * mapping.num_index_operands, ["scratch memory"]
    return [*scalars, *(b.origin for b in mapping.block_mappings), *scratch * mapping.num_scratch_operands]


def _blocks(device: Device, params: Params, program: Program, given: Sequence[Any]) -> list[Pointer]:
    mapping, chip = params["grid_mapping"], program.chip
    first, count = mapping.num_index_operands, mapping.num_inputs
    avals = [block.array_aval for block in mapping.block_mappings]
    values = [program.hold(x, aval) for x, aval in zip(given[first:], avals, strict=False)]
    arrays = [Memory(chip, aval, x) for aval, x in itertools.zip_longest(avals, values)]
    written_at: dict[Memory, np.ndarray] = {}
    for source, output in params["input_output_aliases"]:
        shared = (
            arrays[source - first] if source >= first else Memory(chip, avals[count + output], given[source])
        )
        arrays[count + output], written_at[shared] = shared, np.zeros(shared.values.size, np.int32)
    for array in arrays:
        if array in arrays[count:]:
            array.watch_for_races()
        else:
            array.is_read_only = chip.order is not None and not device.is_pipelined
    named = zip(_names(params)[first:], arrays, mapping.block_mappings, strict=False)
    return [
        (Fetched if at < count else WrittenBack)(name, array, block, written_at.get(array))
        if device.copies(block)
        else Pointer(name, array, block)
        for at, (name, array, block) in enumerate(named)
    ]
