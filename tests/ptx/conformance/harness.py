"""What a conformance kernel is. Each folder here is a suite: `cases.py` has CASES, `record.txt` a GPU's results."""

import functools
import hashlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuemu_cuda.toolchain import ptx_of
from tests.ptx.conformance.inputs import Seeded

FOLDER = Path(__file__).parent
SUITES = sorted(path.parent.name for path in FOLDER.glob("*/cases.py"))
# The C type and numpy's for each type of element. Kernels see halves as their bits.
TYPES = {
    "u8": ("unsigned char", "u1"),
    "u16": ("unsigned short", "u2"),
    "u32": ("unsigned", "u4"),
    "s32": ("int", "i4"),
    "u64": ("unsigned long long", "u8"),
    "f16": ("unsigned short", "f2"),
    "bf16": ("unsigned short", "u2"),
    "f32": ("float", "f4"),
    "f64": ("double", "f8"),
}


@dataclass(frozen=True)
class Unit:
    """One compilation. Kernels with equal units share it."""

    prelude: str = ""
    arch: str = "sm_90"
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bound:
    """A result may differ from the GPU's by the largest of these. NaN must meet NaN."""

    ulps: float = 0
    relative: float = 0
    absolute: float = 0


@dataclass(frozen=True, eq=False)
class Case:
    """The kernel `name(const in_type* in, out_type* out)`. `out` starts as zeros."""

    name: str
    body: str
    inputs: Callable[[Seeded], np.ndarray]  # its bytes are `in`
    out_count: int
    in_type: str = "u32"
    out_type: str = "u32"
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (32, 1, 1)
    shared_bytes: int = 0
    cooperative: bool = False
    unit: Unit = Unit()
    helpers: str = ""  # stands before the kernel, once however many kernels have the same
    bound: Bound | None = None  # None: bit for bit
    parts: tuple[str, ...] = ()  # names for equal slices of `out`, to say where a difference is

    @property
    def symbol(self):
        return f"case_{self.name}"

    @property
    def source(self):
        parameters = f"const {TYPES[self.in_type][0]}* in, {TYPES[self.out_type][0]}* out"
        return f'extern "C" __global__ void {self.symbol}({parameters}) {{\n{self.body}\n}}'

    def input_bytes(self):
        return np.frombuffer(self.inputs(Seeded(self.name)).tobytes(), np.uint8).copy()

    def blank_output(self):
        return np.zeros(self.out_count, TYPES[self.out_type][1])

    def fingerprint(self):
        """Changes with anything that decides what the GPU computes."""
        launch = self.grid, self.block, self.shared_bytes, self.cooperative, self.out_count
        text = repr((self.source, self.helpers, self.unit, launch))
        return hashlib.sha256(text.encode() + self.input_bytes().tobytes()).hexdigest()[:8]


@functools.cache
def cases_of(suite):
    cases = importlib.import_module(f"tests.ptx.conformance.{suite}.cases").CASES
    assert len({case.name for case in cases}) == len(cases), f"{suite} uses a name twice"
    return cases


def ptx_of_unit(suite, unit):
    cases = [case for case in cases_of(suite) if case.unit == unit]
    pieces = [unit.prelude, *dict.fromkeys(case.helpers for case in cases), *(case.source for case in cases)]
    return ptx_of("\n".join(pieces), arch=unit.arch, flags=unit.flags, name=f"{suite}.cu")
