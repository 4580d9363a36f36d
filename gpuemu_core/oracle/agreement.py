"""Judging a launch that has no reference: the GPU must agree with the emulator.

The two may differ by summation order and approximate math. A difference is excused if it is no larger than
the emulator's own rounding error suggests. What remains is compared with the kernel run in float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.model.observation import Narrowing, Observation
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.oracle.compare import compare
from gpuemu_core.oracle.precision import Precision, coarsest
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.plugin.adapter import Arithmetic

# How many times the emulator's largest rounding error the GPU may differ by. Its float32 functions are off by
# several ulps where the emulator's are by a half; rounding to a narrower type, both do alike.
_FLOAT32_MARGIN, _NARROW_MARGIN = 16, 2
# An allowance above this share of the values' size would excuse almost anything.
_VACUOUS = 0.25
_NUDGES, _NUDGE = 8, 2.0**-21  # rounds, and the least that an input changes by: four steps of float32
_CHUNK = 1 << 13


@dataclass(frozen=True)
class Emulation:
    """The same launch, on the emulator."""

    outputs: Sequence[np.ndarray]
    # Again, in float64 if the flag is set, and on any float inputs that are given. May raise Undefined.
    rerun: Callable[[bool, Sequence[np.ndarray]], Sequence[np.ndarray]]
    quantises: bool  # Float64 would change what the kernel means.
    sides: str = "the GPU and the emulator"


@np.errstate(all="ignore")
def agreement(
    names: Sequence[str], floats: Sequence[np.ndarray], seen: Observation, emulation: Emulation
) -> Verdict:
    """`names` are the outputs', and `floats` are the float inputs."""
    real, emulated = seen.outputs, emulation.outputs
    total = sum(values.size for values in real)
    if not total:
        return inconclusive("the launch writes nothing")
    verdict = Verdict("pass", total=total, judged=total)
    # Where a kernel quantises, the last bit of a float can move an integer by one.
    disputed = [
        _beyond(one, other, float(emulation.quantises and bool(floats) and not dtypes.is_float(one.dtype)))
        for one, other in zip(real, emulated, strict=True)
    ]
    if not any(mask.any() for mask in disputed):
        return verdict

    # A kernel that quantises is probed as it stands, so a probe must move its inputs by a step of their type.
    least = coarsest([values.dtype.name for values in floats]) if emulation.quantises else 0.0
    precision = _precision(seen.device.narrowings or (), least)
    exact, is_vacuous = emulation.rerun(True, ()), False
    for index, values in enumerate(emulated):
        if disputed[index].any() and dtypes.is_float(values.dtype):
            error, size = _rounding_error(values, exact[index])
            allowance = like_the_emulator.apply(error, precision)
            disputed[index] = _beyond(real[index], values, allowance)
            is_vacuous |= allowance > _VACUOUS * size
    needed = [like_the_emulator.name]
    if any(mask.any() for mask in disputed) and unsteady.apply(emulation, floats, real, disputed):
        needed.append(unsteady.name)
    if any(mask.any() for mask in disputed):
        problem = Problem(functools.partial(_as_reference, emulation), floats, names)
        shown = [
            np.where(mask, dtypes.widen(values), expected)
            for mask, values, expected in zip(disputed, real, problem.expected, strict=True)
        ]
        verdict = compare(problem, shown, precision, output_dtypes=[values.dtype.name for values in real])
    if verdict.status == "fail":
        return replace(verdict, message=f"{emulation.sides} disagree, with {verdict.message}")
    if is_vacuous:
        return inconclusive(
            "no fault was found, but rounding alone changes its results too much to compare them"
        )
    return verdict.needing(*needed)


@rule("A GPU may differ from the emulator by a small multiple of the emulator's own rounding error.")
def like_the_emulator(error: float, precision: Precision) -> float:
    return error * (_FLOAT32_MARGIN if precision.unit <= dtypes.FLOAT32_UNIT else _NARROW_MARGIN)


@rule(
    "An element may differ from the emulator's by about as much as the last bits of the inputs can move it."
)
def unsteady(
    emulation: Emulation,
    floats: Sequence[np.ndarray],
    real: Sequence[np.ndarray],
    disputed: Sequence[np.ndarray],
) -> bool:
    """Takes such elements out of `disputed`. Each nudge is also made in reverse, so it crosses any jump nearby."""
    rng, counts = np.random.default_rng(0), [sum(map(np.count_nonzero, disputed))]
    steps = [max(2 * dtypes.unit(each.dtype), _NUDGE) for each in floats]
    for _ in range(_NUDGES if floats else 0):
        nudges = [rng.choice([-step, step], each.shape) for each, step in zip(floats, steps, strict=True)]
        for sign in (1, -1):
            inputs = [dtypes.widen(each) * (1 + sign * by) for each, by in zip(floats, nudges, strict=True)]
            runs = zip(disputed, real, emulation.outputs, emulation.rerun(False, inputs), strict=True)
            for mask, found, plain, nudged in runs:
                mask[mask] = ~_moves_as_far(mask, found, plain, nudged)
        counts.append(sum(map(np.count_nonzero, disputed)))
        if not counts[-1] or counts[-3:] == counts[-1:] * 3:
            break
    return counts[-1] < counts[0]


def _moves_as_far(mask: np.ndarray, found: np.ndarray, plain: np.ndarray, nudged: np.ndarray) -> np.ndarray:
    """For the elements in `mask`. Where a nudge makes any result NaN or infinite, rounding picks which ones."""
    moves = dtypes.bits(nudged[mask]) != dtypes.bits(plain[mask])
    if not dtypes.is_float(plain.dtype):
        return np.asarray(moves)
    gap, reach = (
        np.nan_to_num(np.abs(dtypes.widen(each[mask]) - dtypes.widen(plain[mask])), nan=np.inf, posinf=np.inf)
        for each in (found, nudged)
    )
    is_on_the_edge = (np.isfinite(nudged) != np.isfinite(plain)).any()
    return np.asarray((moves & (gap <= 4 * reach)) | (is_on_the_edge & np.isinf(gap)))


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


def _precision(steps: Sequence[Narrowing], least: float) -> Precision:
    """Whatever the kernel does is allowed: the question is whether the GPU did the same."""
    units = [dtypes.unit(step.dtype) for step in steps]
    summing = [dtypes.unit(step.dtype) for step in steps if step.role == "accumulator"]
    return Precision(max([dtypes.FLOAT32_UNIT, least, *units]), max([dtypes.FLOAT32_UNIT, *summing]))


def _as_reference(
    emulation: Emulation, arrays: Sequence[np.ndarray], arithmetic: Arithmetic
) -> Sequence[np.ndarray]:
    if not arithmetic.widened:
        return emulation.outputs
    if jitter := arithmetic.jitter:  # The kernel's own steps are out of reach; its inputs are not.
        arrays = [values * jitter(values.shape) for values in arrays]
    return [dtypes.widen(values) for values in emulation.rerun(not emulation.quantises, arrays)]
