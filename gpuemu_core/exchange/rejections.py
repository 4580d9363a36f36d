"""What a program's `rejected.txt` says: that it declined the case, or that the case broke it."""

from __future__ import annotations

import re

from gpuemu_core.base.errors import KernelFault
from gpuemu_core.model.observation import DeviceRecord, Observation

_MAX_REASON = 300
# A text shows neither who raised nor when, so the words of drivers, libraries and shells are listed.
_ERROR_CODE = (
    r"(?-i:\b(cuda|hip)Error[A-Z]\w*|\b(CUDA|HIP|VK|HSA_STATUS)_ERROR_\w+|\bCU[A-Z]+_STATUS_(?!SUCCESS)\w+)"
)
_FAULT = re.compile(
    r"illegal (memory|address|instruction)|misaligned address|device[- ]side assert|thread: \[.*assertion|"
    r"launch (fail|timed out|error)|failed to launch|invalid configuration argument|too many resources requested|"
    r"invalid device (function|pointer)|uncorrectable|hardware stack error|invalid program counter|"
    r"memory access fault|device (is |was )?lost|\bXid\b|\bCL_(OUT_OF_RESOURCES|INVALID_WORK)|"
    r"seg(mentation)? ?(fault|violation)|bus error|access violation|core dumped|floating point exception|"
    r"\bSIG(SEGV|BUS|ILL|ABRT|FPE|KILL|TRAP)\b|\bsignal:? \d|exit(ed with)? (code|status):? (13[2-9]|-\d\d?)\b|"
    r"Sanitizer: |=== (error|invalid|uninitialized|barrier error)(?! summary: 0)|invalid __(global|shared|local)__|"
    r"race reported|(error|racecheck) summary: [1-9]",
    re.IGNORECASE,
)
_MACHINE = re.compile(
    r"out.of.memory|ErrorMemoryAllocation|ALLOC_FAILED|no.?(cuda.capable )?device\b|insufficient.?driver|"
    r"driver version is insufficient|no.?kernel.?image",
    re.IGNORECASE,
)
_STATED_LIMIT = re.compile(r"(?-i:NotSupported|NOT_SUPPORTED)|error\W+operation not supported", re.IGNORECASE)
_REPORTED = re.compile(
    rf"{_ERROR_CODE}|\b(cuda|hip|gpu)( runtime| driver| kernel)? ?(error|failure)|gpu_?(assert|errchk)|"
    r"(?-i:\b(cu|cuda|hip|cublas|cudnn)[A-Z]\w+|\b(CUDA|HIP|CU)_(CHECK|CALL|TRY)).*\b(fail|returned|error|invalid)|"
    r"(kernel|launch) (failed|returned)",
    re.IGNORECASE,
)
# A program may use these to say what it takes, as in "misaligned rows are not supported".
_LOOSELY = re.compile(r"misaligned|invalid configuration|\baborted\b", re.IGNORECASE)
_ON_PURPOSE = re.compile(r"support|must|require|need|only|expect|would", re.IGNORECASE)


def observed(text: str) -> Observation:
    lines = [" ".join(line.split()) for line in text.splitlines()]
    for line in filter(_is_crash, lines):
        return Observation(error=KernelFault("crash", f"the program reported: {line[:_MAX_REASON]}"))
    for line in filter(_MACHINE.search, lines):
        return Observation(
            device=DeviceRecord(unchecked=[f"its machine could not run it: {line[:_MAX_REASON]}"])
        )
    return Observation(refusal=" ".join(text.split())[:_MAX_REASON] or "the program gave no reason")


def _is_crash(line: str) -> bool:
    if _FAULT.search(line):
        return True
    if _MACHINE.search(line) or _STATED_LIMIT.search(line):
        return False
    return bool(_REPORTED.search(line) or (_LOOSELY.search(line) and not _ON_PURPOSE.search(line)))
