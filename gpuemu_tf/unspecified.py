"""Corners that TensorFlow leaves open, in which XLA and its own kernels rightly differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpuemu_core.sdk.basics import Undefined
from gpuemu_core.sdk.kernels import Jitter

_RANKING = ("ArgMax", "ArgMin", "TopKV2")


def ranking_check(op: Any) -> Callable[[Sequence[Any]], None]:
    """A function of the op's operands that raises Undefined if their order is open."""
    kind = op.type
    is_unsorted = kind == "TopKV2" and not op.get_attr("sorted")

    def check(operands: Sequence[Any]) -> None:
        if is_unsorted and int(operands[1]) > 1:
            raise Undefined("an unsorted top_k has more than one right answer")
        if kind in _RANKING and (values := np.asarray(operands[0])).dtype.kind == "f":
            signs = np.signbit(values[values == 0])
            if np.isnan(values).any() or (kind == "TopKV2" and signs.any() and not signs.all()):
                raise Undefined(f"{kind} may put NaN and the two zeros in any order")

    return check


def anywhere_if_outside(values: Any, converted: Any, jitter: Jitter) -> Any:
    """A cast that is out of range may saturate or wrap. Under the oracle's probes it takes either end."""
    given, target = np.asarray(values), converted.dtype
    kind, inside = target.as_numpy_dtype, (given > target.min - 1.0) & (given < target.max + 1.0)
    ends = np.where(jitter(given.shape) > 1, kind(target.max), kind(target.min))
    return tf.constant(np.where(inside, converted.numpy(), ends), target)


def shifted_out(kind: str, operands: Sequence[Any], result: Any) -> Any:
    """XLA shifts every bit out, where TensorFlow's kernel limits the count."""
    values, count = (np.asarray(operand) for operand in operands)
    rest = np.zeros_like(values) if kind == "LeftShift" else np.where(values < 0, ~np.zeros_like(values), 0)
    return tf.constant(
        np.where((count < 0) | (count >= 8 * values.itemsize), rest, result.numpy()), result.dtype
    )
