"""What a framework needs to save a failed live call, and to build it again."""

from gpuemu_core.live.saved.calls import Made, OpMade, Saving, saving, ways_of
from gpuemu_core.live.saved.describing import Describer, Slot, number
from gpuemu_core.live.saved.names import source_of
from gpuemu_core.live.saved.tracing import traced
from gpuemu_core.model import saved as data
from gpuemu_core.plugin.saving import Describes, Inputs, Own, Unsaved
