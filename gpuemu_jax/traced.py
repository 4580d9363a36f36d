"""Checking a kernel that is called under jit, vmap, grad or scan, where its arguments have no values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.batching import BatchTracer

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import LiveSite, staged
from gpuemu_jax import alone, hearing
from gpuemu_jax.backward import Backward
from gpuemu_jax.precision import matmul_precision, products_in
from gpuemu_jax.twin import calls


def call_traced(site: LiveSite, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    call = staged.StagedCall(site, "jax", matmul_precision(jax.default_backend()))
    is_bare, arrays, passes = calls.is_jitted(function) and site.request.is_bare, None, None
    with call.counting_problems():
        arrays = call.add_arguments(args, kwargs)
        # A bare kernel's backward pass is JAX's own work, and is judged with the step that holds it.
        passes = None if is_bare else Backward(call, function, arrays)
    given = passes.entering(args, kwargs) if passes else (args, kwargs)
    result = function(*given[0], **given[1])
    if arrays is None:
        return result
    with call.counting_problems():
        batched, key = [isinstance(array, BatchTracer) for array in arrays], call.key
        results = None
        with contextlib.suppress(Unchecked):  # Said below, if the result is needed.
            results = call.add_result(result)
        if site.mode_is_set and results is not None:
            with call.counting_problems():
                call.refuse_beyond(staged.MOST_SENT_BYTES)
                receive = functools.partial(
                    call.receive, reference=_with_trace(function, args, kwargs) if is_bare else None
                )
                alone.sample_in_graph(
                    site, [*arrays, *results], functools.partial(site.due, ("compiled", *key)), receive
                )
        if passes and results is not None:
            result = passes.leaving(result, results)
        if site.mode_is_set:
            result = jax.tree.map(_behind_a_barrier, result)
        if site.due(("traced", any(batched), *key)):
            made = list(map(alone.as_given, call.generate(args, kwargs), map(jax.typeof, arrays)))
            _check_generated(call, function, made, batched)
    return result


def _with_trace(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    """A twin that need not trace the kernel again on one of XLA's threads."""
    twin = staged.unbound(kernel, kernel.__wrapped__)
    vars(twin)["traced_as"] = calls.Traced.for_call(kernel, args, kwargs)
    return twin


def _check_generated(
    call: staged.StagedCall, function: Function, made: list[Any], batched: list[bool]
) -> None:
    """Compile the kernel alone and run it on made-up values. The caller's program is not changed."""
    run: Function = functools.partial(call.with_arguments, function)
    if any(batched):
        run = functools.partial(alone.in_a_batch, run, batched)
    witness, result = hearing.PallasWitness(), None
    with alone.outside_the_program():
        try:
            with witness.watching():
                result, jaxpr = staged.run_alone(functools.partial(alone.run_if_harmless, run, made))
            # The program that calls it has the same products.
            call.precision = products_in(jaxpr, jax.default_backend())
        except Unchecked:
            if not witness.record().findings:
                raise
        record, has_integers = (
            witness.record(),
            not all(dtypes.is_float(form.dtype) for form in call.forms[: len(made)]),
        )
        if record.findings and has_integers and call.site.request.op is None:
            raise Unchecked("cannot run alone")  # Made-up indices may collide where real ones never do.
        submit = functools.partial(call.submit, result=result, generated=True, record=record)
        call.with_arguments(lambda *args, **kwargs: submit(args, kwargs), *made)


def _behind_a_barrier(leaf: Any) -> Any:
    """XLA's GPU compiler crashes on a softmax that is the program's result and has another reader too."""
    is_float = isinstance(leaf, jax.core.Tracer) and jax.numpy.issubdtype(leaf.dtype, np.floating)
    return jax.lax.optimization_barrier(leaf) if is_float else leaf
