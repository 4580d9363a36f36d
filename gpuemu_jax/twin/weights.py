"""A machine that widens a large input only for the step that reads it, and then in blocks where it can."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Arithmetic, Selection
from gpuemu_core.sdk.live import Deferred, loaded
from gpuemu_jax.grid.survey import PallasMachine
from gpuemu_jax.interpreter import indexing
from gpuemu_jax.interpreter.machine import CALLS

_PASSING = frozenset([*CALLS, "cond", "scan", "while"])
_REARRANGING = frozenset(
    ["copy", "name", "reshape", "reshard", "sharding_constraint", "squeeze", "stop_gradient", "transpose"]
)
_PICKING = frozenset(["dynamic_slice", "gather", "slice"])
_BLOCK = 2**20  # elements


class TwinMachine(PallasMachine):
    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__(arithmetic)
        self.is_compiled = not arithmetic.widened

    def run(self, program: Any, arguments: Sequence[Any], consts: Sequence[Any] = ()) -> list[Any]:
        results = super().run(program, arguments, consts)
        return [
            self.whole(x, atom.aval)
            for x, atom in zip(results, getattr(program, "jaxpr", program).outvars, strict=True)
        ]

    def hold(self, value: Any, aval: Any) -> Any:
        return value if isinstance(value, Deferred) else super().hold(value, aval)

    def layer_of(self, stacked: Any, number: int) -> Any:
        if not isinstance(stacked, Deferred):
            return super().layer_of(stacked, number)
        layer = functools.partial(_rows_of, lambda: stacked.load({0: [number]})[0])
        return Deferred(stacked.shape[1:], stacked.dtype, layer)

    def whole(self, value: Any, aval: Any) -> Any:
        return self._widened(value.load({}), aval) if isinstance(value, Deferred) else value

    def _widened(self, values: np.ndarray, aval: Any) -> Any:
        """A kernel's sums of products are as wrong as if its weights had been rounded."""
        wide = super().hold(values, aval)
        return wide * self.jitter(wide.shape) if self.jitter and wide.dtype == np.float64 else wide

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        deferred = [at for at, operand in enumerate(operands) if isinstance(operand, Deferred)]
        if not deferred or name in _PASSING or name.startswith("debug"):
            return super()._apply(equation, operands)
        first, aval = operands[0], next((each.aval for each in equation.outvars), equation.invars[0].aval)
        if deferred == [0] and name in _REARRANGING:
            moved = functools.partial(_rows_of, lambda: indexing.EXACT[name](first.load({}), **params))
            return [Deferred(aval.shape, first.dtype, moved)]
        if deferred[0] == 0 and name in _PICKING:
            picked = indexing.EXACT[name](*map(loaded, operands), **params)
            return [self._widened(np.asarray(picked), aval)]
        if name == "convert_element_type" and all(map(_is_ordinary_float, (first.dtype, aval.dtype))):
            if self.widened:
                return operands
            return [Deferred(first.shape, aval.dtype, lambda rows: first.load(rows).astype(aval.dtype))]
        largest = max(deferred, key=lambda at: operands[at].size)
        in_blocks = name == "dot_general" and operands[largest].size > _BLOCK
        operands = [
            x if in_blocks and at == largest else self.whole(x, atom.aval)
            for at, (x, atom) in enumerate(zip(operands, equation.invars, strict=True))
        ]
        return self._product(equation, operands, largest) if in_blocks else super()._apply(equation, operands)

    def _product(self, equation: Any, operands: list[Any], side: int) -> Sequence[Any]:
        """Along the weight's first axis, whose blocks lie together in memory."""
        summed, batch = equation.params["dimension_numbers"]
        weight, other, aval = operands[side].load({}), operands[1 - side], equation.invars[side].aval
        paired = dict(zip((*summed[side], *batch[side]), (*summed[1 - side], *batch[1 - side]), strict=True))
        step = max(1, _BLOCK * len(weight) // weight.size)
        blocks: list[np.ndarray] = []
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            pair = [
                self._widened(weight[rows], aval),
                other[(slice(None),) * paired[0] + (rows,)] if 0 in paired else other,
            ]
            block = indexing.INEXACT["dot_general"](*(pair[::-1] if side else pair), **equation.params)
            blocks = [blocks[0] + block] if blocks and 0 in summed[side] else [*blocks, block]
        # The result has the batch axes, then the free axes of each side.
        before = len(batch[side]) + side * (other.ndim - len(paired))
        axis = list(batch[side]).index(0) if 0 in batch[side] else before
        return self.rounded(equation, blocks if len(blocks) == 1 else [np.concatenate(blocks, axis)])


def _rows_of(load: Any, selection: Selection) -> np.ndarray:
    return loaded(load(), selection)


def _is_ordinary_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtypes.is_differentiable(dtype) and dtype.itemsize > 1
