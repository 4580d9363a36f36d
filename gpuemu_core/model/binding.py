"""Reading dimension sizes and the dtype off arrays that somebody else made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import CASE_DTYPE, leading_names


def bind_sizes(op: Op, values: Mapping[str, Any]) -> dict[str, int]:
    """Sizes that the arrays' shapes fix. `dims` and `constraints` limit generation only, so are not checked."""
    sizes: dict[str, int] = {}
    computed = []
    arrays = [
        (p, tuple(values[p.name].shape)) for p in op.inputs if p.is_array and values[p.name] is not None
    ]
    rank = next((len(shape) - len(p.dims or ()) for p, shape in arrays if p.leading), 0)
    sizes.update(dict.fromkeys(leading_names(max(rank, 0)), -1))
    for param, shape in arrays:
        axes = param.axes(max(rank, 0))
        if len(axes) != len(shape):
            raise UsageError(f"{param.name} has shape {list(shape)}, which does not fit {op.signature}")
        for axis, size in zip(axes, shape, strict=True):
            if axis.is_name and sizes.get(axis.text, -1) < 0:
                sizes[axis.text] = int(size)
            else:
                computed.append((param.name, shape, axis, size))
    for param in op.inputs:
        if param.name in op.smallest and not param.is_array and values[param.name] is not None:
            sizes.setdefault(param.name, int(values[param.name]))
    for name, shape, axis, size in computed:
        if axis.names <= sizes.keys() and axis(sizes) != size:
            raise UsageError(
                f"{name} has shape {list(shape)}, but {axis.text} is {axis(sizes)} in {op.signature}"
            )
    return sizes


def case_dtypes(op: Op, values: Mapping[str, Any]) -> list[str]:
    """The dtypes of the inputs that take the case's dtype, in order. Mixed precision gives several."""
    arrays = [p for p in op.inputs if p.is_array and values[p.name] is not None]
    return list(dict.fromkeys(values[p.name].dtype.name for p in arrays if p.dtypes[0] == CASE_DTYPE))
