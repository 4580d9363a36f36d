"""From one run of a compiled program to its verdict, and from a failure to the layer that made it."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined
from gpuemu_core.infer.signatures import example, op_for
from gpuemu_core.live.checks import MOST_ELEMENTS, elements
from gpuemu_core.live.programs.program import DEFERRED_BEYOND, Deferred, Program, Value, loaded
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.observation import DeviceRecord, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction
from gpuemu_core.plugin.live import Selection

# The oracle spends several runs on each input that it varies. Rounding in the rest is allowed for as jitter.
_MOST_VARIED, _MOST_VARIED_IN_A_MODEL = 8, 3
# What is kept of outputs that are too large to be judged whole, in all and at least of each.
_KEPT, _KEPT_OF_EACH = 2**20, 2**10
# Of the values between layers that naming one may bring to the host.
_MOST_SHOWN = 2**26

_random = random.Random()


@dataclass(frozen=True)
class Ran:
    """A finished call. `outputs` holds only the selected rows."""

    program: Program
    inputs: Sequence[Value]
    outputs: Sequence[np.ndarray]
    selections: Sequence[Selection]
    adjust: Callable[[Op], Op] = lambda op: op  # applies the decorator's tolerances


def selections_for(shapes: Sequence[Sequence[int]]) -> list[Selection]:
    """Rows of every output, so that none goes unseen. The twin computes them all, so any rows will do."""
    if sum(map(elements, shapes)) <= MOST_ELEMENTS:
        return [{} for _ in shapes]
    return [_rows(shape, max(_KEPT // len(shapes), _KEPT_OF_EACH)) for shape in shapes]


def verdict_on(ran: Ran, record: DeviceRecord | None = None) -> tuple[Verdict, Op]:
    twin, program = _Twin(ran), ran.program
    varied = {program.inputs[at]: loaded(ran.inputs[at]) for at in twin.varied}
    op = op_for(example(varied, dict(zip(twin.names, twin.actual, strict=True))), twin.reference, "eager")
    op = ran.adjust(op.changed(precision=twin.precision))
    seen = Observation(twin.actual, device=record or DeviceRecord())
    verdict = judge(op, varied, seen, cast(Adapter, twin), check_dtypes=False, caveats=Caveats(is_live=True))
    if verdict.ok and program.unjudged:
        verdict = inconclusive(f"all else is right, but {program.unjudged[0]} can only be run as it is")
    if verdict.status == "fail" and (
        rows := dict(zip(twin.names, ran.selections, strict=True)).get(verdict.output or "")
    ):
        verdict = _in_whole(verdict, rows)
    return verdict, op


def wrong_part(ran: Ran) -> str | None:
    """The first part that is wrong by itself. The program is compiled anew for this, which can hide a fault."""
    for part in ran.program.parts(ran.inputs, _MOST_SHOWN):
        selections = selections_for([output.shape for output in part.outputs])
        outputs = list(map(loaded, part.outputs, selections))
        with contextlib.suppress(BrokenReference, Undefined):
            if (
                verdict_on(Ran(part.program, part.inputs, outputs, selections, ran.adjust))[0].status
                == "fail"
            ):
                return part.label
    return None


class _Twin:
    """The program as the oracle sees it: a function of a few inputs, and the adapter that runs it."""

    def __init__(self, ran: Ran) -> None:
        self._ran, program = ran, ran.program
        self.varied = _varied(program, ran.inputs)
        formats = [value.dtype.name for value in (*ran.inputs, *ran.outputs)]
        self._unit, self.precision = _narrowest([*formats, program.precision or "float32"])
        self._starts = {
            at: loaded(ran.inputs[source], ran.selections[at]) for at, source in program.updates.items()
        }
        self.names, self.actual = list(program.outputs), list(ran.outputs)
        # A step of training is far smaller than the weights, so it would be lost in their budget.
        self._as_changes = {
            at
            for at, start in self._starts.items()
            if np.isfinite(start).all() and np.isfinite(ran.outputs[at]).all()
        }
        for at in self._as_changes:
            change = dtypes.widen(self.actual[at]) - dtypes.widen(self._starts[at])
            self.actual[at] = dtypes.round_to(change, self.actual[at].dtype.name)
            self.names[at] = f"the change of {program.inputs[program.updates[at]]} ({self.names[at]})"
        self._arithmetic = Arithmetic()

    def __getattr__(self, name: str) -> Any:
        return getattr(adapter_for("numpy"), name)

    def evaluate(self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Any:
        self._arithmetic = arithmetic
        with np.errstate(all="ignore"):
            return function(*arrays)

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        WORKER.stop_if_closed()
        ran, given = self._ran, dict(zip(self.varied, arrays, strict=True))
        inputs = [given[at] if at in given else self._held(value) for at, value in enumerate(ran.inputs)]
        results = ran.program.run(inputs, self._arithmetic, ran.selections)
        return [self._updated(at, x) if at in self._starts else x for at, x in enumerate(results)]

    def _held(self, value: Value) -> Value:
        """A kernel's sums of products are as wrong as if its weights had been rounded."""
        if isinstance(value, Deferred):
            return value
        if value.size > DEFERRED_BEYOND:
            return Deferred.of(value)
        wide, jitter = dtypes.widen(value), self._arithmetic.jitter
        return np.asarray(wide * jitter(wide.shape)) if jitter and dtypes.is_float(value.dtype) else wide

    def _updated(self, at: int, change: np.ndarray) -> np.ndarray:
        start, jitter = self._starts[at], self._arithmetic.jitter
        end = dtypes.widen(start) + change
        if at not in self._as_changes:
            return np.asarray(end)
        if not self._arithmetic.widened:
            return np.asarray(dtypes.widen(dtypes.round_to(end, start.dtype.name)) - dtypes.widen(start))
        # The sum is rounded to the weights' own format, whatever the other steps compute in.
        share = _step_error(dtypes.unit(start.dtype.name)) / _step_error(self._unit)
        return np.asarray(change + end * share * (jitter(end.shape) - 1)) if jitter else change


def _step_error(unit: float) -> float:
    """In proportion to the oracle's jitter, which never goes below some float32 roundings."""
    return max(unit, 8 * dtypes.FLOAT32_UNIT)


def _narrowest(formats: Sequence[str]) -> tuple[float, str | None]:
    """Compiled code may round every step to any format that its source uses."""
    usable = [name for name in formats if name == "tf32" or dtypes.is_differentiable(name)]
    name = max([*usable, "float32"], key=dtypes.unit)
    return dtypes.unit(name), None if name == "float32" else name


def _varied(program: Program, inputs: Sequence[Value]) -> list[int]:
    floats = [at for at, value in enumerate(inputs) if dtypes.is_float(value.dtype)]
    most = _MOST_VARIED if len(floats) <= _MOST_VARIED else _MOST_VARIED_IN_A_MODEL
    varied: list[int] = []
    for at in floats:
        fits = sum(inputs[each].size for each in (*varied, at)) <= MOST_ELEMENTS
        if fits and len(varied) < most and at not in program.weights:
            varied.append(at)
    if varied:
        return varied
    # With no float to vary, as in a model that takes token ids, the oracle would have only jitter to go by.
    spare = sorted(
        (at for at in floats if 1 < inputs[at].size <= MOST_ELEMENTS), key=lambda at: inputs[at].size
    )
    return spare[:1]


def _rows(shape: Sequence[int], most: int) -> Selection:
    counts = list(shape)
    while math.prod(counts) > most and max(counts) > 2:
        longest = counts.index(max(counts))
        counts[longest] = max(2, counts[longest] // 2)
    # The ends are where masks and padding go wrong.
    return {
        axis: sorted([0, size - 1, *_random.sample(range(1, size - 1), count - 2)])
        for axis, (size, count) in enumerate(zip(shape, counts, strict=True))
        if count < size
    }


def _in_whole(verdict: Verdict, rows: Selection) -> Verdict:
    """Positions as the caller knows them."""
    if verdict.worst is None:
        return verdict
    index = tuple(rows[axis][at] if axis in rows else at for axis, at in enumerate(verdict.worst.index))
    message = verdict.message.replace(str(list(verdict.worst.index)), str(list(index)), 1)
    moved = replace(verdict, worst=replace(verdict.worst, index=index), where=None)
    return replace(moved, message=f"in the sampled rows, {message}").noting(sampled=True)
