"""How precisely a kernel may be expected to compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.dtypes import FLOAT32_UNIT
from gpuemu_core.model.observation import Narrowing
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule

# A float64 kernel sums in float64, but its math library is good to a few ulps only.
_FLOAT64_UNIT = 2.0**-50
# Room for constants that are written to five or six digits, or rounded to float32 by the compiler.
REPLAY_FLOOR = 2.0**-20
_REPLAY_GAIN = 64
# The allowance for a step is several times its real error, which is room for a narrow accumulator to hide in.
_SHELTER = 4


@dataclass(frozen=True)
class Precision:
    unit: float  # the relative error of one step
    summing: float = FLOAT32_UNIT  # the relative error of one addition in a long sum
    known: bool = False  # read from the kernel's IR or declared, not assumed from its dtypes
    replay: bool = False  # the kernel ran in float64
    rounds_output: bool = True
    only_sums: bool = False  # Its narrow sums are all that errs, so no formula can cancel.
    drift: float = 0.5  # the share of a sum's additions whose errors may all lean one way
    allowed_by: Mapping[str, float] = field(
        default_factory=dict, compare=False
    )  # the unit that each rule gives

    @property
    def in_half(self) -> bool:
        return self.unit >= dtypes.unit("float16")

    @property
    def is_float32(self) -> bool:
        """It is known to take no coarser step."""
        return self.known and self.unit <= FLOAT32_UNIT


@dataclass(frozen=True)
class _Steps:
    """What is known of a kernel's arithmetic."""

    input_unit: float
    claimed: float  # the unit of its outputs' dtypes
    narrowings: Sequence[Narrowing] | None
    framework_default: str | None

    @property
    def narrow_sum_grows(self) -> bool:
        return any(step.role == "accumulator" and not step.tree for step in self.narrowings or ())


@rule("The user said that the kernel computes in a format coarser than float32.")
def declared_precision(declared: str) -> float:
    return max(dtypes.unit(declared), FLOAT32_UNIT)


@rule("With only its output to go by, a half kernel may have rounded every step to half.")
def output_only(steps: _Steps) -> float:
    return steps.claimed if steps.narrowings is None else 0.0


@rule("The kernel's code shows narrow steps that its dtypes justify; a narrow sum is never one.")
def narrow_steps(steps: _Steps) -> float:
    allowed = {
        "dot_operand": max(steps.claimed, steps.input_unit, dtypes.TF32_UNIT),
        "approximation": max(steps.claimed, dtypes.TF32_UNIT),
        "intermediate": steps.claimed,
        "framework": steps.claimed,
        "accumulator": FLOAT32_UNIT,
    }
    units = [min(dtypes.unit(step.dtype), allowed[step.role]) for step in steps.narrowings or ()]
    return max(units, default=0.0) / (_SHELTER if steps.narrow_sum_grows else 1)


@rule("The framework may multiply float32 matrices in a coarser format, such as tf32.")
def framework_matmul(steps: _Steps) -> float:
    return dtypes.unit(steps.framework_default) if steps.framework_default else 0.0


STEPS = (output_only, narrow_steps, framework_matmul)


@rule("A result that is float32 only by promotion promises nothing of the half steps before it.")
def promoted_output(
    problem: Problem, inputs: Sequence[str], outputs: Sequence[str], is_declared: bool
) -> bool:
    """A signature that declares float32 asks for more than a reference that returns half gives."""
    is_wider = coarsest(inputs) > coarsest(outputs) > 0
    return is_wider and ("float32" in inputs or problem.rounds_as_written(counts_result=not is_declared))


def working_precision(
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    declared: str | None = None,
    narrowings: Sequence[Narrowing] | None = None,
    framework_default: str | None = None,
    promoted: bool = False,
) -> Precision:
    """The precision that a kernel with these dtypes may use, lowered to what its IR shows that it does use."""
    input_unit = coarsest(inputs)
    claimed = input_unit if promoted else coarsest(outputs) or input_unit or FLOAT32_UNIT
    if claimed < FLOAT32_UNIT and input_unit < FLOAT32_UNIT and declared in (None, "float64"):
        return Precision(_FLOAT64_UNIT, _FLOAT64_UNIT, known=True)
    if declared is not None:
        unit = declared_precision.apply(declared)
        return Precision(unit, known=True, allowed_by={declared_precision.name: unit})
    steps = _Steps(input_unit, claimed, narrowings, framework_default)
    units = {each.name: each.apply(steps) for each in STEPS}
    unit = max(FLOAT32_UNIT, *units.values())
    if promoted:
        without = working_precision(
            inputs, outputs, narrowings=narrowings, framework_default=framework_default
        )
        units[promoted_output.name] = unit if unit > without.unit else 0.0
    drift = 1 / 32 if steps.narrow_sum_grows else Precision.drift
    return Precision(unit, known=narrowings is not None, drift=drift, allowed_by=units)


def replay_precision(inputs: Sequence[str], outputs: Sequence[str]) -> Precision:
    """For a float64 replay. An error far below the output's own rounding is not worth an alarm."""
    rounding = coarsest(outputs) or coarsest(inputs)
    return Precision(max(REPLAY_FLOOR, rounding / _REPLAY_GAIN), known=True, replay=True, rounds_output=False)


def suspects(narrowings: Sequence[Narrowing], precision: Precision) -> list[Narrowing]:
    """The steps that compute more coarsely than the budget allows for, accumulators first."""
    found = [n for n in narrowings if n.role == "accumulator" or dtypes.unit(n.dtype) > precision.unit]
    return sorted(dict.fromkeys(found), key=lambda step: step.role != "accumulator")


def coarsest(names: Sequence[str | np.dtype[Any]]) -> float:
    return max((dtypes.unit(name) for name in names if dtypes.is_differentiable(name)), default=0.0)
