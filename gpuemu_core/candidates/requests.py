"""One call to make of a candidate. It holds inputs and forms, and nothing that the reference computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.families import leaves, with_arrays
from gpuemu_core.infer.signatures import example, op_for
from gpuemu_core.infer.state import TRAINING, with_state_inputs
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.calling import flatten
from gpuemu_core.model.domains import Domain, Draw
from gpuemu_core.model.expressions import variable
from gpuemu_core.model.layouts import Layout, suits
from gpuemu_core.model.signature import Param
from gpuemu_core.plugin.device import Sample
from gpuemu_core.plugin.modules import Holder, Mode, Modules, Pair

_MOST_JUDGED = 2**18
Scalar = bool | int | float | str


@dataclass(frozen=True)
class Output:
    name: str
    rank: int
    dtype: str


@dataclass(frozen=True)
class Spread:
    """The inputs that are sent are the ends of longer ones."""

    sample: Sample
    shapes: Mapping[str, tuple[int, ...]]  # of those
    axes: Mapping[str, int]
    results: Sequence[tuple[int, ...]]  # the shapes that they must give
    needed: Sequence[str] = ()  # Every element of these counts, and no value is judged that would show it.

    def cropped(self, results: Sequence[Any], modules: Modules) -> list[Any]:
        """Results that have only the kept rows, with no more of each row than is quick to judge: its ends."""
        kept = []
        for result in results:
            shape = list(np.shape(result))
            while math.prod(shape) > _MOST_JUDGED and max(shape[1:], default=0) > 3:
                shape[shape.index(max(shape[1:]), 1)] //= 2
            for axis, size in enumerate(shape):
                result = result if size == result.shape[axis] else modules.ends(result, axis, size // 2)
            kept.append(result)
        return kept


@dataclass(frozen=True)
class Request:
    sizes: Mapping[str, int]
    inputs: Mapping[str, np.ndarray]
    scalars: Sequence[Scalar]
    outputs: Sequence[Output]
    written: Sequence[str] = ()  # inputs that the reference changes too
    rewritten: Sequence[str] = ()  # those of them that are judged, as the last outputs
    may_alias: bool = False
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    pairs: Sequence[Pair] = ()
    updated: Sequence[str] = ()
    no_grad: Sequence[str] = ()
    mode: Mode = Mode()
    layout: str = "contiguous"
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the problem's own, where not dense
    history: str = "single"
    config: int = 0
    seed: int = 0
    muted: bool = False
    spread: Spread | None = None

    def case(self, reference: Callable[..., Any], precision: str | None) -> Case:
        outputs = [
            Param(each.name, tuple(variable(f"axis {at}") for at in range(each.rank)), dtypes=(each.dtype,))
            for each in self.outputs
        ]
        op = op_for(replace(example(self.inputs, {}), outputs=tuple(outputs)), reference, "the problem")
        op = op.changed(
            written=frozenset(self.written),
            may_alias=self.may_alias,
            no_grad=frozenset(self.no_grad),
            precision=precision,
            domains={name: _Similar(values) for name, values in self.inputs.items()},
        )
        op = with_state_inputs(op, self.state, self.updated, bool(self.mode.training))
        layouts = {name: self.layout for name, x in self.inputs.items() if suits(self.layout, x.shape)}
        given = {**self.inputs, **self.state}
        case = Case(
            op, layouts=layouts, history=self.history, config=self.config, seed=self.seed, inputs=given
        )
        case.placements = {name: Layout(self.inputs[name].shape, each) for name, each in self.strides.items()}
        return case

    def function(
        self, call: Callable[..., Any], holder: Holder | None, template: Sequence[Any], pairs: Sequence[Pair]
    ) -> Callable[..., Any]:
        """`call` as the case's op takes it. `template` has the arguments' nesting."""
        template = with_arrays(template, self.scalars, is_scalar)

        def function(*arrays: Any, **state: Any) -> Any:
            del state[TRAINING]
            given, buffers = with_arrays(template, arrays), list[Any]()
            if holder is None:
                result = call(*given)
            else:
                result, buffers = holder.call(given, {}, state, pairs, self.mode, self.updated)
            named = dict(zip(self.inputs, arrays, strict=True))
            results = [*_by_key(result), *(named[name] for name in self.rewritten)]
            if len(self.rewritten) == len(self.outputs) > 0:  # What it returns of its inputs is no result.
                results = results[-len(self.outputs) :]
            return (results, buffers) if self.updated else results

        return function


def _by_key(result: Any) -> list[Any]:
    """Two dictionaries may list the same results in another order."""
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result, key=str)]
    return (
        [leaf for part in result for leaf in _by_key(part)]
        if isinstance(result, list | tuple)
        else flatten(result)
    )


def is_scalar(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def scalars_in(arguments: Sequence[Any]) -> list[Scalar]:
    return list(filter(is_scalar, leaves(arguments)))


@dataclass(frozen=True, eq=False)
class _Similar(Domain):
    """For earlier calls: other values, with the same signs and zeros."""

    values: np.ndarray

    def draw(self, draw: Draw) -> np.ndarray:
        if not dtypes.is_differentiable(self.values.dtype):
            return self.values
        return np.asarray(dtypes.widen(self.values) * (1 - draw.rng.uniform(draw.shape) / 2))
