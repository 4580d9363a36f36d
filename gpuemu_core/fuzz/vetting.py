"""Asking the reference whether a case is fair, before a kernel is blamed or a campaign is given up."""

from __future__ import annotations

import contextlib
import itertools
import re
from dataclasses import replace

import numpy as np

from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined, UsageError
from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import Case, plain_case
from gpuemu_core.model.op import Op
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.signature import leading_rank
from gpuemu_core.model.solver import solve
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.oracle.references import differentiable_inputs, forward_problem, gradient_problem
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.trial import Trial

_PLAIN_SIZE = 8
# Below this, an axis may be shorter than a window, or too short for a statistic.
_SHORT = 16
_MOST_SHORT_AXES = 3
_MOST_ELEMENTS = 2**22
_ABOUT_AN_INDEX = re.compile(r"index|indices|out of (bounds|range)|class values", re.IGNORECASE)


def vet_reference(subject: Subject) -> None:
    """Raise BrokenReference for one that would make every verdict meaningless."""
    op = subject.op
    if op.builtin or op.reference is None:
        return
    case = plain_case(op, _PLAIN_SIZE, op.dtypes[0])
    try:
        with suspended():
            problem = forward_problem(op, case.inputs, subject.adapter)
            first, is_random = problem.expected, problem.is_random
    except BrokenReference as error:
        # A kernel would read out of bounds at such an index, and be blamed for it.
        if _ABOUT_AN_INDEX.search(str(error)) and _without_domain(op):
            raise with_advice(op, error) from error.__cause__
        return
    except Undefined:
        return
    if is_random and not (op.canonicalize or op.atol or op.rtol):
        raise BrokenReference(
            f"the reference of {op.name} gives two answers for the same inputs, so any output would pass; "
            "make its mask or noise an input, or call .eval() on a module"
        )
    if subject.options.grad and _is_detached(subject, case, first):
        raise BrokenReference(
            f"the reference of {op.name} has no gradient, so the kernel's cannot be judged; "
            "it must not run under no_grad, or detach its inputs"
        )


def _is_detached(subject: Subject, case: Case, outputs: list[np.ndarray]) -> bool:
    """Whether the reference's results follow its inputs, and yet every gradient is zero."""
    op, rng = subject.op, Rng(0, "detached")
    wrt = differentiable_inputs(op, case.inputs)
    flows = [
        dtypes.is_float(y.dtype) and p.name not in op.no_grad
        for p, y in zip(op.outputs, outputs, strict=False)
    ]
    if not wrt or not any(flows):
        return False
    upstream = [rng.gaussian(y.shape) if flowing else None for y, flowing in zip(outputs, flows, strict=True)]
    nudged = {
        name: dtypes.widen(case.inputs[name]) * (1 + 2.0**-24 * rng.gaussian(case.inputs[name].shape))
        for name in wrt
    }
    with contextlib.suppress(BrokenReference, Undefined), suspended():
        if not any(map(np.any, gradient_problem(op, case.inputs, subject.adapter, upstream, wrt).expected)):
            moved = forward_problem(op, {**case.inputs, **nudged}, subject.adapter).expected
            changes = (np.abs(y - z) for y, z, flowing in zip(outputs, moved, flows, strict=True) if flowing)
            return any(((change > 2.0**-40) & (change < 2.0**-12)).any() for change in changes)
    return False


def fair_trial(subject: Subject, case: Case, trial: Trial) -> Trial:
    """A kernel may stumble where the op has no answer. Raises BrokenReference if the reference stumbles too."""
    op, verdict = subject.op, trial.verdict
    if verdict.kind not in ("crash", "out_of_bounds") or op.builtin or op.reference is None:
        return trial
    with contextlib.suppress(Undefined, MemoryError):
        answers = [values for values in _expected(subject, case) if values.size]
        if verdict.kind == "crash" and answers and not any(np.isfinite(values).any() for values in answers):
            reason = f"the reference is not finite anywhere, and the kernel raised {verdict.message}"
            return replace(trial, verdict=inconclusive(reason))
    return trial


def with_working_reference(subject: Subject) -> Subject:
    """Settled on a case of its own, so that it does not matter which cases a process has run."""
    op = subject.op
    if op.builtin or op.reference_framework or op.reference is None:
        return subject
    case = plain_case(op, _PLAIN_SIZE, op.dtypes[0])
    return subject if _has_answer(subject, case) else in_own_framework(subject, case) or subject


def in_own_framework(subject: Subject, case: Case) -> Subject | None:
    """For a reference that cannot take the kernel's arrays, such as numpy beside a torch kernel."""
    op = subject.op
    if op.reference_framework or op.reference is None:
        return None
    with contextlib.suppress(UsageError, Undefined):
        if (own := detect_framework(op.reference)) != subject.adapter.name:
            moved = replace(subject, op=op.changed(reference_framework=own))
            _expected(moved, case)
            return moved
    return None


def is_too_small(subject: Subject, case: Case) -> bool:
    """Whether the reference raises only because some axes are short, as instance norm does on one pixel."""
    op = subject.op
    if op.reference is None or _has_answer(subject, case):
        return False
    allowed = op.allowed_sizes(leading_rank(case.sizes))
    short = [name for name, size in case.sizes.items() if size < _SHORT and len(allowed[name]) > _SHORT]
    for count in range(1, _MOST_SHORT_AXES + 1):
        for names in itertools.combinations(short, count):
            # Adding keeps the remainders, so a reference that cannot do tails still cannot.
            wishes = {**case.sizes, **{name: case.sizes[name] + _SHORT for name in names}}
            sizes = solve(allowed, op.requirements, wishes)
            if sizes and op.elements(sizes) <= _MOST_ELEMENTS:
                larger = case.changed(sizes={**case.recipe()["sizes"], **sizes}, inputs={})
                if _has_answer(subject, larger):
                    return True
    return False


def with_advice(op: Op, error: BrokenReference) -> BrokenReference:
    loose = _without_domain(op)
    if not loose or not _ABOUT_AN_INDEX.search(str(error)):
        return error
    is_array = any(param.name == loose[0] for param in op.arrays)
    example = "gpuemu.domains.Indices(DIMENSION)" if is_array else "[0, 1]"
    return BrokenReference(
        f'{error}; say what {loose[0]} may hold, as in domains={{"{loose[0]}": {example}}}'
    )


def _without_domain(op: Op) -> list[str]:
    """Integer inputs that take any value, arrays first."""
    arrays = [p.name for p in op.arrays if p.dtypes[0] in dtypes.NAMES and "int" in p.dtypes[0]]
    scalars = [p.name for p in op.inputs if p.scalar_type == "int" and not p.optional]
    return [name for name in (*arrays, *scalars) if name not in (*op.domains, *op.smallest, *op.out)]


def _has_answer(subject: Subject, case: Case) -> bool:
    try:
        _expected(subject, case)
    except (UsageError, Undefined):
        return False
    return True


def _expected(subject: Subject, case: Case) -> list[np.ndarray]:
    with suspended():
        return forward_problem(subject.op, case.inputs, subject.adapter).expected
