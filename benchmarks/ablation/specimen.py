"""A kernel whose campaign the ablation observes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.oracle.caveats import Caveats

Inputs = Mapping[str, Any]
HALVES = ("float16", "bfloat16")


def _as_it_is(inputs: Inputs, seen: Observation) -> tuple[Observation, Caveats]:
    return seen, Caveats()


@dataclass(frozen=True)
class Specimen:
    name: str
    kernel: Callable[..., Any]
    op: Op | str
    options: Mapping[str, Any] = field(default_factory=dict)
    is_right: bool = True
    cases: int = 60
    # How another source of cases, such as a live call on a GPU, would hand the same call to the judge.
    source: Callable[[Inputs, Observation], tuple[Observation, Caveats]] = _as_it_is
    also: tuple[str, ...] = ()  # rules to take out though no verdict names them, as no failure does
