"""Code that is written for the CPU alone, as against code whose GPU branch is broken."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType, FrameType

from gpuemu_core.inputs.case import Case
from gpuemu_core.run.adapting import following_inputs
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.exceptions import is_kernels
from gpuemu_core.run.subject import Subject

_ABOUT_THE_DEVICE = re.compile(r"\bcpu\b|is_cpu|to numpy|not \S+\.is_cuda", re.IGNORECASE)
_ON_THE_CPU = "the kernel is CPU-only code, so it was checked on the cpu; on a GPU it raises {}"


def relocated(subject: Subject, case: Case, call: Call) -> Subject | None:
    """For a call that raised over a CPU tensor: the subject as the kernel's author means it to run."""
    raised = call.raised
    if (
        subject.device == "cpu"
        or raised is None
        or not _ABOUT_THE_DEVICE.search(f"{raised.text} {raised.line}")
    ):
        return None
    record = call.observation.device
    may_move = subject.options.device == "auto" and subject.adapter.name == "torch"
    if may_move and not (record.launches or record.failed_launches or record.findings or record.unchecked):
        on_cpu, ran = replace(subject, device="cpu"), set[CodeType]()
        there = call_kernel(replace(on_cpu, watch=lambda: subject.watching(_noting_code(ran))), case).raised
        has_other_code = raised.by != "check" and any(map(_asks_for_the_device, ran))
        if not has_other_code and (there is None or there.by in ("check", "limit")):
            return replace(on_cpu, notes=(_ON_THE_CPU.format(raised.text),))
    if (movable := following_inputs(subject.kernel)) is not None:
        return replace(subject, kernel=movable)
    return None


def _asks_for_the_device(code: CodeType) -> bool:
    names = set(code.co_names)
    return (
        not names.isdisjoint({"is_cuda", "is_cpu", "is_available", "get_device"})
        or {"device", "type"} <= names
        or (
            "device" in names
            and any(each in ("cpu", "cuda") for each in code.co_consts if isinstance(each, str))
        )
    )


@contextlib.contextmanager
def _noting_code(ran: set[CodeType]) -> Iterator[None]:
    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and is_kernels(frame):
            ran.add(frame.f_code)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)
