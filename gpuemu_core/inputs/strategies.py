"""Cases for Hypothesis. It draws a recipe, not elements, so large tensors cost it nothing and still shrink."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from gpuemu_core.base.errors import missing_extra
from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import UPSTREAM, Case
from gpuemu_core.inputs.shapes import CLASSES, affordable
from gpuemu_core.model.layouts import canonical_layouts
from gpuemu_core.model.op import Op, canonical_dtypes
from gpuemu_core.model.seeds import HISTORIES, MAX_CONFIGS
from gpuemu_core.model.signature import LEADING
from gpuemu_core.model.solver import nearest
from gpuemu_core.model.values import ADVERSARIAL
from gpuemu_core.ops import resolve_op

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

_FEW_SIZES = 12


def cases(
    op: Op | str, *, dtypes: Iterable[object] | None = None, layouts: Iterable[str] | None = None
) -> SearchStrategy[Case]:
    """Cases of an op, for `gpuemu.assert_valid`. They shrink towards small, contiguous and float32."""
    try:
        from hypothesis import strategies as st
    except ImportError:
        raise missing_extra("Hypothesis", "hypothesis") from None
    resolved = resolve_op(op)
    dtype_names = resolved.dtypes if dtypes is None else canonical_dtypes(dtypes)
    layout_names = resolved.layouts if layouts is None else canonical_layouts(layouts)
    edges = sorted({size for pools in CLASSES.values() for size in pools[0]})

    def size(draw: DrawFn, options: np.ndarray) -> int:
        if len(options) <= _FEW_SIZES:
            return int(draw(st.sampled_from(options.tolist())))
        # The edge only caps the size, so that shrinking can go on below it one step at a time.
        return nearest(options, min(draw(st.sampled_from(edges)), draw(st.integers(0, 4 * edges[-1]))))

    @st.composite
    def recipes(draw: DrawFn) -> Case:
        rank = draw(st.sampled_from(resolved.ranks))
        allowed = resolved.allowed_sizes(rank)
        wishes = {name: size(draw, options) for name, options in allowed.items()}
        sizes = affordable(resolved, allowed, wishes, None, {}, Rng(0))
        names = [param.name for param in resolved.arrays]
        varied = draw(st.booleans())
        chosen = {name: draw(st.sampled_from(layout_names)) for name in (*names, UPSTREAM)}
        return Case(
            resolved,
            sizes=sizes if rank else {**sizes, LEADING: []},
            dtype=draw(st.sampled_from(dtype_names)),
            values={name: draw(st.sampled_from(ADVERSARIAL)) for name in names},
            layouts=chosen if varied else layout_names[0],
            history=draw(st.sampled_from(HISTORIES)),
            config=draw(st.integers(0, MAX_CONFIGS - 1)),
            seed=draw(st.integers(0, 2**32 - 1)),
        )

    return recipes()
