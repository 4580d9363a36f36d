"""The words for what the sanitizer found. `details` are a KernelFault's, and say where."""

from __future__ import annotations

from typing import Any

from gpuemu_core.sdk.basics import KernelFault, Kind
from gpuemu_device.launches import Grid
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, Status
from gpuemu_device.sanitizer.regions import Entry


def fault(kind: Kind, text: str, details: dict[str, Any]) -> KernelFault:
    where = f"{details['kernel']} at {details['file']}:{details['line']}, program {tuple(details['program'])}"
    return KernelFault(kind, f"{where}: {text}", details)


def access(verb: str, pointer: int, details: dict[str, Any]) -> str:
    if "argument" not in details:
        return f"{verb} address {pointer & ADDRESS_MASK:#x}"
    return f"{verb} {details['argument']} at offset {details['offset']}"


def access_fault(
    status: Status, verb: str, pointer: int, entry: Entry | None, details: dict[str, Any], rival: Grid
) -> KernelFault:
    """For the status that a check left in the machine. `rival` is the other program in a race."""
    text = access(verb, pointer, details)
    if status is Status.MISALIGNED:
        return fault("crash", f"{text}, which is a misaligned address", details)
    if status in (Status.RACE_WITH_READ, Status.RACE_WITH_WRITE):
        did = "reads" if status is Status.RACE_WITH_READ else "writes"
        text += f", which program {rival} {did} with no atomic or lock to order the two"
        return fault("race", text, details | {"other_program": list(rival)})
    if status is Status.RACE_BETWEEN_LANES:
        return fault("race", f"{text} from several lanes, with different values; any one may win", details)
    if entry is None:
        return fault("out_of_bounds", f"{text}, which is in no tensor", details)
    tensor = f"shape {list(entry.view.shape)}, strides {list(entry.view.strides)}"
    outside = "outside its allocation" if status is Status.OUTSIDE_ALLOCATION else "not one of its elements"
    return fault("out_of_bounds", f"{text}, which is {outside} ({tensor})", details)
