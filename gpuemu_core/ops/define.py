"""Declaring a built-in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuemu_core.model.op import Builtin, Op
from gpuemu_core.model.signature import LEADING, Scalar

# References return whatever numpy's operators give, and are checked against other libraries in tests.
Array = Any
Gradients = Mapping[str, np.ndarray]

_ALIASES = {
    "axis": ("dim",),
    "eps": ("epsilon", "variance_epsilon"),
    "scale": ("sm_scale", "softmax_scale", "scaling"),
    "causal": ("is_causal",),
    "keepdims": ("keepdim",),
    "negative_slope": ("slope", "alpha"),
}


def builtin(
    name: str,
    signature: str,
    reference: Callable[..., Any] | None,
    vjp: Callable[..., Gradients] | None,
    summary: str,
    *,
    aliases: Mapping[str, tuple[str, ...]] | None = None,
    alternatives: tuple[Mapping[str, Scalar], ...] = (),
    fallback_ranks: tuple[int, ...] = (2, 0),
    rank: int = 1,
    is_smooth: bool = False,
    **options: Any,
) -> Op:
    """Cases have `rank` leading axes, as most kernels expect; a check of given arrays takes any number."""
    leading = LEADING in signature
    dims = {**({LEADING: rank} if leading else {}), **options.pop("dims", {})}
    op = Op(signature, reference, name=name, reference_framework="numpy", dims=dims, **options)
    # Unlike a user's flags, a convention such as keepdims is varied only where it is given a domain.
    return op.changed(
        dtypes_are_given=False,
        domains={key: domain for key, domain in op.domains.items() if key in options.get("domains", {})},
        builtin=Builtin(
            summary, vjp, {**_ALIASES, **(aliases or {})}, alternatives, fallback_ranks * leading, is_smooth
        ),
    )


smooth = functools.partial(builtin, is_smooth=True)


def sum_to_last_axis(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1]).sum(axis=0)
