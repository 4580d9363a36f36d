"""What a `pallas_call` gives: a run on each device that it may be for, and the choice among those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Undefined
from gpuemu_core.sdk.kernels import Arithmetic
from gpuemu_jax.grid.devices import MOSAIC_GPU, TPU, Device, Params, devices_for, is_named, tpu_refusal
from gpuemu_jax.grid.garbage import Doubt, Garbage, Key, differs, poison
from gpuemu_jax.grid.launch import launch, unsupported
from gpuemu_jax.interpreter.machine import Machine

_AS_WRITTEN = Arithmetic(widened=False)


@dataclass(frozen=True)
class Outcome:
    device: Device
    results: Sequence[np.ndarray] = ()  # with poison wherever they depend on garbage
    fault: KernelFault | None = None
    warnings: Sequence[str] = ()
    undefined: int = 0  # how many elements of the results are poison
    # The chips that it is not for, each with its fault there if it was tried.
    ruled_out: Mapping[str, KernelFault | None] = field(default_factory=dict)


def survey(params: Params, operands: Sequence[Any]) -> Outcome:
    """A kernel that names no device fails only if it is wrong on all, and is told which it is right on."""
    outcomes: list[Outcome] = []
    for device in devices_for(params):
        # Mosaic only adds to Triton's rules, but for the edge of an array and a write to an input.
        if device is MOSAIC_GPU and outcomes and getattr(outcomes[0].fault, "kind", "race") == "race":
            continue
        outcomes.append(_outcome(device, params, operands))
    sound = [each for each in outcomes if each.fault is None]
    if len(sound) < len(outcomes):
        sound = [each for each in sound if not _is_all_garbage(each)]
    if not sound:
        return replace(outcomes[0], fault=_fault_on_all(params, outcomes))
    # Of two answers, the one from copied blocks is what the plain interpreter showed the kernel's author.
    best = min(sound, key=lambda each: (each.undefined, not each.device.is_pipelined))
    faults = {each.device.chip: each.fault and _on(each.device, each.fault) for each in reversed(outcomes)}
    chips = {TPU.chip, MOSAIC_GPU.chip} - {
        each.device.chip for each in sound if each.undefined == best.undefined
    }
    best = replace(best, ruled_out={chip: faults.get(chip) for chip in chips})
    others = [
        each for each in outcomes if each.fault or any(map(np.any, _unlike(each.results, best.results)))
    ]
    if not others:
        return best
    reasons = "; ".join(f"on {each.device.name} {_reason(each)}" for each in others)
    warning = (
        f"{params['jaxpr'].debug_info.func_name} names no device, and was judged only as it runs on "
        f"{best.device.name}: {reasons}. Give its pallas_call the compiler_params of the device that it is for"
    )
    return replace(best, warnings=[*best.warnings, warning])


class PallasMachine(Machine):
    """Runs the kernels that a reference launches, too."""

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name != "pallas_call":
            return super()._apply(equation, operands)
        params = equation.params
        if feature := unsupported(params):
            raise Undefined(f"a Pallas kernel with {feature} has no float64 twin")
        device, *others = devices_for(params)
        # In order and through pointers, a grid gives what any device does that it is right on, aliases apart.
        if others and params["input_output_aliases"]:
            device = survey(params, operands).device
        arithmetic = Arithmetic(self.widened, self.jitter)
        return launch(device, params, operands, arithmetic, Garbage(), checks_conduct=False)


def _outcome(device: Device, params: Params, operands: Sequence[Any]) -> Outcome:
    def again(is_poison: Callable[[Key], bool]) -> list[np.ndarray]:
        return launch(device, params, operands, _AS_WRITTEN, Garbage(is_poison), checks_conduct=False)

    garbage, warnings = Garbage(), []
    poisons = [poison(aval.dtype) for aval in params["out_avals"]]
    try:
        results = launch(device, params, operands, _AS_WRITTEN, garbage, checks_conduct=True)
        other = again(lambda key: False) if garbage.doubts else results
        if any(map(np.any, spoiled := _unlike(results, other))):
            culprit = _culprit(garbage.doubts, lambda key: _unlike(again(key.__eq__), other))
            if culprit.fault is not None:
                raise culprit.fault
            warnings.append(f"on {device.name}, {culprit.text}, and its results depend on that")
            results = list(map(np.where, spoiled, poisons, results))
    except KernelFault as fault:
        return Outcome(device, fault=fault.with_traceback(None))
    undefined = sum(int(np.sum(~differs(*pair))) for pair in zip(results, poisons, strict=True))
    return Outcome(device, results, warnings=warnings, undefined=undefined)


def _culprit(doubts: dict[Key, Doubt], spoiled_by: Callable[[Key], list[np.ndarray]]) -> Doubt:
    """A read that spoils the results by itself, faults first. If no other does, the last must."""
    *first, last = sorted(doubts, key=lambda key: doubts[key].fault is None)
    return doubts[next((key for key in first if any(map(np.any, spoiled_by(key)))), last)]


def _unlike(one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list(map(differs, one, other))


def _is_all_garbage(outcome: Outcome) -> bool:
    return bool(outcome.warnings) and outcome.undefined == sum(result.size for result in outcome.results)


def _reason(outcome: Outcome) -> str:
    """Without the program, so that the cases of a campaign share one warning."""
    if outcome.fault is None:
        return "some of its results are undefined" if outcome.undefined else "it gives other results"
    details = outcome.fault.details
    place = f" at line {details['line']}" if "line" in details else ""
    return f"it fails as {outcome.fault.kind}{place}"


def _fault_on_all(params: Params, outcomes: Sequence[Outcome]) -> KernelFault:
    device, fault = next((each.device, each.fault) for each in outcomes if each.fault)
    on_tpu = next((each for each in outcomes if each.device is TPU), None)
    if is_named(params) or device is TPU:
        return _on(device, fault)
    elsewhere = f"on a TPU {_reason(on_tpu)}" if on_tpu else f"a TPU {tpu_refusal(params)}"
    return _on(device, fault, f". It names no device, but {elsewhere}")


def _on(device: Device, fault: KernelFault, more: str = "") -> KernelFault:
    return KernelFault(fault.kind, f"on {device.name}, {fault}{more}", fault.details)
