"""What a source of cases knows of how far its reference speaks for the kernel, and the rules that follow."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined
from gpuemu_core.base.rng import Rng
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, failed, inconclusive
from gpuemu_core.oracle.agreement import Emulation
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.oracle.rule import rule
from gpuemu_core.plugin.adapter import Adapter, Arithmetic

# Tensor cores cut 13 bits off. Libraries round first: half away from zero, or to even.
_TO_EVEN = 2**12
_TF32_ROUNDINGS = (0, 1, _TO_EVEN)
# A step between a gradient of this size and the next may well be 256 times as large.
_NEAR_FLOAT16_MAX, _FLOAT16_NORMAL = 2.0**8, 2.0**-14


@dataclass(frozen=True)
class Caveats:
    on_gpu: bool = False  # a real one
    unexplained: Sequence[str] = ()  # arguments that may change the answer, and that the reference never sees
    # Asked once the reference has run: what it met that leaves the answer open, such as a tie.
    doubt: Callable[[], str | None] | None = None
    is_inferred: bool = False  # Nobody declared the outputs' shapes.
    keeps_nans: bool = False  # The reference is the kernel's source, and its compiler promises the same NaNs.
    # Only this call can show a fault, where a campaign has float32 cases: so errors may not lean one way.
    is_live: bool = False
    # Asked once the reference has run: whether any of its steps could be a matrix product. By default one could.
    multiplies: Callable[[], bool] | None = field(default=None, kw_only=True)
    emulation: Emulation | None = None  # takes the place of a reference
    is_brief: bool = False  # An earlier case has failed, so another failure needs no diagnosis.
    gauges: bool = False  # A pass says how near it is to failing.


@dataclass(frozen=True)
class Judged:
    op: Op
    inputs: Mapping[str, Any]
    observation: Observation
    adapter: Adapter
    caveats: Caveats
    verdict: Verdict
    again: Callable[[Op, Observation], Verdict]  # on the same inputs, without these rules
    on_other_inputs: Callable[[Mapping[str, Any]], Verdict]  # likewise

    @functools.cached_property
    def errs_like_tf32(self) -> bool:
        return _errs_like_tf32(self)

    @functools.cached_property
    def problem(self) -> Problem:
        return forward_problem(self.op, self.inputs, self.adapter)


def reviewed(case: Judged) -> Verdict:
    """A failure that a correct kernel could show too is no finding."""
    if case.verdict.status != "fail":
        lost = _lost_nan(case) if case.caveats.keeps_nans and case.verdict.total else None
        return case.verdict if lost is None else reviewed(replace(case, verdict=lost))
    if (passed := tf32_operands.apply(case)) is not None:
        return passed.needing(tf32_operands.name)
    for each in OF_A_FAILURE:
        if reason := each.apply(case):
            return inconclusive(f"the output differs from the reference, but {reason}").needing(each.name)
    return case.verdict


@rule("An argument that the reference never sees may change what is right.")
def unexplained_argument(case: Judged) -> str | None:
    names = case.caveats.unexplained
    return f"the reference does not take {', '.join(names)}" if names else None


@rule("The reference met a tie, two writes to one place, or something else that leaves the answer open.")
def open_answer(case: Judged) -> str | None:
    return case.caveats.doubt() if case.caveats.doubt else None


@rule("A reference that gives two answers cannot accuse a kernel, unless a tolerance covers both.")
def unrepeatable_reference(case: Judged) -> str | None:
    op, verdict = case.op, case.verdict
    if op.builtin or case.caveats.emulation or verdict.comparison is None or not case.problem.is_random:
        return None
    # A tolerance or `canonicalize` may be there to cover the randomness.
    if op.canonicalize or op.atol or op.rtol:
        second = Observation(forward_problem(op, case.inputs, case.adapter).results)
        if case.again(op, second).ok:
            return None
    return "the reference gives other results on a second call"


@rule("After a mask or `unique`, an element may lie within rounding error of a threshold.")
def size_from_rounding(case: Judged) -> str | None:
    if case.verdict.kind != "shape" or not case.caveats.is_inferred:
        return None
    problem, rng = case.problem, Rng(0, "sizes")
    step = 4 * dtypes.unit(case.op.precision or "float32")
    noise = [step * rng.gaussian(x.shape) for x in problem.wide]
    runs = [(problem.inputs, Arithmetic(widened=False))]
    for sign in (1, -1):
        moved = [
            x * (1 + sign * noise[at]) if at in problem.floats else x for at, x in enumerate(problem.wide)
        ]
        runs.append((moved, Arithmetic()))
    for run in runs:
        with contextlib.suppress(BrokenReference, Undefined):
            if list(map(np.shape, problem.function(*run))) != list(map(np.shape, problem.expected)):
                return "rounding can change how many elements it has"
    return None


def _errs_like_tf32(case: Judged) -> bool:
    op, seen = case.op, case.observation
    is_hidden = case.caveats.on_gpu and seen.device.narrowings is None and seen.framework_precision is None
    if (
        not is_hidden
        or case.verdict.kind not in ("mismatch", "gradient")
        or op.precision
        or op.atol
        or op.rtol
    ):
        return False
    may_multiply = op.cost is not None or not op.builtin
    has_float32 = any(getattr(value, "dtype", None) == "float32" for value in case.inputs.values())
    return may_multiply and has_float32 and case.again(op.changed(precision="tf32"), seen).ok


@rule("Native code whose result is right, to float32, for matrices cut to tf32 has used tensor cores.")
def tf32_operands(case: Judged) -> Verdict | None:
    if case.observation.gradients or not case.errs_like_tf32:
        return None
    for half in _TF32_ROUNDINGS:
        inputs = {name: _in_tf32(value, half) for name, value in case.inputs.items()}
        if (verdict := case.on_other_inputs(inputs)).ok:
            return verdict
    return None


def _in_tf32(value: Any, half: int) -> Any:
    if getattr(value, "dtype", None) != "float32" or value.ndim < 2:
        return value
    bits = dtypes.bits(np.ascontiguousarray(value))
    carry = half - 1 + (bits >> 13 & 1) if half == _TO_EVEN else np.uint32(bool(half)) << 12
    return np.where(np.isfinite(value), ((bits + carry) >> 13 << 13).view(np.float32), value)


@rule("Native code on a GPU may multiply float32 in tf32, and does not show it.")
def unseen_tf32(case: Judged) -> str | None:
    if case.errs_like_tf32 and (case.caveats.multiplies is None or case.caveats.multiplies()):
        return "only as much as tf32 would, in code that cannot be read; pass precision='tf32' or 'float32'"
    return None


@rule("Real gradients overflow float16 when a loss scale is too high, and underflow it when that is too low.")
def float16_gradient(case: Judged) -> str | None:
    seen, comparison = case.observation, case.verdict.comparison
    formats = [case.op.precision, seen.framework_precision, *(output.dtype.name for output in seen.outputs)]
    if (
        case.verdict.kind != "gradient"
        or not case.caveats.is_live
        or comparison is None
        or "float16" not in formats
    ):
        return None
    with np.errstate(all="ignore"):
        error = np.abs(dtypes.widen(comparison.actual) - comparison.expected)
        sizes = [np.abs(dtypes.widen(x)) for x in (comparison.expected, *seen.upstream) if x is not None]
        is_high = not all(size.max(initial=0) < _NEAR_FLOAT16_MAX for size in sizes)
        is_lost = (error <= _FLOAT16_NORMAL) & any(np.median(size) < _FLOAT16_NORMAL for size in sizes)
        is_excused = ~(error > comparison.budget) & np.isfinite(error) | ~np.isfinite(comparison.budget)
    if np.all(is_excused | is_lost | (is_high & ~np.isfinite(comparison.actual))):
        return "its gradients are at the ends of float16's range"
    return None


OF_A_FAILURE = (
    unrepeatable_reference,
    unseen_tf32,
    float16_gradient,
    unexplained_argument,
    open_answer,
    size_from_rounding,
)


def _lost_nan(case: Judged) -> Verdict | None:
    # A compiler may well simplify away a NaN that the code itself makes, as in a softmax of a masked row.
    problem = case.problem
    if not any(np.isnan(problem.wide[index]).any() for index in problem.floats):
        return None
    eager = problem.at_working_precision(in_float32=False)
    runs = zip(problem.names, case.observation.outputs, eager, problem.expected, strict=False)
    for name, actual, own, exact in runs:
        if lost := int((np.isnan(own) & np.isnan(exact) & ~np.isnan(actual)).sum()):
            message = f"{lost} of {actual.size} elements of {name} lose a NaN that they have uncompiled"
            return failed("mismatch", message, output=name, wrong=lost, total=actual.size)
    return None
