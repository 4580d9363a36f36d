"""What a framework needs to save a failed live call, and to build it again."""

from gpuemu_core.live.saved.building import Builder
from gpuemu_core.live.saved.calls import (
    Made,
    OpMade,
    Saving,
    described_call,
    described_reference,
    obstacle_in,
    saving,
    ways_to_run,
)
from gpuemu_core.live.saved.describing import Describer, Slot, number
from gpuemu_core.live.saved.names import is_defined_on_import, source_of
from gpuemu_core.live.saved.remembering import slots_at_the_call
from gpuemu_core.live.saved.tracing import traced
from gpuemu_core.model import saved as data
from gpuemu_core.plugin.saving import Describes, Inputs, Own, Unsaved
