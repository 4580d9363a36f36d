"""Ops with more than one right answer: invariants, and mapping answers to a form that compares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, one_line
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.oracle.problem import Problem
from gpuemu_core.plugin.adapter import Arithmetic


def _unpacked(outputs: Sequence[np.ndarray]) -> Any:
    wide = tuple(dtypes.widen(output) for output in outputs)
    return wide[0] if len(wide) == 1 else wide


def check_invariants(op: Op, arguments: tuple[Any, ...], outputs: Sequence[np.ndarray]) -> Verdict | None:
    """An invariant returns true, or false or a reason, or None if it cannot judge. So does this."""
    held = 0
    for label, invariant in op.invariants.items():
        try:
            with np.errstate(all="ignore"):
                answer = invariant(arguments, _unpacked(outputs))
        except AssertionError as error:
            answer = " ".join(str(error).split())
        except Exception as error:
            raise BrokenReference(f"invariant {label} of {op.name} raised {one_line(error)}") from error
        if isinstance(answer, str) or (answer is not None and not np.all(np.asarray(answer))):
            reason = f": {answer}" if isinstance(answer, str) and answer else ""
            return failed("invariant", f"invariant {label} does not hold{reason}")
        held += answer is not None
    total = sum(output.size for output in outputs)
    return Verdict("pass", total=total, judged=total) if held and total else None


def canonical_outputs(op: Op, arguments: tuple[Any, ...], outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    assert op.canonicalize is not None
    try:
        result = op.canonicalize(arguments, _unpacked(outputs))
    except Exception as error:
        raise BrokenReference(f"canonicalize of {op.name} raised {one_line(error)}") from error
    parts = [np.asarray(part) for part in (result if len(outputs) > 1 else [result])]
    # Widening was exact, so going back is too; the budget needs the dtype that the kernel rounded to.
    return [
        part.astype(own.dtype) if dtypes.is_float(part.dtype) and dtypes.is_float(own.dtype) else part
        for part, own in zip(parts, outputs, strict=True)
    ]


def canonical_problem(op: Op, inputs: Mapping[str, Any], problem: Problem) -> Problem:
    def function(arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Sequence[np.ndarray]:
        moved = iter(map(dtypes.widen, arrays))
        arguments = tuple(
            next(moved) if isinstance(value, np.ndarray) else value for value in inputs.values()
        )
        return canonical_outputs(op, arguments, problem.function(arrays, arithmetic))

    return replace(problem, function=function)
