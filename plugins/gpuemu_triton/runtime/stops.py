"""Launching a kernel that has a breakpoint."""

from __future__ import annotations

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.showing import advise, chosen_debugger, is_in_a_call, note_skipped, short_path
from gpuemu_device import printing
from gpuemu_device.recording import Recording
from gpuemu_triton.compiled.specialisation import Specialisation


def code_to_run(session: Recording, kernel: Specialisation) -> Specialisation:
    if kernel.first_stop is None:
        return kernel
    file, line = kernel.first_stop.location.file, kernel.first_stop.location.line
    has = f"{kernel.name} has a breakpoint at {short_path(file)}:{line}"
    refusal = f"{has}, which Triton cannot compile for a GPU"
    if not is_in_a_call():
        raise Unsupported(f"{refusal}; remove it, or run `gpuemu reproduce SEED`, which stops there")
    session.provisos.append(refusal)
    if chosen_debugger() == "0":
        return kernel
    if not printing.is_watched():
        note_skipped(file, line, was_reached=False)
    elif kernel.beyond_ttir or session.request.engine == "ptx":
        advise(has, f"{has}, where the PTX engine cannot stop; print from there")
    else:
        return kernel.with_stops
    return kernel
