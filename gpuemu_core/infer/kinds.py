"""What an input may hold, told from an example of it and from what the reference takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.domains import NAMED, Between, Domain, Draw

Kind = Literal["real", "positive", "unit", "probabilities", "symmetric", "upper", "lower", "labels", "own"]
_FEW_VALUES, _ENOUGH = 3, 8
_SMALLEST = 2.0**-14
_DOMAINS: dict[str, Domain] = {
    "positive": NAMED["positive"],
    "unit": Between(_SMALLEST, 1 - 2.0**-7),
    "probabilities": NAMED["probabilities"],
}


def kinds_of(
    examples: Sequence[np.ndarray], undefined: Callable[[Sequence[np.ndarray]], float]
) -> list[Kind]:
    """`undefined` gives the share of the reference's results that are not finite; 1 if it raises.

    Values from 0 to 1 say nothing by themselves: `torch.rand` is how most examples are made.
    """
    kinds, usual = [_apparent(each) for each in examples], undefined(examples)
    for at, example in enumerate(examples):
        if kinds[at] != "real":
            continue
        noise = 3 * Rng(0, "kinds", at).gaussian(example.shape)
        trials: dict[Kind, np.ndarray] = {"real": noise}
        if (example >= 0).all():
            trials |= {"positive": np.abs(noise), "unit": np.abs(noise) / (1 + np.abs(noise))}
        tried = (
            (kind, [*examples[:at], np.asarray(values).astype(example.dtype), *examples[at + 1 :]])
            for kind, values in trials.items()
        )
        kinds[at] = next((kind for kind, inputs in tried if undefined(inputs) <= usual), "own")
    return kinds


def _apparent(example: np.ndarray) -> Kind:
    if not dtypes.is_differentiable(example.dtype):
        return "labels"
    values = dtypes.widen(example)
    if not np.isfinite(values).all():
        return "labels"  # a mask
    if values.size < _ENOUGH or (values == values.flat[0]).all():
        return "real"
    if len(np.unique(values.reshape(-1)[:4096])) <= _FEW_VALUES and set(np.unique(values)) <= {-1, 0, 1}:
        return "labels"
    slack = 16 * dtypes.unit(example.dtype.name) + 1e-4
    if (values >= 0).all() and np.allclose(values.sum(-1), 1, atol=slack):
        return "probabilities"
    if values.ndim > 1 and min(values.shape[-2:]) > 2:
        square = values.shape[-1] == values.shape[-2]
        tests: tuple[Kind, ...] = ("upper", "lower", "symmetric") if square else ("upper", "lower")
        return next((kind for kind in tests if np.array_equal(shaped(kind, values), values)), "real")
    return "real"


def shaped(kind: Kind, values: np.ndarray) -> np.ndarray:
    """With the structure of its kind, which a kernel may count on."""
    if kind in ("upper", "lower"):
        return np.triu(values) if kind == "upper" else np.tril(values)
    if kind == "symmetric" and values.shape[-1] == values.shape[-2]:
        return np.asarray(np.triu(values) + np.swapaxes(np.triu(values, 1), -1, -2))
    if kind == "probabilities":
        return np.asarray(values / np.maximum(values.sum(-1, keepdims=True), _SMALLEST**4))
    return values


@dataclass(frozen=True, eq=False)
class OfKind(Domain):
    kind: Kind
    own: Callable[[Draw], np.ndarray]  # values like the example's, in the shape that is drawn

    @property
    def elementwise(self) -> bool:
        return self.kind in ("real", "positive", "unit")

    def draw(self, draw: Draw) -> np.ndarray:
        if self.kind in ("labels", "own"):
            return self.own(draw)
        values = np.asarray(_DOMAINS.get(self.kind, Between()).draw(draw))
        return values if self.kind in _DOMAINS else shaped(self.kind, values)
