"""Two calls on the same inputs may differ by rounding, as atomics make them, but not on what is right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.conduct import misconduct


def reconcile(
    op: Op, verdict: Verdict, first: Observation, second: Observation, judge: Callable[[Observation], Verdict]
) -> tuple[Verdict, Observation]:
    """The verdict on both calls, given that on the first, and the call that shows it."""
    if (ended := misconduct(op, second)) is not None:
        if verdict.status == "fail":
            return verdict, first
        return replace(ended, message=f"on a second, identical call: {ended.message}"), first
    if _identical(first, second):
        return verdict, first
    if verdict.status != "fail":
        again = judge(second)
        if again.status != "fail":
            return verdict, first
        if op.reference is None:
            return again, second  # A sampler is meant to differ from call to call.
        message = f"right on one call and wrong on the next: {again.message}"
        return replace(again, kind="nondeterministic", message=message, cause=None), second
    if verdict.worst is not None and _differ_at_worst(op, verdict, first, second):
        message = f"two identical calls differ beyond rounding: {verdict.message}"
        return replace(verdict, kind="nondeterministic", message=message, cause=None), first
    return verdict, first


def _named(op: Op, observation: Observation) -> dict[str, object]:
    outputs = {param.name: values for param, values in zip(op.outputs, observation.outputs, strict=False)}
    return {**outputs, **{f"grad of {name}": values for name, values in observation.gradients.items()}}


def _identical(first: Observation, second: Observation) -> bool:
    def content(observation: Observation) -> list[object]:
        arrays = [*observation.outputs, *observation.gradients.values()]
        return [None if values is None else (values.shape, values.tobytes()) for values in arrays]

    return content(first) == content(second)


def _differ_at_worst(op: Op, verdict: Verdict, first: Observation, second: Observation) -> bool:
    assert verdict.worst is not None
    if op.canonicalize:
        return False  # Its answers may differ freely.
    try:
        one, other = (float(_named(op, o)[str(verdict.output)][verdict.worst.index]) for o in (first, second))  # type: ignore[index]
    except (IndexError, KeyError, TypeError):
        return True
    return str(one) != str(other) and not abs(one - other) <= 2 * verdict.worst.budget
