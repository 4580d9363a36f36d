"""TensorFlow behind the adapter interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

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
from gpuemu_tf import arrays, widening


class TensorFlowAdapter(Adapter):
    name = "tf"
    strided = False

    def owns(self, value: object) -> bool:
        return isinstance(value, arrays.ARRAYS)

    def versions(self) -> dict[str, str]:
        return {"tensorflow": tf.__version__}

    def choose_device(self, requested: str) -> str:
        has_gpu = requested in ("auto", "cuda") and bool(tf.config.get_visible_devices("GPU"))
        if requested == "cuda" and not has_gpu:
            raise UsageError("device 'cuda' needs a GPU, and TensorFlow sees none; use 'cpu'")
        return "cuda" if has_gpu else "cpu"

    def describe_device(self, device: str) -> str:
        if device != "cuda":
            return super().describe_device(device)
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        return str(details.get("device_name", "GPU"))

    def default_precision(self, device: str, call: Callable[[], object] | None = None) -> str | None:
        return matmul_precision(device)

    def to_numpy(self, array: Any) -> np.ndarray:
        return arrays.to_numpy(array)

    def place(self, values: np.ndarray, layout: Layout, device: str, session: Session | None) -> Placed:
        return ImmutableArgument(values, arrays.from_numpy)

    def calling(self, device: str, dtypes: Sequence[str], report: Report) -> AbstractContextManager[object]:
        return tf.device("GPU:0" if device == "cuda" else "CPU:0")  # type: ignore[no-any-return]

    def vjp(self, function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(primals))
            outputs = function(*primals)
        if IN_REFERENCE.get() and not any(map(tf.is_tensor, outputs)):
            raise TypeError("it returned no tensor, so TensorFlow cannot differentiate it")

        def pullback(upstream: Sequence[Any]) -> Sequence[Any]:
            pairs = zip(outputs, upstream, strict=False)
            flowing = [(y, tf.cast(g, y.dtype)) for y, g in pairs if g is not None and tf.is_tensor(y)]
            if not flowing:
                return [None] * len(primals)
            roots, gradients = map(list, zip(*flowing, strict=True))
            try:
                return list(tape.gradient(roots, list(primals), gradients))
            except LookupError as error:
                if IN_REFERENCE.get() or isinstance(error, IndexError | KeyError):
                    raise
                return [None] * len(primals)  # An op has no registered gradient.

        return outputs, pullback

    def evaluate(
        self, function: FlatFunction, arrays_in: Sequence[np.ndarray], arithmetic: Arithmetic, /
    ) -> list[np.ndarray | None]:
        with running_reference():
            results = widening.evaluate(function, arrays_in, arithmetic)
        return [arrays.to_numpy(r) if self.owns(r) else None if r is None else np.asarray(r) for r in results]


def matmul_precision(device: str) -> str | None:
    return "tf32" if device == "cuda" and tf.config.experimental.tensor_float_32_execution_enabled() else None
