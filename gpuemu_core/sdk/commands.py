"""What a plugin's command needs. It loads the command-line library."""

from gpuemu_core.base.terminal import Json, OpName, aligned, emit, given_fields
