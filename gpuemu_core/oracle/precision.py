"""How precisely a kernel may be expected to compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpuemu_core.base import dtypes
from gpuemu_core.base.dtypes import FLOAT32_UNIT
from gpuemu_core.model.observation import Narrowing

# A float64 kernel sums in float64, but its math library is good to a few ulps only.
_FLOAT64_UNIT = 2.0**-50
# Room for constants that are written to five or six digits, or rounded to float32 by the compiler.
_REPLAY_FLOOR = 2.0**-20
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
    drift: float = 0.5  # the share of a sum's additions whose errors may all lean one way


def working_precision(
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    declared: str | None = None,
    narrowings: Sequence[Narrowing] | None = None,
    framework_default: str | None = None,
) -> Precision:
    """The precision that a kernel with these dtypes may use, lowered to what its IR shows that it does use.

    Steps coarser than its dtypes justify earn no allowance, and nor does a narrow accumulator.
    """
    input_unit, output_unit = coarsest(inputs), coarsest(outputs)
    claimed = output_unit or input_unit or FLOAT32_UNIT
    if claimed < FLOAT32_UNIT and input_unit < FLOAT32_UNIT and declared in (None, "float64"):
        return Precision(_FLOAT64_UNIT, _FLOAT64_UNIT, known=True)
    floor = dtypes.unit(framework_default) if framework_default else FLOAT32_UNIT
    if declared is not None:
        return Precision(max(dtypes.unit(declared), FLOAT32_UNIT), known=True)
    if narrowings is None:
        return Precision(max(claimed, floor))
    allowed = {
        "dot_operand": max(claimed, input_unit, dtypes.TF32_UNIT),
        "approximation": max(claimed, dtypes.TF32_UNIT),
        "intermediate": claimed,
        "host": claimed,
        "accumulator": FLOAT32_UNIT,
    }
    steps = [min(dtypes.unit(step.dtype), allowed[step.role]) for step in narrowings]
    if any(step.role == "accumulator" and not step.tree for step in narrowings):
        return Precision(max([floor, *(unit / _SHELTER for unit in steps)]), known=True, drift=1 / 32)
    return Precision(max([floor, *steps]), known=True)


def replay_precision(inputs: Sequence[str], outputs: Sequence[str]) -> Precision:
    """For a float64 replay. An error far below the output's own rounding is not worth an alarm."""
    rounding = coarsest(outputs) or coarsest(inputs)
    return Precision(
        max(_REPLAY_FLOOR, rounding / _REPLAY_GAIN), known=True, replay=True, rounds_output=False
    )


def suspects(narrowings: Sequence[Narrowing], precision: Precision) -> list[Narrowing]:
    """The steps that compute more coarsely than the budget allows for, accumulators first."""
    found = [n for n in narrowings if n.role == "accumulator" or dtypes.unit(n.dtype) > precision.unit]
    return sorted(dict.fromkeys(found), key=lambda step: step.role != "accumulator")


def coarsest(names: Sequence[str]) -> float:
    return max((dtypes.unit(name) for name in names if dtypes.is_differentiable(name)), default=0.0)
