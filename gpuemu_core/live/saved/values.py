"""Generated values for a saved call, and its arrays on a device."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.model.layouts import Layout, conform, dense_strides
from gpuemu_core.model.saved import Input
from gpuemu_core.model.values import FAMILIES
from gpuemu_core.plugin.device import Session

# A family of floats and a pattern of integers for each try. Nothing says what a graph's inputs mean, so the
# families that are extreme enough to leave the domain of correct code are not among them.
DRAWS = (
    ("gaussian", "scattered"),
    ("positive", "counting"),
    ("uniform", "flags"),
    ("small", "ones"),
    ("negative", "scattered"),
    ("rising", "counting"),
    ("spikes", "highest"),
    ("ties", "zeros"),
)


def generated(given: Input, family: str, pattern: str, bound: int, seed: int) -> np.ndarray:
    """Integers lie from 0 to below `bound`."""
    rng, shape = Rng(seed, given.name, family, pattern), given.shape
    if (usual := _usual(given)) is not None:
        values = np.broadcast_to(usual, shape)
    elif not dtypes.is_float(given.dtype):
        limit = 2 if given.dtype == "bool" else min(bound, int(np.iinfo(given.dtype).max) + 1)
        values = _integers(rng, shape, pattern, limit)
    elif not given.is_weight:
        values = FAMILIES[family](rng, shape, given.dtype)
    elif len(shape) > 1:  # As a model is initialised, so that many layers neither overflow nor saturate.
        values = rng.gaussian(shape) / math.sqrt(max(math.prod(shape[1:]), 1))
    else:
        values = 1 + 0.2 * rng.gaussian(shape)
    is_float = dtypes.is_float(given.dtype)
    return dtypes.round_to(np.asarray(values), given.dtype) if is_float else values.astype(given.dtype)


def placed(
    given: Input, values: np.ndarray, framework: str, device: str, session: Session | None = None
) -> Any:
    adapter = adapter_for("numpy" if given.place == "numpy" else framework)
    strides = given.strides if adapter.strided and given.strides is not None else dense_strides(given.shape)
    layout, is_moved = Layout(given.shape, strides), given.place == "device" or not adapter.strided
    array = adapter.place(
        conform(values, layout), layout, device if is_moved else "cpu", session if is_moved else None
    ).array
    return saver_for(framework).as_weight(array) if given.is_weight else array


def _usual(given: Input) -> np.ndarray | None:
    """A correct kernel may take it for granted that a mask is causal, or that its angles are rotary's."""
    shape, is_float = given.shape, dtypes.is_float(given.dtype)
    if re.search(r"(attention|attn|causal)_mask", given.name) and len(shape) in (2, 4):
        shown = (
            np.tri(*shape[-2:], max(shape[-1] - shape[-2], 0), bool) if len(shape) == 4 else np.array(True)
        )
        return np.where(shown, 0, -dtypes.largest(given.dtype)) if is_float else shown
    found = re.search(r"(?:^|_)(?:(cos)|sin|position_embeddings_(?:(0)|1))_?\d*$", given.name)
    if found and is_float and len(shape) > 1 and shape[-1] % 2 == 0:
        half = np.outer(np.arange(shape[-2]) + 1, 1e4 ** -np.linspace(0, 1, shape[-1] // 2, endpoint=False))
        return np.tile((np.cos if any(found.groups()) else np.sin)(half), 2)
    return None


def _integers(rng: Rng, shape: tuple[int, ...], pattern: str, bound: int) -> np.ndarray:
    count = math.prod(shape)
    if pattern == "scattered" and count <= bound <= 1 << 24:
        return rng.permutation(bound)[:count].reshape(shape)  # Two writes to one place could not be judged.
    if pattern in ("scattered", "flags"):
        return rng.integers(0, (bound if pattern == "scattered" else min(bound, 2)) - 1, shape)
    if pattern == "counting" and shape:
        return np.broadcast_to(np.minimum(np.arange(shape[-1]), bound - 1), shape)
    return np.full(shape, {"ones": min(1, bound - 1), "highest": bound - 1}.get(pattern, 0))
