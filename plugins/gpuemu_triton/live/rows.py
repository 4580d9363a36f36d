"""Finding the axes along which a large launch can be judged on a few rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuemu_core.live.rows import Axis, Rows
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.plugin.live import Selection


def rows_of(
    op: Op,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, np.ndarray],
    dependent: set[str],
    *,
    by_name: bool,
) -> Rows:
    """Each axis of the first output but its last is a candidate. `Rows` tests them before it blames a kernel."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    sizes, shape = bind_sizes(op, inputs), next(iter(outputs.values())).shape
    names = {p.name: [axis.text for axis in p.axes(leading_rank(sizes))] for p in (*op.inputs, *op.outputs)}
    own = names[op.outputs[0].name]
    axes = []
    for at, (label, size) in enumerate(zip(own, shape[:-1] or shape, strict=False)):
        holders = [
            name
            for name, array in arrays.items()
            if array.shape[at : at + 1] == (size,)
            and (names[name][at] == label if by_name else array.ndim >= len(shape))
        ]
        if holders and all(output.shape[at : at + 1] == (size,) for output in outputs.values()):
            axes.append(Axis(label, size, dict.fromkeys(holders, at), lambda name, at=at: at))  # type: ignore[misc]

    def work(shorter: Mapping[str, int]) -> float:
        shares = {axis: shorter.get(axis.name, axis.size) / max(axis.size, 1) for axis in axes}
        given = sum(
            array.size * math.prod(share for axis, share in shares.items() if name in axis.inputs)
            for name, array in arrays.items()
        )
        made = sum(output.size for output in outputs.values()) * math.prod(shares.values())
        now = {**op.smallest, **sizes, **shorter}
        batch = math.prod(size for name, size in now.items() if name.startswith(LEADING))
        return max(given + made, batch * int(op.cost(now)) if op.cost else 0)

    return Rows(axes, work, dependent)


def select(value: Any, selection: Selection) -> Any:
    for axis, kept in selection.items():
        value = value[(slice(None),) * axis + (list(kept),)]
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value
