"""Checking a kernel that is called under jit, vmap, grad or scan, where its arguments have no values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters.batching import BatchTracer

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import LiveSite, staged
from gpuemu_jax import hearing, twin
from gpuemu_jax.interpreter.machine import equations_in
from gpuemu_jax.precision import matmul_precision, products_in


def call_traced(site: LiveSite, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = function(*args, **kwargs)
    call = staged.StagedCall(site, "jax", matmul_precision(jax.default_backend()))
    with call.counting_problems():
        arrays = call.add_arguments(args, kwargs)
        if site.mode_is_set:
            with call.counting_problems():
                is_bare = twin.is_jitted(function) and site.request.is_bare
                reference = twin.bind(function, args, kwargs) if is_bare else None
                _sample_in_graph(call, [*arrays, *call.add_result(result)], reference)
                result = jax.tree.map(_behind_a_barrier, result)
        batched = [isinstance(array, BatchTracer) for array in arrays]
        if site.due(("traced", any(batched), *call.key)):
            made = list(map(_as_given, call.generate(args, kwargs), map(jax.typeof, arrays)))
            _check_generated(call, function, made, batched)
    return result


def _check_generated(
    call: staged.StagedCall, function: Function, made: list[Any], batched: list[bool]
) -> None:
    """Compile the kernel alone and run it on made-up values. The caller's program is not changed."""
    run: Function = functools.partial(call.with_arguments, function)
    if any(batched):
        run = functools.partial(_in_a_batch, run, batched)
    witness, result = hearing.PallasWitness(), None
    with _outside_the_program():
        try:
            with witness.watching():
                result, jaxpr = staged.run_alone(functools.partial(_run_if_harmless, run, made))
            # The program that calls it has the same products.
            call.precision = products_in(jaxpr, jax.default_backend())
        except Unchecked:
            if not witness.record().findings:
                raise
        record, has_integers = witness.record(), not all(dtypes.is_float(form.dtype) for form in call.forms)
        if record.findings and has_integers and call.site.request.op is None:
            raise Unchecked("cannot run alone")  # Made-up indices may collide where real ones never do.
        submit = functools.partial(call.submit, result=result, generated=True, record=record)
        call.with_arguments(lambda *args, **kwargs: submit(args, kwargs), *made)


@contextlib.contextmanager
def _outside_the_program() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.transfer_guard("allow"))
        stack.callback(core.trace_ctx.set_axis_env, core.trace_ctx.axis_env)
        core.trace_ctx.set_axis_env(core.top_axis_env)
        if jax.sharding.get_abstract_mesh().manual_axes:  # Under shard_map, one device's share runs alone.
            stack.enter_context(jax.set_mesh(None))
        yield


def _sample_in_graph(call: staged.StagedCall, arrays: Sequence[Any], reference: Function | None) -> None:
    """The program asks the host whether a check is due, and only then sends it the arrays."""
    call.refuse_beyond(staged.MOST_SENT_BYTES)
    key, types = ("compiled", *call.key), [jax.typeof(array) for array in arrays]

    def is_due(_: Any) -> np.bool_:
        return np.bool_(call.site.due(key))

    def receive(*values: Any) -> None:
        if any(value.dtype != aval.dtype for value, aval in zip(values, types, strict=True)):
            call.site.skip("x64 is off on XLA's threads")
        else:
            call.receive(list(map(_as_given, map(np.asarray, values), types)), reference=reference)

    example = _last_example([jax.lax.stop_gradient(array) for array in arrays])
    # Depending on a result keeps the question inside a loop, and after the kernel.
    due = jax.pure_callback(is_due, jax.ShapeDtypeStruct((), bool), (example[-1] != 0).any())
    jax.lax.cond(due, lambda: jax.debug.callback(receive, *example), lambda: None)


def _behind_a_barrier(leaf: Any) -> Any:
    """XLA's GPU compiler crashes on a softmax that is the program's result and has another reader too."""
    is_float = isinstance(leaf, jax.core.Tracer) and jax.numpy.issubdtype(leaf.dtype, np.floating)
    return jax.lax.optimization_barrier(leaf) if is_float else leaf


def _as_given(values: Any, aval: Any) -> Any:
    """A Python number that jit turned into an array must not decide the dtype of what it meets."""
    return values.item() if aval.weak_type and not aval.shape else values


def _in_a_batch(run: Function, batched: Sequence[bool], *arrays: Any) -> Any:
    """As the second of two examples, since a kernel's rule for vmap can be wrong where the kernel is right."""
    pairs = zip(arrays, batched, strict=True)
    stacked = [jax.numpy.stack([_other(x), x]) if mapped else x for x, mapped in pairs]
    results = jax.vmap(run, [0 if mapped else None for mapped in batched])(*stacked)
    return jax.tree.map(lambda both: both[1], results)


def _other(example: Any) -> Any:
    """Integers are left alone: their order may be what makes them valid."""
    return jax.numpy.flip(example) / 2 if jax.numpy.issubdtype(example.dtype, np.floating) else example


def _run_if_harmless(run: Function, arrays: Sequence[Any]) -> Any:
    traced = jax.jit(run).trace(*arrays)
    if _has_side_effects(traced.jaxpr):
        raise Unchecked("side effects")
    if any(map(_may_never_end, equations_in(traced.jaxpr))):
        raise Unchecked("loop that depends on values")
    return jax.block_until_ready(traced.lower().compile()(*arrays)), traced.jaxpr


def _has_side_effects(jaxpr: Any) -> bool:
    """JAX's interpreters of a TPU and a GPU give a Pallas kernel the effects of callbacks, but it has none."""
    has_callbacks = any(equation.primitive.name == "io_callback" for equation in equations_in(jaxpr))
    return has_callbacks or any(not type(effect).__name__.endswith("IOEffect") for effect in jaxpr.effects)


def _may_never_end(equation: Any) -> bool:
    if equation.primitive.name != "while":
        return False
    atoms = (atom for step in equations_in(equation.params["cond_jaxpr"]) for atom in step.invars)
    return any(jax.numpy.issubdtype(atom.aval.dtype, np.floating) for atom in atoms)


def _unbatch(size: int, batched: Any, arrays: list[Any]) -> tuple[list[Any], list[bool]]:
    last = [x[-1] if mapped else x for x, mapped in zip(arrays, batched[0], strict=True)]
    return _last_example(last), [False] * len(last)


# Under vmap a callback would be copied into the program once for each member of the batch.
_last_example = jax.custom_batching.custom_vmap(lambda arrays: arrays)
_last_example.def_vmap(_unbatch)
