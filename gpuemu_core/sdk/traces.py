"""What an engine records of a traced launch."""

from gpuemu_core.model.trace import (
    MOST_INPUT_LANES,
    NONE,
    Access,
    Accesses,
    Action,
    Index,
    Input,
    Instruction,
    Log,
    Memory,
    Place,
    PlainLog,
    Role,
    Step,
    Tensor,
    Trace,
    Work,
)
