"""Telling a kernel that declines a case on purpose from one that breaks on it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gpuemu_core.base.errors import KernelFault
from gpuemu_core.base.rng import derive
from gpuemu_core.inputs.case import Case, plain_case
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.scope import LONG
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.exceptions import Raised
from gpuemu_core.run.messages import states_a_limit
from gpuemu_core.run.subject import Subject

_DRAWS = 8


def settled(subject: Subject, case: Case, call: Call) -> Observation:
    """The call's observation, with a refusal in place of its error if that was deliberate."""
    seen, raised = call.observation, call.raised
    if raised is None:
        return seen
    if raised.by == "memory":
        if max(case.sizes.values(), default=0) > LONG or "huge_stride" in case.layouts.values():
            raise MemoryError(raised.text)
        # The fault may be the machine's, so it is no crash. Nor may the other cases pass for this one.
        reason = f"it ran out of memory on a small case: {raised.text}"
        return replace(seen, error=None, device=replace(seen.device, unchecked=[reason]))
    for kernel, reason in seen.device.failed_launches.items() if raised.by == "check" else ():
        if not states_a_limit(reason):
            return replace(
                seen, error=KernelFault("crash", f"{kernel} failed with {reason}, then {raised.text}")
            )
    if _is_deliberate(subject, case, raised):
        return replace(seen, error=None, refusal=raised.text)
    if raised.by == "check":
        return replace(seen, error=KernelFault("crash", f"after it had begun to compute, {raised.text}"))
    return seen


def _is_deliberate(subject: Subject, case: Case, raised: Raised) -> bool:
    match raised.by:
        case "check":
            return not (raised.has_launched or raised.has_its_result or _has_computed(subject, case, raised))
        case "graph_check":
            # One that other values pass may be about the result.
            return call_kernel(subject, case.earlier_call(0, same_scalars=True)).raised is not None
        case "mixed_dtypes" | "dtype":
            # On some shapes only, it is a missing cast in one branch and no limit.
            plain = plain_case(subject.op, dtype=case.dtype).changed(config=case.config)
            return call_kernel(subject, plain).raised is not None
        case "strides":
            return (
                set(case.layouts.values()) != {"contiguous"}
                or bool(case.placements)
                or "aligned" in raised.text
            )
    return raised.by == "limit"


def _has_computed(subject: Subject, case: Case, raised: Raised) -> bool:
    """New values may be fresh memory or a table of constants. Only results follow the inputs."""
    if not raised.held:
        return False
    zeroing = replace(subject, watch=lambda: subject.watching(subject.adapter.zeroing_allocations()))
    same = call_kernel(zeroing, case).raised
    if same is None or not same.held:
        return same is None

    def raised_again(others: Iterable[Case]) -> Raised | None:
        again = (call_kernel(zeroing, other).raised for other in others)
        return next((each for each in again if each is not None and each.place == same.place), None)

    other = raised_again([case.earlier_call(0, same_scalars=True)])
    # A backward pass holds what the forward one computed. A check of sizes may follow a scaling of the inputs.
    if other is not None and (raised.in_backward or (raised.tests and "values" not in raised.tests)):
        return False
    # The check is about values. Inputs of one kind may all overflow alike, which would look constant.
    if other is None and all(np.isfinite(values).all() for values in same.held.values()):
        other = raised_again(case.changed(seed=derive(case.seed, n), inputs={}) for n in range(_DRAWS))
    return other is None or not all(
        np.array_equal(values, other.held.get(name, values), equal_nan=True)
        for name, values in same.held.items()
    )
