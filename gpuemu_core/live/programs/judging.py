"""From one run of a compiled program to its verdict, and from a failure to the layer that made it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined
from gpuemu_core.infer import excerpts
from gpuemu_core.infer.signatures import example, op_for
from gpuemu_core.live.checks import MOST_ELEMENTS, elements
from gpuemu_core.live.programs.program import DEFERRED_BEYOND, Deferred, Program, Value, loaded
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.observation import DeviceRecord, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge, tolerance_for
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction, Jitter
from gpuemu_core.plugin.live import Selection

# The oracle spends several runs on each input that it varies. Rounding in the rest is allowed for as jitter.
_MOST_VARIED, _MOST_VARIED_IN_A_MODEL = 8, 3
# Elements of the outputs beyond which the oracle sees an excerpt, and the size of that.
_WHOLE, _KEPT = 2**21, 2**19
# Of the values between layers that naming one may bring to the host.
_MOST_SHOWN = 2**26


@dataclass(frozen=True)
class Ran:
    """A finished call. `outputs` holds only the selected rows."""

    program: Program
    inputs: Sequence[Value]
    outputs: Sequence[np.ndarray]
    selections: Sequence[Selection]
    adjust: Callable[[Op], Op] = lambda op: op  # applies the decorator's tolerances


def selections_for(
    shapes: Sequence[Sequence[int]], suspects: Mapping[str, Any] | None = None
) -> list[Selection]:
    """Rows of every output, so that none goes unseen. The twin computes them all, so any rows will do."""
    named = {str(at): tuple(shape) for at, shape in enumerate(shapes)}
    parts = excerpts.parts_of(named, _KEPT, suspects) if sum(map(elements, shapes)) > _WHOLE else {}
    return [parts[name].selection if name in parts else {} for name in named]


def whole_run(
    program: Program, inputs: Sequence[Value], outputs: Sequence[np.ndarray], adjust: Callable[[Op], Op]
) -> Ran:
    """Large outputs are compared whole once, one at a time, and the rows that differ most are among those kept."""
    shapes, suspects = [output.shape for output in outputs], {}

    def compare(at: int, expected: np.ndarray) -> np.ndarray:
        actual = outputs[at]
        if at in program.updates:
            actual = dtypes.widen(actual) - dtypes.widen(loaded(inputs[program.updates[at]]))
        suspects[str(at)] = excerpts.furthest_off(actual, expected)
        return np.zeros(())

    if any(selections_for(shapes)):
        # If the twin cannot run, the judge finds that out and says so.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            program.run([_held(value, None) for value in inputs], Arithmetic(), compare)
    selections = selections_for(shapes, suspects)
    return Ran(program, inputs, list(map(loaded, outputs, selections)), selections, adjust)


def verdict_on(ran: Ran, record: DeviceRecord | None = None) -> tuple[Verdict, Op]:
    twin, program = _Twin(ran), ran.program
    varied = {program.inputs[at]: loaded(ran.inputs[at]) for at in twin.varied}
    op = op_for(example(varied, dict(zip(twin.names, twin.actual, strict=True))), twin.reference, "eager")
    op = ran.adjust(op.changed(precision=twin.precision))
    seen = Observation(twin.actual, device=record or DeviceRecord())
    # Adam's step is steep near zero, and the search for the two sides of a jump would never settle.
    tolerance = replace(tolerance_for(op, varied), has_jumps=not program.updates)
    verdict = judge(
        op, varied, seen, cast(Adapter, twin), tolerance, check_dtypes=False, caveats=Caveats(is_live=True)
    )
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
        with contextlib.suppress(BrokenReference, Undefined):
            if verdict_on(whole_run(part.program, part.inputs, part.outputs, ran.adjust))[0].status == "fail":
                return part.label
    return None


class _Twin:
    """The program as the oracle sees it: a function of a few inputs, and the adapter that runs it."""

    def __init__(self, ran: Ran) -> None:
        self._ran, program = ran, ran.program
        self.varied = _varied(program, ran.inputs)
        formats = [value.dtype.name for value in (*ran.inputs, *ran.outputs)]
        self._unit, self.precision = _narrowest([*formats, *filter(None, [program.precision])])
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
        inputs = [
            given[at] if at in given else _held(value, self._arithmetic.jitter)
            for at, value in enumerate(ran.inputs)
        ]
        results = ran.program.run(
            inputs, self._arithmetic, lambda at, array: loaded(array, ran.selections[at])
        )
        return [self._updated(at, x) if at in self._starts else x for at, x in enumerate(results)]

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


def _held(value: Value, jitter: Jitter | None) -> Value:
    """A kernel's sums of products are as wrong as if its weights had been rounded."""
    if isinstance(value, Deferred):
        return value
    if value.size > DEFERRED_BEYOND:
        return Deferred.of(value)
    wide = dtypes.widen(value)
    return np.asarray(wide * jitter(wide.shape)) if jitter and dtypes.is_float(value.dtype) else wide


def _step_error(unit: float) -> float:
    """In proportion to the oracle's jitter, which never goes below some float32 roundings."""
    return max(unit, 8 * dtypes.FLOAT32_UNIT)


def _narrowest(formats: Sequence[str]) -> tuple[float, str | None]:
    """Compiled code may round every step to any format that its source uses."""
    usable = [name for name in formats if name == "tf32" or dtypes.is_differentiable(name)]
    name = max([*usable, "float32"], key=dtypes.unit)
    is_implied = name == "float32" and not {"float32", "float64"} <= set(usable)
    return dtypes.unit(name), None if is_implied else name


def _varied(program: Program, inputs: Sequence[Value]) -> list[int]:
    floats = [at for at, value in enumerate(inputs) if dtypes.is_float(value.dtype)]
    most = _MOST_VARIED if len(floats) <= _MOST_VARIED else _MOST_VARIED_IN_A_MODEL
    varied: list[int] = []
    for at in floats:
        fits = sum(inputs[each].size for each in (*varied, at)) <= MOST_ELEMENTS
        if fits and len(varied) < most and at not in program.weights:
            varied.append(at)
    if varied or sum(value.size for value in inputs) > MOST_ELEMENTS:
        return varied
    # A model that takes token ids has no float to vary. In a large one, jitter does as much at a fifth of the cost.
    spare = sorted(
        (at for at in floats if 1 < inputs[at].size <= MOST_ELEMENTS), key=lambda at: inputs[at].size
    )
    return spare[:1]


def _in_whole(verdict: Verdict, rows: Selection) -> Verdict:
    """Positions as the caller knows them."""
    if verdict.worst is None:
        return verdict
    index = tuple(rows[axis][at] if axis in rows else at for axis, at in enumerate(verdict.worst.index))
    message = verdict.message.replace(str(list(verdict.worst.index)), str(list(index)), 1)
    moved = replace(verdict, worst=replace(verdict.worst, index=index), where=None)
    return replace(moved, message=f"in the sampled rows, {message}").noting(sampled=True)
