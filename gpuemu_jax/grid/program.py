"""The primitives that only a kernel has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gpuemu_core.sdk.kernels import Arithmetic
from gpuemu_jax.grid import garbage
from gpuemu_jax.grid.copies import Semaphores
from gpuemu_jax.grid.devices import TRITON, is_in_main_memory
from gpuemu_jax.grid.memory import Chip, Memory
from gpuemu_jax.grid.references import Ref, bitcast, is_gather, resolved
from gpuemu_jax.interpreter.machine import Machine, equations_in, obstacle, runs_in_numpy

_ATOMICS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
    "xchg": lambda old, new: new,
    "xor": np.bitwise_xor,
}


class Program(Machine):
    def __init__(self, arithmetic: Arithmetic, chip: Chip, kernel: Any, axis_names: Sequence[object]) -> None:
        super().__init__(arithmetic)
        self.chip, self.cursor, self.axis_names = chip, chip.cursor, axis_names
        self.semaphores, self.used = Semaphores(chip.cursor), _used_in(kernel)

    def apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        if (rule := _RULES.get(equation.primitive.name)) is None:
            return super().apply(equation, operands)
        self.cursor.equation = equation
        return rule(self, equation, operands)

    def allocate(self, name: str, aval: Any) -> Ref:
        if is_semaphore(aval):
            return Ref.to_all_of(Memory(self.chip, jax.ShapeDtypeStruct(aval.shape, np.int32)), name)
        memory = Memory(self.chip, aval, is_private=not is_in_main_memory(aval))
        if is_in_main_memory(aval):
            memory.watch_for_races()
        return Ref.to_all_of(memory, name)


def is_semaphore(aval: Any) -> bool:
    return "sem" in str(aval.dtype)


def missing_rule(equation: Any, axis_names: Sequence[object]) -> str | None:
    """What a program cannot do of this equation."""
    name, params = equation.primitive.name, equation.params
    if name in ("dma_start", "semaphore_signal"):
        peer = params.get("tree", params.get("args_tree")).unflatten(equation.invars)[3:]
        return "signals between cores or chips" if any(each is not None for each in peer) else None
    if name == "axis_index" and params["axis_name"] not in axis_names:
        return "the index of a chip"
    if name in ("run_scoped", "empty_ref") and not all(map(can_allocate, _allocated(equation))):
        return "a barrier, an accumulator or a random key in memory"
    return None if name in _RULES or runs_in_numpy(name) or not obstacle(equation) else str(name)


def can_allocate(aval: Any) -> bool:
    return isinstance(getattr(aval, "dtype", None), np.dtype) or (
        hasattr(aval, "dtype") and is_semaphore(aval)
    )


def has_signals(kernel: Any) -> bool:
    """Whether a program can learn how far another has got."""
    return any(_acquires(equation, _used_in(kernel)) for equation in equations_in(kernel))


def _acquires(equation: Any, used: frozenset[Any]) -> bool:
    is_atomic = equation.primitive.name.startswith("atomic_") or equation.params.get("is_volatile")
    return bool(is_atomic) and equation.outvars[0] in used


@functools.lru_cache(maxsize=64)
def _used_in(kernel: Any) -> frozenset[Any]:
    """The variables that something reads. A store is a swap whose result is not among them."""
    equations = list(equations_in(kernel))
    inner = [body for equation in equations for body in core.jaxprs_in_params(equation.params)]
    atoms = [*(equation.invars for equation in equations), *(body.outvars for body in inner)]
    return frozenset(atom for each in atoms for atom in each if not isinstance(atom, core.Literal))


def _allocated(equation: Any) -> list[Any]:
    if (body := equation.params.get("jaxpr")) is None:
        return [equation.outvars[0].aval]
    return [variable.aval for variable in [*body.constvars, *body.invars][len(equation.invars) :]]


def _lanes(equation: Any, values: Any, mask: Any) -> np.ndarray:
    whole = np.broadcast_to(values, equation.outvars[0].aval.shape)
    return whole if mask is None else whole[np.broadcast_to(mask, whole.shape)]


def _spread(equation: Any, found: np.ndarray, mask: Any, other: Any = None) -> Sequence[Any]:
    """The inverse of `_lanes`."""
    aval = equation.outvars[0].aval
    if mask is None:
        return [found.reshape(aval.shape)]
    filler = garbage.poison(aval.dtype) if other is None else other
    whole = np.array(np.broadcast_to(filler, aval.shape), found.dtype)
    whole[np.broadcast_to(mask, aval.shape)] = found
    return [whole]


def _get(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    return [operands[0].view(equation.params["tree"].unflatten(operands[1:])).read()]


def _masked_load(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, transforms, mask, other = equation.params["args_tree"].unflatten(operands)
    ref = ref.view(transforms, mask)
    if _acquires(equation, program.used):  # A volatile load is how a program polls a flag.
        found = ref.memory.update(ref.name, ref.at.ravel(), lambda old, _: old, acquires=True)
        return _spread(equation, found, mask, other)
    return _spread(equation, ref.read(), mask, other)


def _store(program: Program, equation: Any, ref: Ref, transforms: Any, new: Any, mask: Any) -> Sequence[Any]:
    ref, new = ref.view(transforms, mask), _lanes(equation, new, mask)
    old = _spread(equation, ref.read(), mask) if equation.outvars[0] in program.used else [np.zeros(())]
    ref.write(new)
    is_checked = program.chip.order is not None and any(map(is_gather, transforms))
    if is_checked and garbage.differs(ref.memory.values[ref.at], new).any():
        raise program.cursor.fault("race", f"one store puts different values in one element of {ref.name}")
    return old


def _swap(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    transforms = equation.params["tree"].unflatten(operands[2:])
    return _store(program, equation, operands[0], transforms, operands[1], None)


def _masked_swap(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    return _store(program, equation, *equation.params["args_tree"].unflatten(operands))


def _update(
    program: Program, equation: Any, ref: Ref, combine: Callable[..., Any], *operands: np.ndarray
) -> np.ndarray:
    flat = [np.broadcast_to(operand, ref.shape).ravel() for operand in operands]

    def step(old: np.ndarray, lanes: Any) -> Any:
        new = combine(old, *(operand[lanes] for operand in flat))
        return program.hold(program.rounded(equation, [new])[0], equation.invars[0].aval.inner_aval)

    return ref.memory.update(ref.name, ref.at.ravel(), step, acquires=_acquires(equation, program.used))


def _addupdate(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    """Triton makes it an atomic."""
    ref = operands[0].view(equation.params["tree"].unflatten(operands[2:]))
    _update(program, equation, ref, np.add, operands[1])
    return []


def _atomic(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, transforms, new, mask = equation.params["args_tree"].unflatten(operands)
    combine = _ATOMICS[equation.params["atomic_type"].value]
    old = _update(program, equation, ref.view(transforms, mask), combine, _lanes(equation, new, mask))
    return _spread(equation, old, mask)


def _compare_and_swap(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, *rest = operands
    old = _update(program, equation, ref, lambda old, wanted, new: np.where(old == wanted, new, old), *rest)
    return _spread(equation, old, None)


def _multiple_of(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    """Triton widens its accesses on the strength of it. On a TPU, JAX's own pipelines give false ones."""
    (value,), divisors = operands, equation.params["values"]
    is_checked = program.chip.order is not None and program.chip.device is TRITON
    # Of an array it speaks only of the first of each run, and the compiler decides how long those are.
    first = int(value.flat[0]) if value.size else 0
    if is_checked and value.ndim <= 1 and divisors and first % divisors[0]:
        what = f"tells the compiler that {first} is a multiple of {divisors[0]}"
        raise program.cursor.fault("invariant", what)
    return operands


def _run_scoped(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    scratch = [
        program.allocate("a semaphore" if is_semaphore(aval) else "scratch memory", aval)
        for aval in _allocated(equation)
    ]
    body, refs = equation.params["jaxpr"], [*operands, *scratch]
    return program.run(body, refs[len(body.constvars) :], refs[: len(body.constvars)])


def _new_ref(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref = program.allocate("scratch memory", equation.outvars[0].aval)
    for values in operands:
        ref.write(values)
    return [ref]


def _roll(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    """With a stride, each slice along `stride_axis` goes that much further than the one before."""
    (x, shift), params = operands, equation.params
    positions = np.indices(x.shape, sparse=True)
    shifts = shift + (params["stride"] * positions[params["stride_axis"]] if params["stride"] else 0)
    sources = (positions[params["axis"]] - shifts) % x.shape[params["axis"]]
    return [np.take_along_axis(x, sources, params["axis"])]


def _bitcast(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    return [bitcast(operands[0], equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype)]


def _start_copy(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    source, target, semaphore = map(resolved, equation.params["tree"].unflatten(operands)[:3])
    program.semaphores.start_copy(source, target, semaphore, adds=equation.params["add"])
    return []


def _wait_for_copy(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    target, semaphore = map(resolved, equation.params["tree"].unflatten(operands)[1:3])
    program.semaphores.wait(semaphore, target.nbytes)
    return []


def _semaphore(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    ref, transforms, *rest = equation.params["args_tree"].unflatten(operands)
    if equation.primitive.name == "semaphore_read":
        return [program.semaphores.value(ref.view(transforms))]
    if equation.primitive.name == "semaphore_signal":
        program.semaphores.signal(ref.view(transforms), int(rest[0]))
    else:
        program.semaphores.wait(ref.view(transforms), int(rest[0]), takes=bool(rest[1]))
    return []


def _program_id(program: Program, equation: Any, operands: list[Any]) -> Sequence[Any]:
    params = equation.params
    axis = params["axis"] if "axis" in params else program.axis_names.index(params["axis_name"])
    along = program.cursor.grid if equation.primitive.name == "num_programs" else program.cursor.index
    return [along[program.cursor.axes[axis]]]


_RULES: Mapping[str, Callable[[Program, Any, list[Any]], Sequence[Any]]] = {
    **dict.fromkeys(("add_dependency", "debug_barrier_p", "delay", "free_ref", "trace_value"), lambda *_: []),
    **dict.fromkeys(("empty_ref", "new_ref"), _new_ref),
    **dict.fromkeys(("axis_index", "num_programs", "program_id"), _program_id),
    **dict.fromkeys(("semaphore_read", "semaphore_signal", "semaphore_wait"), _semaphore),
    "addupdate": _addupdate,
    "atomic_cas": _compare_and_swap,
    "atomic_rmw": _atomic,
    "bitcast": _bitcast,
    "broadcast_to": lambda program, equation, x: [np.broadcast_to(x[0], equation.params["shape"])],
    "dma_start": _start_copy,
    "dma_wait": _wait_for_copy,
    "freeze": lambda program, equation, operands: [operands[0].read()],
    "get": _get,
    "masked_load": _masked_load,
    "masked_swap": _masked_swap,
    "max_contiguous": lambda program, equation, operands: operands,
    "multiple_of": _multiple_of,
    "reciprocal": lambda program, equation, operands: program.rounded(equation, [1 / operands[0]]),
    "roll": _roll,
    "run_scoped": _run_scoped,
    "swap": _swap,
}
