"""Running a JAX reference in float64, whatever dtypes its code names.

This rests on JAX's rules for casts and on its `Trace` class, which are private: tests/jax is the canary.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core as private
from jax._src.interpreters import partial_eval
from jax.extend.core import primitives

from gpuemu_core.sdk.basics import Undefined, dtypes
from gpuemu_core.sdk.kernels import Arithmetic, FlatFunction, Spec, Traces, narrowed
from gpuemu_jax.grid.survey import PallasMachine
from gpuemu_jax.interpreter.machine import equations_in

Program = Callable[[Sequence[np.ndarray], Arithmetic], Sequence[Any]]

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_traces: Traces[Program | None] = Traces()
# Part of every key of JAX's caches, so the user's own calls never meet a trace made for us.
_casts = jax.make_user_context(default_value=None)


def evaluate(function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Sequence[Any]:
    with jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        trace = functools.partial(_trace, formats=arithmetic.formats)
        if program := _traces.get(function, arrays, arithmetic.widened, trace):
            return program(arrays, arithmetic)
        if not arithmetic.widened:
            with jax.enable_x64(any(x.itemsize == 8 for x in arrays)):
                return function(*(jax.device_put(np.array(x)) for x in arrays))
        with jax.enable_x64(True), _casts("dropped"), private.set_current_trace(_Eager(arithmetic)):
            return function(*(_device_array(np.array(x)) for x in arrays))


@contextlib.contextmanager
def as_written(x64: bool) -> Iterator[None]:
    """Inside a reference, trace what follows just as the user's own call did."""
    with _casts(None), jax.enable_x64(x64):
        yield


def _trace(
    function: FlatFunction, specs: Sequence[Spec], widened: bool, formats: Sequence[str]
) -> Program | None:
    """None for a reference that needs values, as one with Python branches or calls to numpy does.

    The types in the jaxpr only decide how its constants were rounded, so the widest that traces is taken.
    """
    attempts: list[tuple[Sequence[Spec], str | None, bool]] = [
        (specs, "dropped", True),
        (specs, "kept", True),
    ]
    attempts += [(narrow, "kept", x64) for narrow in narrowed(specs) for x64 in (True, False)]
    if not widened:
        attempts = [(specs, None, any(spec.dtype == "float64" for spec in specs))]
    refusals, is_as_called = [], not widened
    while attempts:
        signature, casts, x64 = attempts.pop(0)
        structs = [jax.ShapeDtypeStruct(spec.shape, dtypes.to_numpy(spec.dtype)) for spec in signature]
        try:
            with jax.enable_x64(x64), _casts(casts):
                # JAX would keep `function` itself, and the arrays that it closes over, in its caches.
                jaxpr, results = jax.make_jaxpr(functools.partial(function), return_shape=True)(*structs)
        except _NEEDS_VALUES:
            return None
        except (TypeError, ValueError, AssertionError) as error:
            refusals.append(error)
            continue
        if not is_as_called and _draws(jaxpr):
            # A key gives other numbers in float64, so only the kernel's own dtypes give the kernel's.
            own, is_as_called = _as_called(specs, formats), True
            attempts = [(own, "kept", jax.config.jax_enable_x64 or any(s.dtype == "float64" for s in own))]
            continue
        # Without its casts, a reference would read the bits of the wrong format.
        if casts != "dropped" or all(e.primitive.name != "bitcast_convert_type" for e in equations_in(jaxpr)):
            return functools.partial(_run, jaxpr, jax.tree.structure(results))
    raise refusals[0]


def _draws(jaxpr: Any) -> bool:
    return any(equation.primitive.name == "random_bits" for equation in equations_in(jaxpr))


def _as_called(specs: Sequence[Spec], formats: Sequence[str]) -> list[Spec]:
    usual = next(filter(dtypes.is_float, formats), "float32")
    names = [*[usual] * len(specs), *formats][-len(specs) :] if specs else []
    return [
        Spec(s.shape, name) if dtypes.is_float(s.dtype) else s for s, name in zip(specs, names, strict=True)
    ]


def _run(jaxpr: Any, structure: Any, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Sequence[Any]:
    results = PallasMachine(arithmetic).run(jaxpr, arrays)
    return list(jax.tree.unflatten(structure, results))


def _device_array(values: Any) -> Any:
    with private.set_current_trace(private.eval_trace):
        return jax.device_put(values) if isinstance(values, np.ndarray | np.generic) else values


class _Eager(private.EvalTrace):  # type: ignore[misc]
    """Hands each primitive to the machine as it is called."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._machine = PallasMachine(arithmetic)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with private.set_current_trace(private.eval_trace), _casts("kept"):
            step = jax.make_jaxpr(lambda *operands: primitive.bind(*operands, **params))(*args)
            if _draws(step):
                raise Undefined("a reference that needs values cannot draw the kernel's random numbers")
            results = [_device_array(result) for result in self._machine.run(step, args)]
        return results if primitive.multiple_results else results[0]


def _keep_constants_wide() -> None:
    """A Python number takes the type of the array that it meets, and is rounded while tracing.

    So while we trace, casts down from float64 change no type, and casts of constants are not folded.
    """
    convert = primitives.convert_element_type_p
    bind, fold = convert.bind_with_trace, partial_eval.const_fold_rules[convert]

    def bind_unless_narrowing(trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if _casts.value == "dropped" and avals[0].dtype == np.float64 and not avals[0].weak_type:
            target = params["new_dtype"]
            if isinstance(target, np.dtype) and dtypes.is_float(target) and target.itemsize in (2, 4):
                rounding = jax.numpy.finfo(target)
                with private.set_current_trace(trace):
                    return jax.lax.reduce_precision(args[0], rounding.nexp, rounding.nmant)
        return bind(trace, args, avals, params)

    convert.def_bind_with_trace(bind_unless_narrowing)
    partial_eval.const_fold_rules[convert] = lambda *args: None if _casts.value else fold(*args)


_keep_constants_wide()
