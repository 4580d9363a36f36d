"""Judging a launch that has no reference: its replay must show no fault, and agree with the GPU.

The two may differ by summation order and approximate math. A difference is excused if it is no larger than
the emulator's own rounding error suggests. What remains goes to the oracle, with the kernel run in float64
as the reference.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import KernelFault, Undefined, missing_extra
from gpuemu_core.model.verdict import Verdict, failed, inconclusive
from gpuemu_core.oracle.compare import compare
from gpuemu_core.oracle.precision import Precision
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_triton.ir.flow import acquires
from gpuemu_triton.ir.program import Program
from gpuemu_triton.live.capture import Launched
from gpuemu_triton.live.roles import Analysis

if importlib.util.find_spec("llvmlite") is None:
    raise missing_extra("llvmlite, which replaying a launch needs,", "triton")

from gpuemu_triton.live.replay import Replayer

# How many times the emulator's largest rounding error the GPU may differ by. Its float32 functions are off by
# several ulps where the emulator's are by a half; rounding to a narrower type, both do alike.
_FLOAT32_MARGIN, _NARROW_MARGIN = 16, 2
# An allowance above this share of the values' size would excuse almost anything.
_VACUOUS = 0.25
_ATOMIC_EXCHANGE = 10
_CHUNK = 1 << 13


def judge_replay(launched: Launched, analysis: Analysis) -> Verdict:
    replayer = Replayer(launched, analysis)
    try:
        emulated = replayer.run()
    except KernelFault as fault:
        cut = [place.name for place in launched.places.values() if place.memory in launched.cut]
        if fault.kind == "out_of_bounds" and _plain_name(fault.details.get("argument")) in cut:
            return inconclusive(f"it reaches into a part of a large allocation that was not copied: {fault}")
        return failed(fault.kind, str(fault), details=fault.details)
    real = [place.over(launched.after) for place in analysis.written]
    with np.errstate(all="ignore"):
        verdict = _agreement(launched, analysis, replayer, real, emulated)
    if verdict.status == "fail" and _depends_on_order(analysis.program):
        verdict = inconclusive(
            "no fault was found, and its atomics let the order of programs change its results"
        )
    return replace(verdict, warnings=replayer.warnings)


def _agreement(
    launched: Launched,
    analysis: Analysis,
    replayer: Replayer,
    real: Sequence[np.ndarray],
    emulated: Sequence[np.ndarray],
) -> Verdict:
    total = sum(values.size for values in real)
    if not total:
        return inconclusive("the launch writes nothing")
    agreed = Verdict("pass", total=total, judged=total)
    # Where a kernel quantises, the last bit of a float can move an integer by one.
    quantises = analysis.program.precision.no_twin is not None and any(
        dtypes.is_float(place.dtype) for place in analysis.read
    )
    disputed = [
        _beyond(one, other, float(quantises and not dtypes.is_float(one.dtype)))
        for one, other in zip(real, emulated, strict=True)
    ]
    if not any(mask.any() for mask in disputed):
        return agreed

    precision = _precision(analysis)
    margin = _FLOAT32_MARGIN if precision.unit <= dtypes.FLOAT32_UNIT else _NARROW_MARGIN
    try:
        exact = replayer.run(exact=True)
    except KernelFault:
        return inconclusive("no fault was found, but the kernel cannot be run in float64 to compare values")
    is_vacuous = False
    for index, values in enumerate(emulated):
        if disputed[index].any() and dtypes.is_float(values.dtype):
            error, size = _rounding_error(values, exact[index])
            disputed[index] = _beyond(real[index], values, margin * error)
            is_vacuous |= margin * error > _VACUOUS * size
    verdict = agreed
    if any(mask.any() for mask in disputed):
        problem = _problem(launched, analysis, replayer, emulated)
        shown = [
            np.where(mask, dtypes.widen(values), expected)
            for mask, values, expected in zip(disputed, real, problem.expected, strict=True)
        ]
        verdict = compare(
            problem, shown, precision, output_dtypes=[place.dtype for place in analysis.written]
        )
    if verdict.status == "fail":
        return replace(verdict, message=f"the GPU and the emulator disagree, with {verdict.message}")
    if is_vacuous:
        return inconclusive(
            "no fault was found, but rounding alone changes its results too much to compare them"
        )
    return verdict


def _beyond(real: np.ndarray, emulated: np.ndarray, allowance: float) -> np.ndarray:
    """Where the two differ by more than the allowance and, for floats, one step of their type."""
    mask = np.array(dtypes.bits(real) != dtypes.bits(emulated), order="C")
    if not mask.any() or not (allowance or dtypes.is_float(real.dtype)):
        return mask
    for part, one, other in _in_chunks(real, emulated):
        step: np.ndarray | float = 0.0
        if dtypes.is_float(real.dtype):
            # At the edge of the range, rounding decides between the largest value and infinity.
            largest = dtypes.largest(real.dtype)
            one, other = np.clip(one, -largest, largest), np.clip(other, -largest, largest)
            # Approximate instructions flush float32's subnormals.
            step = 2 * dtypes.unit(real.dtype) * np.abs(other) + max(dtypes.smallest(real.dtype), 2.0**-126)
        mask.reshape(-1)[part] &= ~(
            (np.abs(one - other) <= allowance + step) | (np.isnan(one) & np.isnan(other))
        )
    return mask


def _rounding_error(emulated: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
    """The emulator's largest error before its last rounding, and the usual size of the values that have one."""
    worst, total, count = 0.0, 0.0, 0
    for _, rounded, wide in _in_chunks(emulated, exact):
        gaps, sizes = np.abs(rounded - wide), np.abs(wide)
        moved = np.isfinite(gaps) & (gaps > 0)
        errors = np.where(moved, gaps - dtypes.unit(emulated.dtype) * sizes, 0)
        worst = max(worst, float(errors.max()))
        total, count = total + float(np.where(moved, sizes, 0).sum()), count + int(moved.sum())
    return worst, total / max(count, 1)


def _in_chunks(one: np.ndarray, other: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """In float64, a little at a time: the memory is a live server's."""
    one, other = one.reshape(-1), other.reshape(-1)
    for start in range(0, one.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        yield part, one[part].astype(np.float64), other[part].astype(np.float64)


def _precision(analysis: Analysis) -> Precision:
    """Whatever the kernel does is allowed: the question is whether the GPU did the same."""
    steps = analysis.program.narrowings
    units = [dtypes.unit(step.dtype) for step in steps]
    if analysis.program.precision.no_twin is not None:
        # It is probed as it stands, so a probe must move its inputs by a step of their own type.
        units += [
            dtypes.unit(place.dtype) for place in analysis.read if dtypes.is_differentiable(place.dtype)
        ]
    summing = [dtypes.unit(step.dtype) for step in steps if step.role == "accumulator"]
    return Precision(max([dtypes.FLOAT32_UNIT, *units]), max([dtypes.FLOAT32_UNIT, *summing]))


def _problem(
    launched: Launched, analysis: Analysis, replayer: Replayer, emulated: Sequence[np.ndarray]
) -> Problem:
    floats = [place for place in analysis.read if dtypes.is_float(place.dtype)]
    exact = analysis.program.precision.no_twin is None

    def function(arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Sequence[np.ndarray]:
        if not arithmetic.widened:
            return emulated
        if (
            jitter := arithmetic.jitter
        ) is not None:  # The kernel's own steps are out of reach; its inputs are not.
            arrays = [values * jitter(values.shape) for values in arrays]
        try:
            results = replayer.run(exact=exact, changed=dict(zip(floats, arrays, strict=True)))
        except KernelFault as fault:  # Changed values can steer a kernel anywhere.
            raise Undefined("the kernel cannot be run on nearby inputs") from fault
        return [dtypes.widen(values) for values in results]

    inputs = [place.over(launched.before) for place in floats]
    return Problem(function, inputs, [place.name for place in analysis.written])


def _depends_on_order(program: Program) -> bool:
    return any(
        acquires(op)
        or op.name in ("tt.atomic_cas", "tt.atomic_store")
        or op.attributes.get("atomic_rmw_op") == _ATOMIC_EXCHANGE
        for op in program.flow.ops
    )


def _plain_name(name: object) -> str:
    """`pair[0]` as a Place spells it."""
    return str(name).replace("[", "_").replace("]", "")
