"""A failed call of a compiled program as data: the user's function by name if it has one, and its steps."""

from __future__ import annotations

import contextlib
from typing import Any

from gpuemu_core.live import config
from gpuemu_core.live.checks import Finding
from gpuemu_core.live.saved.calls import Saving, saving, ways_of
from gpuemu_core.live.saved.describing import Describer, Slot
from gpuemu_core.model import saved as data
from gpuemu_core.plugin.saving import Unsaved


def save_program(finding: Finding, check: Any) -> Saving:
    """For `LiveSite.saving`, where the check is a ProgramCheck."""
    program = check.program
    describer = Describer(program.framework, keeps_values=bool(config.current().snapshots))
    slots = [Slot(form, program.is_saved_as_weight(at)) for at, form in enumerate(check.input_forms)]
    # First, so that the inputs have the names that a snapshot knows them by.
    given: list[data.Value] = [
        data.Array(describer.index_of(slot, name)) for slot, name in zip(slots, program.inputs, strict=True)
    ]
    ways: list[data.Way] = []
    with contextlib.suppress(Unsaved):
        if check.as_called is not None:
            ways += ways_of(describer, check.as_called(slots), None, program.framework, None)
    try:
        document, constants = program.document(check.input_forms)
    except Unsaved:
        if not ways:
            raise
    else:
        given += [data.Array(describer.index_of(Slot(form))) for form in constants]
        call = data.Call(data.Program(program.framework, document), given)
        # Beside a name, it is there to show that an edit has mended what the compiler still gets wrong.
        ways.append(data.Way("its steps, compiled afresh", call, None, is_recording=bool(ways)))
    return saving(describer, ways, program.framework, is_twin=True, request=check.request)
