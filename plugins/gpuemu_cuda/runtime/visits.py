"""A stretch of native code that uses the runtime: one call into an extension, or a whole program."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuemu_core.sdk.basics import KernelFault, Kind, Unsupported
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.declarations import error_code
from gpuemu_cuda.runtime.heap import Block, whole
from gpuemu_cuda.runtime.launchers import Launching
from gpuemu_cuda.runtime.undefined import require_untainted, undefined_states
from gpuemu_device.recording import Recording
from gpuemu_device.streams.clocks import Locator, Stream

_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Complaint:
    """A defect that the runtime answered with an error. It is a finding unless the code looks at that error."""

    kind: Kind
    text: str
    frames: sites.Frames
    code: int
    thread: int
    kernel: str | None = None


class Visit:
    hides_device_memory = False

    def __init__(
        self, session: Recording, launcher: Callable[[Recording, str, Stream, Locator], Launching]
    ) -> None:
        assert session.arch is not None
        self.session, self.arch, self.launcher = session, session.arch, launcher
        self.last_errors: dict[int, int] = {}  # by thread
        self.chevrons: dict[int, sites.Frames] = {}  # by thread, where the <<< >>> of its next launch are
        self.doing: tuple[str, sites.Frames] | None = None  # the call of the runtime that is under way
        self.stopped_by: BaseException | None = None
        self.sticky = 0  # the error that every call returns from then on
        self.skipped = 0  # calls since then that did nothing
        self.printed = bytearray()  # by kernels, which a GPU hands over at the next synchronisation
        self.unread: set[Block] = set()  # memory that the host sees, which kernels wrote since then
        self.afterwards: list[Callable[[], None]] = []
        self._complaints: list[Complaint] = []

    def complain(self, complaint: Complaint) -> None:
        if all(each.frames != complaint.frames for each in self._complaints):
            self._complaints.append(complaint)

    def heed(self, code: int | None = None) -> None:
        """This thread's code has asked for its last error, or for the meaning of `code`."""
        thread = threading.get_native_id()
        for complaint in list(self._complaints):
            if complaint.code == code or (code is None and complaint.thread == thread):
                self._complaints.remove(complaint)
                self.note(complaint.text)

    def note(self, text: str) -> None:
        self.session.note(sites.with_lines(text))

    def flush(self) -> None:
        if self.printed:
            text, self.printed = bytes(self.printed), bytearray()
            stdout = ctypes.c_void_p.in_dll(_libc, "stdout")
            _libc.fwrite(text, ctypes.c_size_t(1), ctypes.c_size_t(len(text)), stdout)
            _libc.fflush(stdout)

    def synchronise(self) -> None:
        """The host may now see all that the device has done."""
        self.flush()
        while self.unread:
            block = self.unread.pop()
            view = whole(block.buffer)
            if not block.span.freed and (states := undefined_states(view)) is not None:
                try:
                    require_untainted(view, states, f"{block}, which the host can read,")
                except KernelFault:
                    view.mark_written()  # the host will write it unseen, perhaps in another visit
                    raise

    def stop(self, error: BaseException) -> None:
        """No exception can pass through native code, so it is kept, and the device fails from here on."""
        if isinstance(error, KernelFault):  # an error that was ignored may be its cause
            self.report_complaints()
        self._keep(error)
        self.flush()

    def abandon(self) -> None:
        """The code has gone on for long after the device failed, and is about to be thrown out."""

    def finish(self) -> None:
        for step in self.afterwards:
            step()
        try:
            self.synchronise()
        except KernelFault as fault:
            self.stop(fault)
        self.report_complaints()

    def _keep(self, error: BaseException) -> None:
        if isinstance(error, (KernelFault, Unsupported)):
            error = self.session.found(with_lines(error))
        if self.stopped_by is None:
            self.stopped_by, self.sticky = error, error_code(_error_name(error))

    def report_complaints(self) -> None:
        complaints, self._complaints = self._complaints, []
        for each in complaints:
            text, details = each.text, dict[str, Any]()
            if each.kernel:
                text, details["kernel"] = f"{text}; the code never looked at that error", each.kernel
            if place := sites.place_of(each.frames):
                details |= {"file": place.file, "line": place.line}
            self._keep(KernelFault(each.kind, text, details))


def with_lines(error: KernelFault | Unsupported) -> KernelFault | Unsupported:
    error.args = (sites.with_lines(str(error)),)
    if isinstance(error, KernelFault):
        texts = {key: value for key, value in error.details.items() if isinstance(value, str)}
        error.details |= {key: sites.with_lines(value) for key, value in texts.items()}
    return error


def _error_name(error: BaseException) -> str:
    """The error that a GPU gives for the like."""
    if not isinstance(error, KernelFault):
        return "cudaErrorNotSupported"
    if error.kind == "crash" and "misaligned" in str(error):
        return "cudaErrorMisalignedAddress"
    if error.kind == "crash" and "assertion" in str(error).lower():
        return "cudaErrorAssert"
    names = {"out_of_bounds": "cudaErrorIllegalAddress", "timeout": "cudaErrorLaunchTimeout"}
    return names.get(error.kind, "cudaErrorLaunchFailure")
