"""What one call of a kernel did. Every source of cases hands this to the judge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpuemu_core.base.errors import KernelFault
from gpuemu_core.model.coverage import Coverage


@dataclass(frozen=True)
class Narrowing:
    """A step that computes with less precision than float32.

    The last cast before a store is not one, unless a later step reads that memory back.
    """

    role: Literal[
        "dot_operand",  # a computed value is narrowed and only feeds dots; dtype "tf32" for a tf32 dot
        "intermediate",  # any other narrow cast or inexact arithmetic whose result is used again
        "accumulator",  # a narrow sum: carried through a loop, reduced, scanned, a dot's, or an atomic add
        "approximation",  # an instruction such as tanh.approx; dtype names a format of like accuracy
        "framework",  # an op of the framework, outside any engine, that rounds to a narrow dtype
    ]
    dtype: str
    file: str = ""
    line: int = 0
    tree: bool = False  # a sum across one block, whose error hardly grows
    looped: bool = False  # a sum that a loop carries
    demoted: bool = False  # a sum whose terms were float32, and are narrowed only to be summed


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]
    constants: Mapping[str, int] = field(default_factory=dict)  # integer constexprs, such as block sizes
    config: str | None = None  # the autotune config that was used, as text
    configs: int = 1  # how many the autotuner could choose from
    is_generated: bool = False  # torch.compile wrote the kernel


@dataclass(frozen=True)
class EngineRun:
    """One engine ran one launch, of a language that has several."""

    kernel: str
    engine: str


@dataclass(frozen=True)
class DeviceRecord:
    """What the device saw, whatever the kernel's own code then did with an exception."""

    launches: Sequence[Launch] = ()  # without autotune's trials
    narrowings: Sequence[Narrowing] | None = None  # None if some arithmetic could not be seen
    findings: Sequence[KernelFault] = ()
    # Why some code did not run as it would on a GPU: the emulator cannot run it, or a compiler gave up.
    unchecked: Sequence[str] = ()
    # Why a launch raised before it ran, for each kernel that was not launched afterwards either.
    failed_launches: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()  # doubtful code that is harmless on hardware
    replayable: bool = True  # False if no launch can be run again in float64
    only_ran_eagerly: bool = False  # it called a compiled function, yet no compiled code or kernel ran
    engine_runs: Sequence[EngineRun] = ()
    coverage: Coverage = field(default_factory=Coverage)  # empty unless it was asked for
    provisos: Sequence[str] = ()  # why code that ran here would not run on a GPU as it stands


@dataclass(frozen=True)
class Effects:
    """What a call did to memory other than its results, by the names of the op."""

    overrun: Sequence[str] = ()  # arguments with a write beside or between their elements
    changed: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # how many elements, of how many
    aliased: Sequence[tuple[str, str]] = ()  # an output, and an argument whose memory it shares
    overwritten: Sequence[str] = ()  # outputs of the call before, which its caller still held


@dataclass(frozen=True)
class Observation:
    """What one call of a kernel gave, in numpy."""

    outputs: Sequence[np.ndarray] = ()
    upstream: Sequence[np.ndarray | None] = ()
    gradients: Mapping[str, np.ndarray | None] = field(default_factory=dict)
    # For an input that was also passed as these others, whose gradients its own then includes.
    tied: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    device: DeviceRecord = DeviceRecord()
    effects: Effects = Effects()
    error: KernelFault | None = None  # what ended the call, if it was no refusal
    refusal: str | None = None  # the kernel's words, if it declined the case on purpose
    skipped: Sequence[np.ndarray] = ()  # under a sample: for each output, the elements that were not computed
    framework_precision: str | None = None
    replay: Observation | None = None  # the same call with the kernel's own IR run in float64
    loop_sums: Observation | None = None  # that again, with only the narrow sums that loops carry rounded
