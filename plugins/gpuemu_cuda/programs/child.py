"""The process in which a program runs. It ends by C's `exit`, with Python still there for the destructors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import resource
import signal
import sys
import threading
import traceback
from typing import NoReturn

from gpuemu_core.sdk.basics import (
    EXIT_FAULT,
    EXIT_UNJUDGED,
    EXIT_USAGE,
    KernelFault,
    Unsupported,
    UsageError,
    one_line,
    remark,
)
from gpuemu_core.sdk.kernels import SessionRequest
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import HEAP, PENDING, Call, visiting
from gpuemu_cuda.runtime.exports import exports
from gpuemu_cuda.runtime.launchers import PlainLauncher
from gpuemu_cuda.runtime.visits import Visit
from gpuemu_device.archs import find_arch
from gpuemu_device.recording import Recording
from gpuemu_device.run import ledger

GRACE_SECONDS = 5.0  # for a program to say its piece about a fault that a GPU would also have told it of
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class ProgramVisit(Visit):
    hides_device_memory = True

    def stop(self, error: BaseException) -> None:
        told = self.stopped_by is None and isinstance(error, KernelFault) and error.kind == "crash"
        if isinstance(error, UsageError):
            remark(error)
        elif not isinstance(error, (KernelFault, Unsupported)):
            traceback.print_exception(error)
            error = Unsupported(f"gpuemu itself failed: {one_line(error)}")
        super().stop(error)
        if not told:
            self.abandon()
        timer = threading.Timer(GRACE_SECONDS, self.abandon)
        timer.daemon = True
        timer.start()

    def abandon(self) -> NoReturn:
        self.report_complaints()
        _libc.fflush(None)
        statuses = {KernelFault: EXIT_FAULT, UsageError: EXIT_USAGE}
        os._exit(
            next(
                (code for kind, code in statuses.items() if isinstance(self.stopped_by, kind)), EXIT_UNJUDGED
            )
        )


@exports("gpuemuCrashed", after_fault="works")
def crashed(call: Call, number: int, address: int) -> None:
    """The shim's handler for signals calls this."""
    name = signal.Signals(number).name
    function, frames = call.visit.doing or (call.name, call.frames)
    who = f"{'the host code' if function == call.name else function} at {sites.mark(frames)}"
    text = f"{who} was killed by {name}"
    if number in (signal.SIGSEGV, signal.SIGBUS):
        block = HEAP.around(address)
        if block is None:
            text += f" at address {address:#x}"
        else:
            text = f"{who} touches byte {address - block.buffer.address} of {block}"
            text += "" if block.span.freed else ", which only the device can; copy it with cudaMemcpy"
    call.visit.stop(KernelFault("crash", text))
    call.visit.abandon()


def main(settings: str, *arguments: str) -> NoReturn:
    library, arch, timeout, ledger_path = json.loads(settings)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):  # which Python has taken over
        signal.signal(number, signal.SIG_DFL)
    session = Recording(SessionRequest(arch=arch, timeout=timeout, spans="program"), find_arch(arch))
    session.tell = functools.partial(ledger.append, ledger_path)
    visit = contextlib.ExitStack()
    visit.enter_context(visiting(ProgramVisit(session, PlainLauncher)))
    # Registered before any of the program's, so it runs after them.
    at_exit = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: visit.close())
    _libc.__cxa_atexit(at_exit, None, None)
    program = ctypes.CDLL(library)
    PENDING.attach(program)
    program.gpuemu_report_crashes()
    argv = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
    _libc.exit(program.main(len(arguments), argv, ctypes.c_void_p.in_dll(_libc, "environ")))
    raise AssertionError("exit returned")


if __name__ == "__main__":
    main(*sys.argv[1:])
