"""What an engine records of a traced launch."""

from gpuemu_core.model.trace import (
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
