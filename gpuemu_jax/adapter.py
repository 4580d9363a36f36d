"""JAX behind the adapter interface."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import (
    IN_REFERENCE,
    Adapter,
    Arithmetic,
    FlatFunction,
    ImmutableArgument,
    Layout,
    Placed,
    Pullback,
    Report,
    Session,
    running_reference,
)
from gpuemu_jax import pallas, precision, widening


class JaxAdapter(Adapter):
    name = "jax"
    strided = False

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def versions(self) -> dict[str, str]:
        return {"jax": jax.__version__, "jaxlib": importlib.metadata.version("jaxlib")}

    def choose_device(self, requested: str) -> str:
        has_gpu = requested in ("auto", "cuda") and jax.default_backend() == "gpu"
        if requested == "cuda" and not has_gpu:
            raise UsageError("device 'cuda' needs a GPU, and JAX sees none; use 'cpu'")
        return "cuda" if has_gpu else "cpu"

    def describe_device(self, device: str) -> str:
        return str(_device(device).device_kind) if device == "cuda" else super().describe_device(device)

    def default_precision(self, device: str, call: Callable[[], object] | None = None) -> str | None:
        backend = _device(device).platform
        return precision.products_of(call, backend) if call else precision.matmul_precision(backend)

    def place(self, values: np.ndarray, layout: Layout, device: str, session: Session | None) -> Placed:
        return ImmutableArgument(values, functools.partial(_to_device, _device(device)))

    @contextlib.contextmanager
    def calling(self, device: str, dtypes: Sequence[str], report: Report) -> Iterator[None]:
        # Indices beside floats do not switch x64 on: that would change every default type in the kernel.
        only_integers = not any("float" in name for name in dtypes)
        wide = "float64" in dtypes or (only_integers and any(name.endswith("64") for name in dtypes))
        with (
            pallas.sanitizing(report),
            jax.default_device(_device(device)),
            jax.enable_x64(wide or jax.config.jax_enable_x64),
        ):
            yield

    def vjp(self, function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
        return _vjp(function, primals)

    def evaluate(
        self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic, /
    ) -> list[np.ndarray | None]:
        with running_reference():
            results = widening.evaluate(function, arrays, arithmetic)
        return [None if result is None else np.array(result) for result in results]


def _device(device: str) -> Any:
    return jax.local_devices(backend="gpu" if device == "cuda" else "cpu")[0]


def _to_device(device: Any, values: np.ndarray) -> Any:
    """Without x64, int64 becomes int32 as it would for the user, unless that would lose a value."""
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if narrow == values.dtype or np.array_equal(values.astype(narrow), values):
        return jax.device_put(values, device)
    with jax.enable_x64(True):
        return jax.device_put(values, device)


def _vjp(function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
    try:
        outputs, backward = jax.vjp(lambda *arguments: list(function(*arguments)), *primals)
    except (ValueError, NotImplementedError, AssertionError, jax.errors.TracerArrayConversionError):
        if IN_REFERENCE.get():
            raise
        # If the plain call works, it was differentiation that failed: the gradient is missing.
        return function(*primals), lambda upstream: [None] * len(primals)

    def pullback(upstream: Sequence[Any]) -> Sequence[Any]:
        padded = [*upstream, *[None] * (len(outputs) - len(upstream))]
        return list(
            backward([_cotangent(output, given) for output, given in zip(outputs, padded, strict=True)])
        )

    return outputs, pullback


def _cotangent(output: Any, given: Any) -> Any:
    if not jax.numpy.issubdtype(output.dtype, np.inexact):
        return np.zeros(output.shape, jax.dtypes.float0)
    return jax.numpy.zeros_like(output) if given is None else given.astype(output.dtype)
