"""Running a kernel outside the program that is being traced, and sampling it inside."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import LiveSite
from gpuemu_jax.interpreter.machine import equations_in


@contextlib.contextmanager
def outside_the_program() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.transfer_guard("allow"))
        stack.callback(core.trace_ctx.set_axis_env, core.trace_ctx.axis_env)
        core.trace_ctx.set_axis_env(core.top_axis_env)
        if jax.sharding.get_abstract_mesh().manual_axes:  # Under shard_map, one device's share runs alone.
            stack.enter_context(jax.set_mesh(None))
        yield


def sample_in_graph(
    site: LiveSite, arrays: Sequence[Any], is_due: Callable[[], bool], receive: Callable[[list[Any]], None]
) -> None:
    """The program asks the host whether a check is due, and only then sends it the arrays."""
    types = [jax.typeof(array) for array in arrays]

    def arrive(*values: Any) -> None:
        if any(value.dtype != aval.dtype for value, aval in zip(values, types, strict=True)):
            site.skip("x64 is off on XLA's threads")
        else:
            receive(list(map(as_given, map(np.asarray, values), types)))

    example = _last_example([jax.lax.stop_gradient(array) for array in arrays])
    # Depending on a result keeps the question inside a loop, and after the kernel.
    due = jax.pure_callback(
        lambda _: np.bool_(is_due()), jax.ShapeDtypeStruct((), bool), (example[-1] != 0).any()
    )
    jax.lax.cond(due, lambda: jax.debug.callback(arrive, *example), lambda: None)


def as_given(values: Any, aval: Any) -> Any:
    """A Python number that jit turned into an array must not decide the dtype of what it meets."""
    return values.item() if aval.weak_type and not aval.shape else values


def in_a_batch(run: Function, batched: Sequence[bool], *arrays: Any) -> Any:
    """As the second of two examples, since a kernel's rule for vmap can be wrong where the kernel is right."""
    pairs = zip(arrays, batched, strict=True)
    stacked = [jax.numpy.stack([_other(x), x]) if mapped else x for x, mapped in pairs]
    results = jax.vmap(run, [0 if mapped else None for mapped in batched])(*stacked)
    return jax.tree.map(lambda both: both[1], results)


def _other(example: Any) -> Any:
    """Integers are left alone: their order may be what makes them valid."""
    return jax.numpy.flip(example) / 2 if jax.numpy.issubdtype(example.dtype, np.floating) else example


def run_if_harmless(run: Function, arrays: Sequence[Any]) -> Any:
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
