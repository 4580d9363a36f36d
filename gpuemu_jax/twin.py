"""The reference of a bare `jax.jit` function: the jaxpr that XLA was given, run in numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_jax.interpreter.machine import equations_in, twin_p
from gpuemu_jax.precision import narrowest_in

_NOT_UNIQUE = frozenset(
    [
        "approx_top_k",
        "eig",
        "eigh",
        "empty",
        "empty2",
        "geqrf",
        "qr",
        "random_gamma",
        "rng_bit_generator",
        "schur",
        "svd",
    ]
)


def is_jitted(kernel: Any) -> bool:
    return type(kernel).__name__ == "PjitFunction"


def bind(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    """Shares the kernel's own trace, so it sees the same dtypes, x64 flag and captured values."""
    try:
        traced = kernel.trace(*args, **kwargs)
    except Exception as error:  # The caller is about to get it from the kernel itself.
        raise Unchecked("the kernel raised") from error
    jaxpr, structure = traced.jaxpr, jax.tree.structure(traced.out_info)
    static = kernel._jit_info
    closes_over = any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts)
    if closes_over or len(jaxpr.in_avals) != traced.in_tree.num_leaves:
        raise Unchecked("cannot run alone")
    if loose := _NOT_UNIQUE.intersection(equation.primitive.name for equation in equations_in(jaxpr)):
        raise Unchecked(f"{min(loose)} has more than one right answer")

    def twin(*args: Any, **kwargs: Any) -> Any:
        fixed = {number % len(args) for number in static.static_argnums if number < len(args)}
        positional = [value for number, value in enumerate(args) if number not in fixed]
        keywords = {name: value for name, value in kwargs.items() if name not in static.static_argnames}
        return structure.unflatten(twin_p.bind(*jax.tree.leaves((positional, keywords)), jaxpr=jaxpr))

    vars(twin)["precision"] = narrowest_in(jaxpr, jax.default_backend())
    return twin
