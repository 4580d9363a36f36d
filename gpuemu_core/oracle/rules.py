"""The table of the oracle's rules, in the order in which a comparison turns to them."""

from __future__ import annotations

from typing import Any

from gpuemu_core.oracle import (
    agreement,
    budget,
    caveats,
    doubts,
    evidence,
    excuses,
    other_forms,
    precision,
    wide_sums,
)
from gpuemu_core.oracle.rule import Rule

_TABLE: tuple[Rule[Any], ...] = (
    # How coarsely the kernel may compute.
    precision.declared_precision,
    *precision.STEPS,
    precision.promoted_output,
    wide_sums.wide_sum,
    # What an element's budget holds, beyond rounding.
    budget.narrow_reference,
    budget.long_sum,
    *budget.PROBES,
    *other_forms.OTHER_FORMS,
    evidence.overflow,
    excuses.given_tolerance,
    excuses.calibrated,
    excuses.near_miss,
    excuses.like_the_reference,
    agreement.like_the_emulator,
    agreement.unsteady,
    # Elements that have no one right value.
    *excuses.UNJUDGEABLE,
    excuses.ties,
    *excuses.CORNERS,
    *excuses.OF_THE_REFERENCE,
    # Cases that prove nothing.
    *doubts.OF_A_FAILURE,
    doubts.reference_misses,
    doubts.overflowed_forward,
    *doubts.OF_A_PASS,
    caveats.tf32_operands,
    *caveats.OF_A_FAILURE,
)
RULES = {each.name: each for each in _TABLE}
