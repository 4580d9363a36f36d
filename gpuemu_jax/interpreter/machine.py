"""The interpreter: control flow, the types that values are held in, and primitives that have no rule."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gpuemu_core.sdk.basics import Undefined, dtypes
from gpuemu_core.sdk.kernels import Arithmetic, backward_sum_error, spectral_error
from gpuemu_jax.interpreter import elementwise, indexing

_INEXACT = {**elementwise.INEXACT, **indexing.INEXACT}
_RULES = {**elementwise.EXACT, **indexing.EXACT, **_INEXACT}
CALLS = (
    "jit",
    "call",
    "closed_call",
    "composite",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "custom_partitioning",
)
_SILENT = ("debug_callback", "debug_print")
_OPAQUE = {
    "core_map": "a Pallas mesh",
    "ffi_call": "a custom call",
    "io_callback": "a callback",
    "pure_callback": "a callback",
    "shard_map": "a device mesh",
}
_EXACT_IN_XLA = ("nextafter", "select_and_gather_add", "approx_top_k", "empty2")
# A loop that ends by a tolerance in float32 may never end under the oracle's probes.
_MAX_TRIPS = 100_000
# XLA flushes their subnormals on a CPU and a TPU.
_FLUSHED, _SMALLEST = ("float32", "bfloat16"), 2.0**-126
# In a half format, XLA rounds these after every term.
_TERM_BY_TERM = ("cumprod", "cumsum", "reduce_window_sum", "scatter-add", "scatter-mul", "scatter-sub")


class Machine:
    """Holds every float in float64. Unless widened, each is first rounded to its type in the jaxpr."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._in_backward = False
        self.jitter, self.widened, self.shuffle = arithmetic.jitter, arithmetic.widened, arithmetic.shuffle
        self.is_compiled = False  # Set for a twin at its own precision: it then errs as XLA is known to.

    def run(self, program: Any, arguments: Sequence[Any], consts: Sequence[Any] = ()) -> list[Any]:
        jaxpr, consts = getattr(program, "jaxpr", program), consts or getattr(program, "consts", ())
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True)
        values = {variable: self.hold(value, variable.aval) for variable, value in given}

        def read(atom: Any) -> Any:
            return self.hold(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation, dead in zip(jaxpr.eqns, _last_uses(jaxpr), strict=True):
            results = self.apply(equation, [read(atom) for atom in equation.invars])
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = self.hold(result, variable.aval)
            for variable in dead:
                del values[variable]
        return [read(atom) for atom in jaxpr.outvars]

    def hold(self, value: Any, aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray) or not isinstance(aval.dtype, np.dtype):
            return value  # A reference to memory, a token or a random key.
        if self.widened:
            return np.asarray(value, _wide(aval.dtype))
        held = np.asarray(np.asarray(value, aval.dtype), _wide(aval.dtype))
        flushes = self.is_compiled and aval.dtype.name in _FLUSHED
        return np.where(np.abs(held) < _SMALLEST, held * 0, held) if flushes else held

    def apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        outer = self._in_backward
        # Only the outermost equation of a backward pass is named so.
        self._in_backward |= bool(self.jitter) and "transpose(" in str(equation.source_info.name_stack)
        try:
            return self._apply(equation, operands)
        finally:
            self._in_backward = outer

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if name in _STRUCTURED:
            return _STRUCTURED[name](self, equation, operands)
        if self.is_compiled and name in _TERM_BY_TERM and equation.invars[0].aval.dtype.itemsize == 2:
            pairs = zip(operands, equation.invars, strict=True)
            return _in_xla(equation, [x.astype(atom.aval.dtype) for x, atom in pairs])
        if self.is_compiled and name == "div" and _is_one_half_number(operands[1], equation.invars[1].aval):
            # XLA may multiply by its rounded reciprocal. In a model's every layer, those errors lean one way.
            return [operands[0] * self.hold(1 / operands[1], equation.invars[1].aval)]
        if name in _RULES and all(type(operand) is np.ndarray for operand in operands):
            if name == "sort" and self.shuffle and not equation.params["is_stable"]:
                axis = equation.params["dimension"]
                order = self.shuffle(operands[0].shape[axis], operands[0].shape[axis])
                operands = [np.take(x, order, axis) for x in operands]
            found = _RULES[name](*operands, **equation.params)
            results = found if equation.primitive.multiple_results else [found]
            inexact = name in _INEXACT
        else:
            results = _in_xla(equation, operands)
            inexact = name not in _EXACT_IN_XLA
        if self.jitter and self._in_backward and _is_row_sum(equation):
            results = [results[0] + backward_sum_error(self.jitter, np.abs(operands[0]).sum(-1))]
        return self.rounded(equation, results) if inexact else results

    def layer_of(self, stacked: Any, number: int) -> Any:
        """What one trip of a scan gets."""
        return stacked[number]

    def rounded(self, equation: Any, results: Sequence[Any]) -> Sequence[Any]:
        """The results of a step that a kernel would round."""
        if self.jitter is None:
            return results
        jitter, is_transform = self.jitter, equation.primitive.name == "fft"

        def moved(x: Any) -> Any:
            if x.dtype == np.complex128 or is_transform:
                return x + spectral_error(jitter, x, is_transform=is_transform)
            return x * jitter(x.shape) if x.dtype == np.float64 else x

        return [moved(x) for x in results]


def _is_one_half_number(value: Any, aval: Any) -> bool:
    return aval.dtype.name in ("bfloat16", "float16") and bool(value.size and value.min() == value.max())


def _is_row_sum(equation: Any) -> bool:
    return (
        equation.primitive.name == "reduce_sum"
        and dtypes.is_float(equation.outvars[0].aval.dtype)
        and tuple(equation.params["axes"]) == (equation.invars[0].aval.ndim - 1,)
    )


@functools.cache
def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype == jax.dtypes.float0:
        return dtype
    return np.dtype(np.float64 if dtypes.is_float(dtype) else np.complex128 if dtype.kind == "c" else dtype)


@functools.lru_cache(maxsize=256)
def _last_uses(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables that nothing needs after it. A model would not fit otherwise."""
    last = {v: n for n, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if not isinstance(v, core.Literal)}
    kept = {atom for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
    dead: list[list[Any]] = [[] for _ in jaxpr.eqns]
    for variable in last.keys() - kept:
        dead[last[variable]].append(variable)
    return dead


def equations_in(program: Any) -> Iterator[Any]:
    for equation in getattr(program, "jaxpr", program).eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def runs_in_numpy(name: str) -> bool:
    return name in _RULES or name in _STRUCTURED


def obstacle(equation: Any) -> str | None:
    """Running these as they are would only compare them with themselves."""
    if not _is_built_in(equation.primitive):
        return "a custom primitive"
    return _OPAQUE.get(equation.primitive.name, "a side effect" if equation.effects else None)


@functools.cache
def _is_built_in(primitive: Any) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return any(value is primitive for module in modules for value in list(vars(module).values()))


def _in_xla(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    if reason := obstacle(equation):
        target = equation.params.get("target_name", primitive.name)
        raise Undefined(f"{reason} ({target}) has no float64 twin")
    # A format's next value is its own, and an inner jaxpr fixes the types of its operands.
    if primitive.name == "nextafter" or any(core.jaxprs_in_params(equation.params)):
        pairs = zip(operands, equation.invars, strict=True)
        operands = [x.astype(atom.aval.dtype) if type(x) is np.ndarray else x for x, atom in pairs]
    wide = any(
        getattr(x, "dtype", None) in (np.float64, np.int64, np.uint64, np.complex128) for x in operands
    )
    wide = wide or any(getattr(v.aval.dtype, "itemsize", 0) == 8 for v in equation.outvars)
    with (
        jax.enable_x64(wide),
        jax.threefry_partitionable(equation.ctx.threefry_partitionable),
        jax.default_device(jax.devices("cpu")[0]),
        jax.ensure_compile_time_eval(),
    ):
        found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    pairs = zip(found if primitive.multiple_results else [found], equation.outvars, strict=True)
    return [Machine(Arithmetic()).hold(result, variable.aval) for result, variable in pairs]


def _convert(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    (x,), source, target = operands, equation.invars[0].aval.dtype, equation.params["new_dtype"]
    if type(x) is not np.ndarray or not isinstance(target, np.dtype):
        return _in_xla(equation, operands)
    x = x.real if x.dtype.kind == "c" and target.kind != "c" else x
    if x.dtype.kind == "f" and jax.numpy.issubdtype(target, np.integer):
        # XLA saturates, and turns NaN into 0. Past 2^53 the largest integer is no float.
        limits = jax.numpy.iinfo(target)
        inside = np.clip(np.nan_to_num(x), limits.min, np.nextafter(float(limits.max + 1), 0))
        return [np.where(x >= limits.max, np.array(limits.max, target), inside.astype(target))]
    if dtypes.is_float(target) and target.itemsize == 1:
        return [x.astype(np.float32).astype(target)]
    if dtypes.is_float(target) and target.itemsize < 8 and target != source:
        exact = source.kind == "b" or source.itemsize < target.itemsize
        return [x] if exact else machine.rounded(equation, [x.astype(np.float64)])
    return [x.astype(_wide(target))]


def _bitcast(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    result = equation.outvars[0].aval
    bits = np.array(operands[0], equation.invars[0].aval.dtype, order="C").reshape(-1)
    return [bits.view(result.dtype).reshape(result.shape)]


def body_of(call: Any) -> Any:
    return next(call.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in call.params)


def is_exact_draw(call: Any) -> bool:
    """A mask, or numbers between 0 and 1, come out the same in any kernel. Rounding must not move a dropout's."""
    if call.params.get("name") != "_uniform":
        return bool(call.params.get("name") == "_bernoulli")
    return [atom.val if isinstance(atom, core.Literal) else None for atom in call.invars[1:]] == [0, 1]


def _call(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    if is_exact_draw(equation):
        machine = copy.copy(machine)
        machine.jitter, machine.widened = None, False
    return machine.run(body_of(equation), operands)


def _cond(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    branches = equation.params["branches"]
    return machine.run(branches[min(max(int(operands[0]), 0), len(branches) - 1)], operands[1:])


def _while(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[second:]
    for _ in range(_MAX_TRIPS):
        (going,) = machine.run(params["cond_jaxpr"], [*operands[:first], *carry])
        if not going.any():
            return carry
        following = machine.run(params["body_jaxpr"], [*operands[first:second], *carry])
        # Under vmap each member of the batch stops in its own time.
        carry = [
            np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)
            if going.ndim
            else new
            for new, old in zip(following, carry, strict=True)
        ]
    raise Undefined(f"a loop ran more than {_MAX_TRIPS:,} times")


def scan_counts(params: Any, operands: Sequence[Any]) -> tuple[int, int]:
    """How many of its operands stay fixed, and how many are carried."""
    if "ft_in" in params:  # JAX 0.11
        fixed, carried, _ = (len(list(part)) for part in params["ft_in"].update(operands).unpack())
        return fixed, carried
    return params["num_consts"], params["num_carry"]


def _scan(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    params = equation.params
    fixed, carried = scan_counts(params, operands)
    carry, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
    order = slice(None, None, -1 if params["reverse"] else 1)
    rows = []
    for step in range(params["length"])[order]:
        results = machine.run(
            params["jaxpr"], [*operands[:fixed], *carry, *(machine.layer_of(x, step) for x in scanned)]
        )
        carry = results[:carried]
        rows.append(results[carried:])
    if not rows:
        return [*carry, *(np.zeros(variable.aval.shape) for variable in equation.outvars[carried:])]
    columns = zip(*rows[order], strict=True)
    return [*carry, *((np if type(c[0]) is np.ndarray else jax.numpy).stack(c) for c in columns)]


def _linear_solve(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    lengths = equation.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    arguments = [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
    return machine.run(equation.params["jaxprs"].solve, arguments)


def _reduce_precision(machine: Machine, equation: Any, operands: list[Any]) -> Sequence[Any]:
    """Like a cast: to a 16-bit format or more it does not round."""
    bits = 1 + equation.params["exponent_bits"] + equation.params["mantissa_bits"]
    return (
        machine.rounded(equation, operands) if bits >= 16 and machine.widened else _in_xla(equation, operands)
    )


_STRUCTURED: dict[str, Callable[[Machine, Any, list[Any]], Sequence[Any]]] = {
    **dict.fromkeys(CALLS, _call),
    **dict.fromkeys(_SILENT, lambda *_: []),
    "bitcast_convert_type": _bitcast,
    "cond": _cond,
    "convert_element_type": _convert,
    "custom_linear_solve": _linear_solve,
    "reduce_precision": _reduce_precision,
    "scan": _scan,
    "while": _while,
}
