"""What settles a call before any value is compared: the device's record, how it ended, and its side effects."""

from __future__ import annotations

from gpuemu_core.model.observation import Effects, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict, failed, inconclusive


def misconduct(op: Op, seen: Observation) -> Verdict | None:
    """The record comes first: the kernel may have caught an exception, or raised another in its place."""
    verdict = recorded(seen)
    if verdict is None and seen.refusal is not None:
        return inconclusive(seen.refusal).noting(refused=True)
    return _side_effect(op, seen.effects) if verdict is None else verdict


def left_undone(seen: Observation) -> Verdict | None:
    """Why right results are no pass. Wrong ones still fail: a GPU would have given them too."""
    for kernel, reason in seen.device.failed_launches.items():
        message = f"{kernel} never ran, and its caller went on without it: {reason}"
        return inconclusive(message).noting(never_ran=kernel)
    for proviso in seen.device.provisos:
        return inconclusive(proviso).noting(unchecked=True)
    if seen.device.only_ran_eagerly:
        return inconclusive("torch.compile ran it eagerly, so no compiled code was checked")
    # A fault of logic that is smaller than rounding error shows in the float64 replay alone.
    for replay in (seen.replay, seen.loop_sums):
        if replay is not None and (ended := recorded(replay)) is not None:
            return inconclusive(f"the kernel could not be replayed in float64: {ended.message}")
    return None


def recorded(seen: Observation) -> Verdict | None:
    """What the device saw, or what ended the call. No reference has a say in this."""
    fault = next(iter(seen.device.findings), None)
    if fault is None and seen.device.unchecked:
        return inconclusive(seen.device.unchecked[0]).noting(unchecked=True)
    fault = fault or seen.error
    return None if fault is None else failed(fault.kind, str(fault), details=fault.details)


def _side_effect(op: Op, effects: Effects) -> Verdict | None:
    for name in effects.overrun:
        return failed("out_of_bounds", f"the kernel wrote outside {name}, beside or between its elements")
    for name, (count, total) in effects.changed.items():
        if name not in op.written:
            is_input = any(param.name == name for param in op.inputs)
            hint = f"; if it works in place, name {name} as an output" * is_input
            return failed(
                "input_mutated",
                f"the kernel changed {count} of {total} elements of {name}{hint}",
                output=name,
            )
    if op.may_alias:
        return None
    for output, name in effects.aliased:
        if output != name:
            message = f"{output} shares memory with {name}; if that is meant, pass may_alias=True"
            return failed("alias", message, output=output)
    for output in effects.overwritten:
        if output not in op.written:
            message = f"this call overwrote the {output} that the call before it returned"
            return failed("alias", message, output=output)
    return None
