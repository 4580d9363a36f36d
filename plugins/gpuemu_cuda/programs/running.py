"""The parent's side: it builds, waits, and says what the child's device saw."""

from __future__ import annotations

import json
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuemu_core.sdk.basics import EXIT_FAULT, EXIT_UNJUDGED, Child, Unsupported, UsageError, ending, remark
from gpuemu_core.sdk.kernels import SessionRequest
from gpuemu_cuda.programs.building import build
from gpuemu_device.archs import find_arch
from gpuemu_device.run.ledger import Ledger, append


def run(source: Path, arguments: Sequence[str], flags: str, request: SessionRequest) -> int:
    """Returns the exit status."""
    arch = find_arch(request.arch)
    try:
        words = shlex.split(flags)
    except ValueError as error:
        raise UsageError(f"cannot split the flags of --nvcc: {error}") from None
    try:
        library = build(source, words, arch)
    except Unsupported as error:
        remark(f"not checked: {error}")
        return EXIT_UNJUDGED
    ledger = Ledger(arch.name)
    settings = json.dumps([str(library), arch.name, request.timeout, ledger.path])
    command = [sys.executable, "-P", "-m", "gpuemu_cuda.programs.child", settings]
    with Child([*command, str(source.with_suffix("")), *arguments]) as child:
        status = child.process.wait()
    if status == -signal.SIGPIPE:  # its reader has had enough, which a shell reports so
        status = 128 - status
    elif status < 0:
        append(ledger.path, "finding", f"crash: the program {ending(status)}")
    return ledger.conclude(EXIT_FAULT if ledger.has("finding") else status)
