"""A Pallas kernel run in numpy, one program after another, with every access checked against its bounds."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax._src import source_info_util
from jax.experimental import pallas

from gpuemu_core.sdk.basics import KernelFault, Undefined, dtypes
from gpuemu_core.sdk.kernels import Arithmetic
from gpuemu_jax.interpreter.machine import Machine, equations_in, runs_in_numpy

_ATOMICS = {
    "add": np.add,
    "and": np.bitwise_and,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@dataclass(frozen=True, eq=False)
class Ref:
    name: str
    values: np.ndarray


def unsupported(params: Mapping[str, Any]) -> str | None:
    """The first feature of a `pallas_call` that only JAX's own interpreters have, such as a DMA."""
    mapping = params["grid_mapping"]
    if params.get("mesh") is not None or mapping.local_grid_env or mapping.get_grid_indices:
        return "a mesh"
    for block in mapping.block_mappings:
        simple = all(isinstance(d, pallas.Blocked | pallas.Squeezed) for d in block.block_shape)
        if block.transforms or not simple:
            return "a block that is not a plain tile"
    programs = [params["jaxpr"], *(block.index_map_jaxpr for block in mapping.block_mappings)]
    for equation in (equation for program in programs for equation in equations_in(program)):
        name, tree = equation.primitive.name, equation.params.get("tree", equation.params.get("args_tree"))
        if name not in _KERNEL_RULES and not runs_in_numpy(name):
            return str(name)
        if not all(isinstance(getattr(atom.aval, "dtype", None), np.dtype) for atom in equation.invars):
            return "a semaphore or a random key"
        if "Transform" in str(tree):
            return "a reshaped or transposed reference"
    return None


def launch(arithmetic: Arithmetic, params: Mapping[str, Any], operands: Sequence[Any]) -> list[np.ndarray]:
    if feature := unsupported(params):
        raise Undefined(f"a Pallas kernel with {feature} has no float64 twin")
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    pending = iter(operands)
    grid = [int(size if isinstance(size, int | np.integer) else next(pending)) for size in mapping.grid]
    machine = _Program(arithmetic, kernel.debug_info.func_name, grid, mapping.vmapped_dims)
    given = list(pending)
    scalars = [Ref("a prefetched scalar", np.array(x)) for x in given[: mapping.num_index_operands]]
    aliased = {output: given[source] for source, output in params["input_output_aliases"]}
    outputs = [aliased.get(n, _unwritten(aval)) for n, aval in enumerate(params["out_avals"])]
    whole = zip([*given[len(scalars) :], *outputs], mapping.block_mappings, strict=True)
    arrays = [_padded(machine.hold(x, block.array_aval), block) for x, block in whole]
    scratch = [Ref("scratch memory", _unwritten(v.aval)) for v in kernel.invars[len(scalars) + len(arrays) :]]
    for machine.index in np.ndindex(*grid):
        blocks = [machine.block(*pair, scalars) for pair in zip(arrays, mapping.block_mappings, strict=True)]
        machine.run(kernel, [*scalars, *blocks, *scratch])
    written = zip(arrays[len(arrays) - len(outputs) :], params["out_avals"], strict=True)
    return [array[_corner(aval.shape)] for array, aval in written]


class PallasMachine(Machine):
    """Runs the kernels that a program launches, too."""

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name != "pallas_call":
            return super()._apply(equation, operands)
        return launch(Arithmetic(self.widened, self.jitter), equation.params, operands)


class _Program(Machine):
    def __init__(
        self, arithmetic: Arithmetic, name: str, grid: Sequence[int], vmapped: Sequence[int]
    ) -> None:
        super().__init__(arithmetic)
        self.name, self.grid = name, grid
        self.axes = [axis for axis in range(len(grid)) if axis not in vmapped]
        self.index: tuple[int, ...] = ()

    def apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        rule = _KERNEL_RULES.get(equation.primitive.name)
        return rule(self, equation, operands) if rule else super().apply(equation, operands)

    def block(self, array: np.ndarray, block: Any, scalars: Sequence[Ref]) -> Ref:
        numbers = [int(number) for number in self.run(block.index_map_jaxpr, [*self.index, *scalars])]
        window: list[Any] = []
        for number, dim, length in zip(numbers, block.block_shape, array.shape, strict=True):
            size = getattr(dim, "block_size", 1)
            if not 0 <= number * size < max(length, 1):
                shape = list(block.array_aval.shape)
                raise self.fault(f"asks for block {numbers} of {block.origin}, which has shape {shape}")
            window.append(
                number if isinstance(dim, pallas.Squeezed) else slice(number * size, (number + 1) * size)
            )
        return Ref(block.origin, array[*window, ...])

    def locate(self, equation: Any, ref: Ref, indexers: Sequence[Any], mask: Any) -> tuple[np.ndarray, Any]:
        """An array and an index into it. With a mask, the index picks the unmasked elements only."""
        array = ref.values
        *outer, last = indexers or [None]
        if any(_window(indexer, shape=indexer.shape) is None for indexer in outer):
            for indexer in outer:
                self._check(equation, ref, indexer.shape, _coordinates(indexer))
            raise Undefined("a Pallas reference that is gathered and then indexed has no twin in numpy")
        for indexer in outer:
            array = array[_window(indexer, array.shape)]
        if last is None:
            return array, ... if mask is None else np.broadcast_to(mask, array.shape)
        if mask is None and (window := _window(last, array.shape)) is not None:
            return array, window
        coordinates = _coordinates(last)
        if mask is not None:
            coordinates = tuple(along[np.broadcast_to(mask, along.shape)] for along in coordinates)
        self._check(equation, ref, array.shape, coordinates)
        return array, coordinates

    def fault(self, what: str, equation: Any = None) -> KernelFault:
        program = [self.index[axis] for axis in self.axes]
        details: dict[str, Any] = {"kernel": self.name, "program": program}
        message = f"{self.name}, program {program}: {what}"
        if frame := equation and source_info_util.user_frame(equation.source_info.traceback):
            details.update(file=frame.file_name, line=frame.start_line)
            message += f" ({os.path.basename(frame.file_name)}:{frame.start_line})"
        return KernelFault("out_of_bounds", message, details)

    def _check(self, equation: Any, ref: Ref, shape: Sequence[int], coordinates: Sequence[Any]) -> None:
        for axis, (along, length) in enumerate(zip(coordinates, shape, strict=True)):
            if (outside := along[(along < 0) | (along >= length)]).size:
                verb = "reads" if equation.primitive.name in ("get", "masked_load") else "writes"
                place = f"index {outside[0]} on axis {axis} of {ref.name}, which has {length} there"
                raise self.fault(f"{verb} {place}", equation)


def _unwritten(aval: Any) -> np.ndarray:
    if dtypes.is_float(aval.dtype):
        return np.full(aval.shape, np.nan)
    return np.full(aval.shape, np.iinfo(aval.dtype).min + 1 if aval.dtype.kind in "iu" else 0, aval.dtype)


def _corner(shape: Sequence[int]) -> Any:
    return (*map(slice, shape), ...)


def _padded(array: np.ndarray, block: Any) -> np.ndarray:
    """Pallas lets the last block hang over the edge: what is read there is garbage, and writes are lost."""
    sizes = [getattr(dim, "block_size", 1) or 1 for dim in block.block_shape]
    shape = [-(-length // size) * size for length, size in zip(array.shape, sizes, strict=True)]
    padded = _unwritten(np.broadcast_to(np.zeros((), array.dtype), shape))
    padded[_corner(array.shape)] = array
    return padded


def _window(indexer: Any, shape: Sequence[int]) -> tuple[Any, ...] | None:
    """The same index in plain slices and integers, if it is in bounds and has no arrays."""
    window: list[Any] = []
    for part, length in zip(indexer.indices, shape, strict=True):
        if isinstance(part, pallas.Slice):
            first, last = int(part.start), int(part.start) + (int(part.size) - 1) * part.stride
            window.append(slice(first, last + 1, part.stride))
        elif np.ndim(part):
            return None
        else:
            first = last = int(part)
            window.append(first)
        if first < 0 or last >= length:
            return None
    return (*window, ...)


def _coordinates(indexer: Any) -> tuple[np.ndarray, ...]:
    """For each axis of the reference, the index along it of every element that is accessed."""
    gathered = [axis for axis, part in enumerate(indexer.indices) if not isinstance(part, pallas.Slice)]
    # As in numpy, gathered axes keep their place if they are neighbours, and go first otherwise.
    first = gathered[0] if gathered and gathered[-1] - gathered[0] < len(gathered) else 0
    width, slices = len(indexer.int_indexer_shape), len(indexer.indices) - len(gathered)
    places = iter([*range(first), *range(first + width, width + slices)])
    found = []
    for part in indexer.indices:
        if isinstance(part, pallas.Slice):
            along = int(part.start) + np.arange(int(part.size)) * part.stride
            after = width + slices - 1 - next(places)
        else:
            along, after = np.broadcast_to(part, indexer.int_indexer_shape), slices - first
        found.append(along.reshape(along.shape + (1,) * after))
    return tuple(np.broadcast_arrays(*found))


def _exchange(
    program: _Program,
    equation: Any,
    ref: Ref,
    indexers: Sequence[Any],
    new: Any = None,
    mask: Any = None,
    other: Any = None,
    combine: np.ufunc | None = None,
) -> Sequence[Any]:
    """Read, and with `new` write too. Every kind of access comes down to this."""
    array, index = program.locate(equation, ref, indexers, mask)
    old = np.array(array[index])
    if mask is not None:
        aval = equation.outvars[0].aval
        mask, found = np.broadcast_to(mask, aval.shape), old
        old = _unwritten(aval) if other is None else np.array(np.broadcast_to(other, aval.shape), array.dtype)
        old[mask] = found
        new = new if new is None else np.broadcast_to(new, aval.shape)[mask]
    if combine is not None:
        combine.at(array, index, new)
        array[index] = program.hold(
            program.rounded(equation, [array[index]])[0], equation.invars[0].aval.inner_aval
        )
    elif new is not None:
        array[index] = new
    return [old][: len(equation.outvars)]


def _get(program: _Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    return _exchange(program, equation, operands[0], equation.params["tree"].unflatten(operands[1:]))


def _swap(program: _Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    indexers = equation.params["tree"].unflatten(operands[2:])
    combine = np.add if equation.primitive.name == "addupdate" else None
    return _exchange(program, equation, operands[0], indexers, operands[1], combine=combine)


def _masked_load(program: _Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, indexers, mask, other = equation.params["args_tree"].unflatten(operands)
    return _exchange(program, equation, ref, indexers, None, mask, other)


def _masked_swap(program: _Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, indexers, new, mask = equation.params["args_tree"].unflatten(operands)
    atomic = equation.params.get("atomic_type")
    return _exchange(
        program, equation, ref, indexers, new, mask, combine=atomic and _ATOMICS.get(atomic.value)
    )


def _run_scoped(program: _Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    body = equation.params["jaxpr"]
    allocated = [*body.constvars, *body.invars][len(operands) :]
    scratch = [Ref("scratch memory", _unwritten(variable.aval)) for variable in allocated]
    return program.run(body, [*operands, *scratch])


_KERNEL_RULES: dict[str, Callable[[_Program, Any, list[Any]], Sequence[Any]]] = {
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda program, equation, operands: operands),
    "addupdate": _swap,
    "atomic_rmw": _masked_swap,
    "broadcast_to": lambda program, equation, x: [np.broadcast_to(x[0], equation.params["shape"])],
    "debug_barrier_p": lambda *_: [],
    "get": _get,
    "masked_load": _masked_load,
    "masked_swap": _masked_swap,
    "num_programs": lambda program, equation, _: [program.grid[program.axes[equation.params["axis"]]]],
    "program_id": lambda program, equation, _: [program.index[program.axes[equation.params["axis"]]]],
    "reciprocal": lambda program, equation, operands: program.rounded(equation, [1 / operands[0]]),
    "run_scoped": _run_scoped,
    "swap": _swap,
}
