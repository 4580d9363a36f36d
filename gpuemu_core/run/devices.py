"""Code that is written for the CPU alone, as against code whose GPU branch is broken."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from gpuemu_core.inputs.case import Case
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.exceptions import is_kernels, is_tritons
from gpuemu_core.run.subject import Subject

_ABOUT_THE_DEVICE = re.compile(r"\bcpu\b|is_cpu|to numpy|not \S+\.is_cuda", re.IGNORECASE)
_ON_THE_CPU = "the kernel is CPU-only code, so it was checked on the cpu; on a GPU it raises {}"


def relocated(subject: Subject, case: Case, call: Call) -> Subject | None:
    """For a call that raised over a CPU tensor: the subject as the kernel's author means it to run."""
    raised, record = call.raised, call.observation.device
    if raised is not None and raised.in_triton and subject.moved_from:
        # It is not CPU-only on every case.
        options = replace(subject.options, device=subject.moved_from)
        return replace(subject, device=subject.moved_from, options=options, moved_from=None, notes=())
    if (
        subject.device == "cpu"
        or raised is None
        or not _ABOUT_THE_DEVICE.search(f"{raised.text} {raised.line}")
    ):
        return None
    if _may_move(subject) and not (
        record.launches or record.failed_launches or record.findings or record.unchecked
    ):
        on_cpu = _on_the_cpu(subject, _ON_THE_CPU.format(raised.text))
        there, ran = _traced(on_cpu, case)
        is_the_same_code = raised.place in ran.places and not ran.asks_for_the_device
        works = there.raised is None or there.raised.by in ("check", "limit")
        if works and not ran.triton and (is_the_same_code or raised.by == "check"):
            return on_cpu
    return None


def _may_move(subject: Subject) -> bool:
    return subject.options.device == "auto" and subject.adapter.name == "torch"


def _on_the_cpu(subject: Subject, note: str) -> Subject:
    return replace(subject, device="cpu", moved_from=subject.device, notes=(note,))


@dataclass
class _Ran:
    code: set[CodeType] = field(default_factory=set)  # the kernel's own
    places: set[str] = field(default_factory=set)  # its lines
    triton: bool = False

    @property
    def asks_for_the_device(self) -> bool:
        return any(map(_asks_for_the_device, self.code))


def _traced(subject: Subject, case: Case) -> tuple[Call, _Ran]:
    ran = _Ran()
    return call_kernel(replace(subject, watch=lambda: subject.watching(_noting(ran))), case), ran


def _asks_for_the_device(code: CodeType) -> bool:
    names = set(code.co_names)
    if names & {"autocast", "synchronize"}:  # These take the device, and do the same on either.
        return False
    return (
        not names.isdisjoint({"is_cuda", "is_cpu", "is_available", "get_device"})
        or {"device", "type"} <= names
        or (
            "device" in names
            and any(each.startswith(("cpu", "cuda")) for each in code.co_consts if isinstance(each, str))
        )
    )


@contextlib.contextmanager
def _noting(ran: _Ran) -> Iterator[None]:
    def note(frame: FrameType, event: str, argument: object) -> Any:
        ran.triton |= frame.f_code.co_name == "run" and is_tritons(frame)
        if not is_kernels(frame):
            return None
        ran.code.add(frame.f_code)
        ran.places.add(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)
