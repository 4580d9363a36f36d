"""Judging the outputs and gradients of a call that ended well."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.layouts import poison
from gpuemu_core.model.observation import Launch, Narrowing, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.model.verdict import Verdict, failed, inconclusive
from gpuemu_core.oracle.compare import Tolerance, compare, scores_of
from gpuemu_core.oracle.doubts import overflowed_forward
from gpuemu_core.oracle.drift import with_drift
from gpuemu_core.oracle.form import wrong_shape
from gpuemu_core.oracle.invariants import canonical_outputs, canonical_problem, check_invariants
from gpuemu_core.oracle.location import locate
from gpuemu_core.oracle.precision import (
    Precision,
    promoted_output,
    replay_precision,
    suspects,
    working_precision,
)
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.oracle.references import forward_problem, gradient_problem
from gpuemu_core.plugin.adapter import Adapter

# A score after one round of probes at which the real output, not the replay, is the one to show.
_PLAINLY_WRONG = 8
_MOST_PROBED = 2**23
_MOST_STEPS = 32
_ROLES = {"accumulator": "accumulator", "dot_operand": "dot operand", "framework": "framework op"}


@dataclass(frozen=True)
class _Replayed:
    """Some results of the two float64 runs. A result that was rounded out of their sight is None."""

    exact: Sequence[np.ndarray | None] = ()
    loop_sums: Sequence[np.ndarray | None] = ()

    @classmethod
    def of(cls, seen: Observation, pick: Callable[[Observation], Sequence[np.ndarray | None]]) -> _Replayed:
        return cls(*(pick(run) if run and run.outputs else () for run in (seen.replay, seen.loop_sums)))


def judge_values(
    op: Op, inputs: Mapping[str, Any], observation: Observation, adapter: Adapter, tolerance: Tolerance
) -> Verdict:
    sizes = bind_sizes(op, inputs)
    verdict = _forward(op, inputs, sizes, observation, adapter, tolerance)
    if verdict.status != "fail" and observation.gradients:
        return _both(verdict, _backward(op, inputs, sizes, observation, adapter, tolerance))
    return verdict


def _both(forward: Verdict, backward: Verdict) -> Verdict:
    if not (forward.ok and backward.ok):
        return forward if backward.ok else backward
    measured = {name: max(size, forward.details.get(name, 0)) for name, size in backward.details.items()}
    score = max(forward.score or 0, backward.score or 0)
    return replace(forward, score=score, details={**forward.details, **measured}).needing(*backward.rules)


def _forward(
    op: Op,
    inputs: Mapping[str, Any],
    sizes: Mapping[str, int],
    observation: Observation,
    adapter: Adapter,
    tolerance: Tolerance,
) -> Verdict:
    outputs = list(observation.outputs)
    problem = forward_problem(op, inputs, adapter, is_live=tolerance.is_live) if op.reference else None
    if (verdict := wrong_shape(op, sizes, outputs, problem)) is not None:
        return verdict
    if problem and observation.skipped:
        # Each probe would take several copies of a huge input.
        huge = [at for at, values in enumerate(problem.inputs) if values.size > _MOST_PROBED]
        problem = replace(problem, skipped=observation.skipped, held=(*problem.held, *huge))
    given = inputs.values() if op.invariants or op.canonicalize else ()
    arguments = tuple(dtypes.widen(v) if isinstance(v, np.ndarray) else v for v in given)
    if problem is None:
        held = check_invariants(op, arguments, outputs)
        return inconclusive("no invariant could judge this case") if held is None else held
    replayed = _Replayed.of(observation, lambda run: run.outputs)
    if op.canonicalize:
        # Invariants come first here: canonicalising an invalid answer could hide it, or raise.
        if (verdict := check_invariants(op, arguments, outputs)) is not None and not verdict.ok:
            return verdict
        problem, outputs, replayed = (
            canonical_problem(op, inputs, problem),
            canonical_outputs(op, arguments, outputs),
            _Replayed(),
        )
    verdict = _values(op, problem, outputs, replayed, observation, tolerance)
    if verdict.status == "fail":
        verdict = _unwritten(op, verdict)
        return _located(verdict, op, sizes, observation.device.launches)
    if (
        op.invariants
        and not op.canonicalize
        and not any(np.isnan(expected).any() for expected in problem.expected)
    ):
        held = check_invariants(op, arguments, outputs)
        if held is not None and not held.ok:
            return held
    return verdict


def _backward(
    op: Op,
    inputs: Mapping[str, Any],
    sizes: Mapping[str, int],
    observation: Observation,
    adapter: Adapter,
    tolerance: Tolerance,
) -> Verdict:
    wrt = list(observation.gradients)
    problem = gradient_problem(
        op, inputs, adapter, observation.upstream, wrt, observation.tied, is_live=tolerance.is_live
    )
    gradients = []
    for name, expected in zip(wrt, problem.expected, strict=True):
        gradient = observation.gradients[name]
        if gradient is None and np.any(np.abs(expected) > 2.0**-40):
            return failed("gradient", f"the kernel gives no gradient for {name}", output=f"grad of {name}")
        if gradient is not None and gradient.shape != expected.shape:
            return failed(
                "gradient", f"grad of {name} has shape {list(gradient.shape)}, not {list(expected.shape)}"
            )
        gradients.append(np.zeros_like(inputs[name]) if gradient is None else gradient)
    replayed = _Replayed.of(observation, lambda run: [run.gradients.get(name) for name in wrt])
    verdict = _values(op, problem, gradients, replayed, observation, tolerance)
    if reason := overflowed_forward.apply(verdict, inputs, observation.outputs):
        verdict = inconclusive(reason, rules=(overflowed_forward.name,))
    if verdict.status == "fail":
        return replace(_located(verdict, op, sizes, observation.device.launches), kind="gradient")
    return verdict if verdict.ok else replace(verdict, message=f"gradients: {verdict.message}")


def _values(
    op: Op,
    problem: Problem,
    outputs: Sequence[np.ndarray],
    replayed: _Replayed,
    observation: Observation,
    tolerance: Tolerance,
) -> Verdict:
    """Judge the real outputs, and the float64 replay, which tells logic from precision."""
    given = [array.dtype.name for array in problem.inputs]
    produced = [array.dtype.name for array in outputs]
    # A framework that multiplies matrices in tf32 still computes elementwise ops in float32.
    lowered = observation.framework_precision is not None and not problem.is_elementwise
    promised = [*produced, *(array.dtype.name for array in observation.outputs)]
    precision = working_precision(
        given,
        promised,
        declared=op.precision,
        narrowings=observation.device.narrowings,
        framework_default=observation.framework_precision if lowered else None,
        promoted=promoted_output.apply(
            problem, given, promised, any("float32" in p.dtypes for p in op.outputs)
        ),
    )
    usable = [wide is not None for wide in replayed.exact]
    if tolerance.is_explicit or not any(usable) or not all(map(dtypes.is_differentiable, produced)):
        verdict = compare(problem, outputs, precision, tolerance)
        if tolerance.is_live and tolerance.is_plain:
            verdict = with_drift(verdict, problem, outputs, precision)
        return _with_suspects(verdict, problem, observation, precision)
    claimed = [op.precision] if op.precision and op.precision != "float32" else []
    # The replay goes first: without rounding, a fault of logic stands far enough out to be settled quickly.
    fine, scaled = (
        replay_precision(given, produced + claimed),
        replace(tolerance, scale=tolerance.replay_scale),
    )
    exact = compare(problem, _completed(replayed.exact, problem), fine, scaled, produced)
    if exact.status == "fail":
        # The real output is the one to show, where it is wrong too. Brief verdicts are not shown.
        plain = (
            None if tolerance.is_brief else compare(problem, outputs, precision, replace(tolerance, quick=1))
        )
        if plain is not None and plain.status == "fail" and (plain.score or 0) > _PLAINLY_WRONG:
            return replace(plain, cause="logic")
        return replace(exact, cause="logic", message=f"with the kernel run in float64, {exact.message}")
    verdict = _no_further(compare(problem, outputs, precision, tolerance), exact)
    # Calibrating measures kernels that the user trusts, narrow sums and all.
    if verdict.status != "fail" and exact.ok and replayed.loop_sums and tolerance.is_plain:
        sums = _sums_alone(replayed, problem)
        alone = compare(problem, sums, replace(fine, rounds_output=True, only_sums=True), tolerance, produced)
        if alone.status == "fail":
            verdict = replace(alone, message=f"with only the kernel's narrow sums rounded, {alone.message}")
        verdict = _no_further(verdict, alone)
    if verdict.status == "fail" and exact.ok and usable[list(problem.names).index(str(verdict.output))]:
        verdict = replace(verdict, cause="precision")
    elif tolerance.measuring and verdict.ok and exact.details:
        verdict = replace(verdict, details={**verdict.details, "replay_score": exact.details["score"]})
    return _with_suspects(verdict, problem, observation, precision)


def _no_further(verdict: Verdict, other: Verdict) -> Verdict:
    """A case is as near to failing as the nearest of its comparisons."""
    if not (verdict.ok and other.ok and other.budget_used) or verdict.budget_used is None:
        return verdict
    return verdict.noting(budget_used=max(verdict.budget_used, other.budget_used))


def _completed(replayed: Sequence[np.ndarray | None], problem: Problem) -> list[np.ndarray]:
    return [right if own is None else own for own, right in zip(replayed, problem.expected, strict=False)]


def _sums_alone(replayed: _Replayed, problem: Problem) -> list[np.ndarray]:
    """The right results, moved as far as rounding the sums moves the kernel's."""
    runs = zip(replayed.loop_sums, replayed.exact, problem.expected, strict=False)
    with np.errstate(all="ignore"):
        return [
            right
            if sums is None or exact is None
            else np.where(np.isfinite(exact), sums - exact + right, sums)
            for sums, exact, right in runs
        ]


def _with_suspects(verdict: Verdict, problem: Problem, seen: Observation, precision: Precision) -> Verdict:
    """Steps that the budget allows for can still be what a precision fault magnifies."""
    if verdict.status != "fail" or (narrowings := seen.device.narrowings) is None:
        return verdict
    steps = narrowings[::-1] if problem.gradient_of else narrowings  # The backward pass came last.
    if found := suspects(steps, precision):
        return verdict.noting(narrow_steps=_places(found))
    return verdict.noting(allowed_steps=_places(steps)) if verdict.cause == "precision" else verdict


def _places(steps: Sequence[Narrowing]) -> list[str]:
    places = (
        f"{step.dtype} {_ROLES.get(step.role, step.role)}"
        + f" at {PurePath(step.file).name}:{step.line}" * bool(step.line)
        for step in sorted(steps, key=lambda step: not step.line)
    )
    return list(dict.fromkeys(places))[:_MOST_STEPS]


def _unwritten(op: Op, verdict: Verdict) -> Verdict:
    comparison = verdict.comparison
    if comparison is None or comparison.name not in op.out:
        return verdict
    actual = comparison.actual[scores_of(comparison) > 1]
    count = int((dtypes.bits(actual) == dtypes.bits(poison((), actual.dtype))).sum())
    # An integer can equal the poison by accident; a NaN with its payload cannot.
    if count == actual.size or (count and dtypes.is_float(actual.dtype)):
        message = f"{count} of {verdict.total} elements of {comparison.name} were never written"
        return replace(verdict, kind="unwritten", message=message)
    return verdict


def _located(verdict: Verdict, op: Op, sizes: Mapping[str, int], launches: Sequence[Launch]) -> Verdict:
    comparison = verdict.comparison
    if comparison is None:
        return verdict
    names = axis_names(op, comparison.name, sizes)
    tiles = [size for launch in launches for name, size in launch.constants.items() if _is_tile(name, size)]
    return replace(
        verdict, where=locate(scores_of(comparison) > 1, np.isfinite(comparison.budget), names, tiles)
    )


def axis_names(op: Op, output: str, sizes: Mapping[str, int]) -> list[str]:
    params = {param.name: param for param in (*op.inputs, *op.outputs)}
    axes = params[output.removeprefix("grad of ")].axes(leading_rank(sizes))
    return [f"axis {at}" if axis.text.startswith(LEADING) else axis.text for at, axis in enumerate(axes)]


def _is_tile(name: str, size: int) -> bool:
    return size >= 8 and size & (size - 1) == 0 and name.upper().startswith(("B", "TILE"))
