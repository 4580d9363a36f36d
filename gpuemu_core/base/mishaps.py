"""How a command ends when gpuemu itself fails. It imports no dependency, since one may be what is broken."""

from __future__ import annotations

import contextlib
import traceback

from gpuemu_core.base.errors import EXIT_BROKEN_PIPE, EXIT_UNJUDGED, one_line
from gpuemu_core.base.text import remark, show


def status_after(error: BaseException) -> int:
    """Python would exit with 1, which here says that a kernel is wrong."""
    if isinstance(error, BrokenPipeError):
        return EXIT_BROKEN_PIPE
    with contextlib.suppress(OSError):  # The error may be that nothing can be written.
        show("".join(traceback.format_exception(error)).rstrip(), on_stderr=True)
        remark(f"internal error, which says nothing about any kernel: {one_line(error)}")
    return EXIT_UNJUDGED
