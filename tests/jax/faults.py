"""A fault of the compiler's, planted: the jaxpr stays right, and XLA is given something else."""

import contextlib

import jax
from jax._src.interpreters import mlir


@contextlib.contextmanager
def miscompiled(primitive, wrong):
    """`wrong` gets the right result, and returns the one that the program will have."""
    right = mlir._lowerings[primitive]

    def lower(context, *operands, **params):
        results = right.rule(context, *operands, **params)
        return mlir.lower_fun(wrong, multiple_results=False)(
            context.replace(avals_in=context.avals_out), *results
        )

    mlir.register_lowering(primitive, lower)
    try:
        yield
    finally:
        mlir._lowerings[primitive] = right


def two_per_cent_off(primitive=jax.lax.atan_p):
    return miscompiled(primitive, lambda right: right * 1.02)
