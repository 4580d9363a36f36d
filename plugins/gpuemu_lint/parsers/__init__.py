"""Readers of compiler output: text in, values out, and Malformed for anything else."""

from gpuemu_core.sdk.basics import UsageError


class Malformed(UsageError):
    """The text is not what it should be. The caller adds the file's name."""
