"""Hearing of a kernel's backward pass without taking any part in it.

JAX makes a backward pass by transposing the steps that tangents go through. So the tangents of a kernel's arguments
and results go through a step that changes nothing, and whose transposition is a call to Python. Forward mode, `remat`
and the kernel's own rules work as they did.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir


@dataclass(frozen=True)
class Flow:
    """What a backward pass has at some arrays. Under `vmap`, it is the last example's."""

    cotangents: Sequence[Any]  # None where there is none, or only the sum over a batch
    is_used: Sequence[bool]  # whether there is either
    is_perturbed: Sequence[bool]  # for each array that was only looked at: whether it is differentiated
    values: Sequence[Any]  # of those, and then of the arrays themselves, if they were asked for
    batches: int  # how many times it was mapped


def tapped(
    arrays: Sequence[Any],
    hear: Callable[[Flow], None],
    beside: Sequence[Any] = (),
    *,
    with_values: bool = False,
) -> list[Any]:
    """The same arrays. `hear` is called whenever a backward pass through them is traced."""

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def same(arrays: list[Any], beside: list[Any]) -> list[Any]:
        return arrays

    def rule(primals: Any, tangents: Any) -> Any:
        live = [at for at, tangent in enumerate(tangents[0]) if _is_live(tangent)]
        perturbed, count = list(map(_is_live, tangents[1])), len(tangents[0])

        def transposed(found: Mapping[int, Any], values: Sequence[Any], batches: int) -> None:
            known = {live[place]: cotangent for place, cotangent in found.items()}
            places = range(count)
            hear(
                Flow(list(map(known.get, places)), [at in known for at in places], perturbed, values, batches)
            )

        values = [*primals[1], *primals[0]] if with_values else []
        operands = [*(tangents[0][at] for at in live), *map(jax.lax.stop_gradient, values)]
        passed = _tap.bind(*operands, count=len(live), hear=transposed, mapped=()) if live else []
        known = dict(zip(live, passed, strict=True))
        return primals[0], [known.get(at, tangent) for at, tangent in enumerate(tangents[0])]

    same.defjvp(rule, symbolic_zeros=True)
    return list(same(list(arrays), list(beside)))


def _is_live(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and jax.numpy.issubdtype(tangent.dtype, jax.numpy.floating)


def _transpose(cotangents: Any, *operands: Any, count: int, hear: Any, mapped: Any) -> list[Any]:
    given = [None if type(each) is ad.Zero else each for each in cotangents] + list(operands[count:])
    for axes in reversed(mapped):
        pairs = enumerate(zip(given, axes, strict=True))
        given = [
            _last(array, axis) if axis is not None or at >= count else None for at, (array, axis) in pairs
        ]
    used = [at for at, each in enumerate(cotangents) if type(each) is not ad.Zero]
    hear({at: given[at] for at in used}, given[count:], len(mapped))
    linear = [
        each if ad.is_undefined_primal(x) else None for each, x in zip(cotangents, operands, strict=False)
    ]
    return [*linear, *[None] * (len(operands) - count)]


def _last(array: Any, axis: int | None) -> Any:
    return array if array is None or axis is None else jax.lax.index_in_dim(array, -1, axis, keepdims=False)


def _batch(operands: Any, axes: Any, *, count: int, hear: Any, mapped: Any) -> Any:
    return _tap.bind(*operands, count=count, hear=hear, mapped=(*mapped, tuple(axes))), axes[:count]


_tap = core.Primitive("gpuemu_tangents")
_tap.multiple_results = True
_tap.def_impl(lambda *operands, count, **_: operands[:count])
_tap.def_abstract_eval(lambda *avals, count, **_: avals[:count])
mlir.register_lowering(_tap, lambda context, *operands, count, **_: operands[:count])
ad.primitive_transposes[_tap] = _transpose
# A derivative of the backward pass is not the backward pass.
ad.primitive_jvps[_tap] = lambda primals, tangents, count, **_: (primals[:count], tangents[:count])
batching.primitive_batchers[_tap] = _batch
