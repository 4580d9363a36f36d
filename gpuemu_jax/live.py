"""`@gpuemu.validate` on JAX code."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.core import trace_state_clean

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import (
    SUSPENDED,
    Fetch,
    Form,
    Function,
    LiveAdapter,
    NotNow,
    Selection,
    Unchecked,
    Witness,
)
from gpuemu_core.sdk.live import Attempt, Check, LiveSite, checks, staged
from gpuemu_jax import hearing, jitted, modules, pallas, traced
from gpuemu_jax.precision import matmul_precision, products_in
from gpuemu_jax.twin import calls
from gpuemu_jax.twin.calls import is_jitted
from gpuemu_jax.twin.flat import is_key


class JaxLive(LiveAdapter):
    framework = "jax"

    def eager_twin(self, kernel: Any) -> Function | None:
        return staged.unbound(jitted.unwatched(kernel), kernel.__wrapped__) if is_jitted(kernel) else None

    def twin_check(
        self, twin: Any, args: Sequence[Any], kwargs: Mapping[str, Any], attempt: Attempt
    ) -> Check:
        kernel = vars(twin)["compiled_as"]
        trace: calls.Traced | None = vars(twin).get("traced_as")
        if trace is None:
            try:
                with hearing.as_when_watched():
                    trace = calls.Traced.for_call(kernel, args, kwargs)
            except Exception as error:  # The caller is about to get it from the kernel itself.
                raise Unchecked("the kernel raised") from error
        named = checks.Entry.of(twin).bind(args, kwargs)[1].arguments
        public = attempt.site.public
        return trace.begin_call(public if is_jitted(public) else kernel, args, kwargs, attempt, named)

    def wrap(self, kernel: Any, site: LiveSite) -> Any:
        return jitted.decorated(kernel, site) if is_jitted(kernel) else None

    def owns(self, kind: type) -> bool:
        return kind.__name__ == "ArrayImpl" or self.is_tracer(kind)

    def is_tracer(self, kind: type) -> bool:
        return issubclass(kind, jax.core.Tracer)

    def key_function(self, kind: type) -> Callable[[Any], Hashable]:
        return operator.attrgetter("aval.shape", "aval.dtype")

    def form(self, array: Any) -> Form:
        if getattr(array.dtype, "name", None) not in dtypes.NAMES:
            raise Unchecked("unsupported dtype")
        if not all(isinstance(size, int) for size in array.shape):
            raise Unchecked("symbolic shape")
        backend = _backend(array)
        return Form(array.shape, array.dtype.name, None, "cuda" if backend == "gpu" else backend)

    def prepare(self, arrays: Sequence[Any]) -> str | None:
        pallas.allow_on_cpu()
        if not trace_state_clean():
            raise NotNow("traced")  # Its arguments are constants, but its result will have no values.
        return matmul_precision(next(map(_backend, arrays), jax.default_backend()))

    def narrow_precision(
        self, allowed: str | None, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str | None:
        # Only a jitted kernel has a trace to read: any other would have to run twice.
        if allowed is None or not is_jitted(kernel):
            return allowed
        return products_in(kernel.trace(*args, **kwargs).jaxpr, jax.default_backend())

    def witness(self, inputs: Sequence[Any], limit: float) -> Witness | None:
        on_cpu = any(isinstance(array, jax.Array) and _backend(array) == "cpu" for array in inputs)
        return hearing.PallasWitness() if on_cpu else None

    def snapshot(self, array: Any, selection: Selection) -> Fetch:
        if isinstance(array, jax.core.Tracer):
            raise Unchecked("traced")
        if array.is_deleted() or not array.is_fully_addressable:
            raise Unchecked("donated" if array.is_deleted() else "on another host")
        # Arrays never change, but the kernel or the next step may be given this one's memory.
        with jax.transfer_guard("allow"):
            if selection:
                copy = _pick(array, {axis: np.array(kept, np.int32) for axis, kept in selection.items()})
            else:
                copy = jax.device_put(array, array.sharding, may_alias=False)
        return functools.partial(_fetch, copy)

    def as_real(self, array: Any) -> Any:
        if isinstance(array, jax.core.Tracer) and is_key(array) and array.dtype == jax.random.key_dtype():
            return jax.random.key_data(array)  # Its words stand for it in the same way.
        # Only a reference's trace may be added to, never the program's.
        is_ours = SUSPENDED.get() or (trace_state_clean() and not isinstance(array, jax.core.Tracer))
        if getattr(array.dtype, "kind", None) != "c" or not is_ours:
            return None
        return jax.numpy.stack([array.real, array.imag], -1)

    def as_complex(self, pairs: Any) -> Any:
        if pairs.dtype == np.uint32:
            return jax.random.wrap_key_data(pairs)
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])

    def expand(self, value: Any) -> tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Any]] | None:
        """A module of Flax or Equinox, or any other registered pytree."""
        return modules.expanded(value) if modules.is_bound(value) else modules.of_pytree(value)

    def weight_of(self, layer: Any, name: str) -> Any | None:
        return modules.weight_of(layer, name)

    def drain(self) -> None:
        if trace_state_clean():
            # A program that failed has told its caller so, and has no more samples to send.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.effects_barrier()

    def call_traced(
        self, site: LiveSite, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        pallas.allow_on_cpu()
        return traced.call_traced(site, function, args, kwargs)


def _backend(array: Any) -> str:
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return str(jax.default_backend())
    return str(next(iter(array.sharding.device_set)).platform)


@jax.jit  # type: ignore[untyped-decorator]
def _pick(array: Any, selection: Mapping[int, Any]) -> Any:
    for axis, kept in selection.items():
        array = jax.numpy.take(array, kept, axis, mode="clip")
    return array


def _fetch(copy: Any) -> np.ndarray:
    with jax.transfer_guard("allow"):
        return np.array(copy, order="C")
