"""A rare fault: its kernel, the right twin that its fix makes, and a case that tells them apart."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gpuemu
from gpuemu_core.base.files import write_atomically

HERE = Path(__file__).parent
HALVES = {"tuning": "tuning", "held-out": "held_out"}  # and their folders
_MENDED = HERE.parents[1] / ".gpuemu" / "mended"
_SHUFFLE_SEED = 17

WIDTH = "A model's width"
TUNED = "A tuned table or fast path"
CONJUNCTION = "Several sizes at once"
REMAINDER = "A remainder"
TRIPS = "A trip count"
GRID = "Split-K or a persistent grid"
AXIS = "A further axis"
ALIGNMENT = "A dtype with an alignment"
SCALAR = "A scalar's value"
VALUES = "A threshold of values"
OVERFLOW = "Overflow at a multiple of a scalar"
UNMARKED = "No telling constant"


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    op: gpuemu.Op | str
    summary: str
    fix: tuple[str, str]  # text that occurs once in its source, and what makes it right
    witness: Mapping[str, Any]  # arguments of `gpuemu.Case`
    half: str = ""

    @property
    def source(self) -> Path:
        """The file that holds the fault."""
        module = HERE / HALVES[self.half] / f"{self.name}.py"
        return module.with_suffix(".cu") if module.with_suffix(".cu").exists() else module

    def faulty(self) -> Callable[..., Any]:
        return importlib.import_module(f"{__package__}.{HALVES[self.half]}.{self.name}").kernel

    def right(self) -> Callable[..., Any]:
        name = f"mended_{self.name}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, _mended(self.half) / f"{self.name}.py")
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return sys.modules[name].kernel

    def mended_text(self) -> str:
        text, (old, new) = self.source.read_text(), self.fix
        if text.count(old) != 1:
            raise ValueError(f"the fix of {self.name} fits {text.count(old)} places in {self.source}")
        return text.replace(old, new)


@functools.cache
def load(half: str) -> dict[str, Fault]:
    listed = importlib.import_module(f"{__package__}.{HALVES[half]}").FAULTS
    return {fault.name: replace(fault, half=half) for fault in listed}


def held_out(strata: Iterable[Iterable[str]]) -> set[str]:
    """The names to set aside: half of each stratum, by a seeded shuffle."""
    chosen = set()
    for names in strata:
        order = sorted(names, key=lambda name: hashlib.sha256(f"{_SHUFFLE_SEED} {name}".encode()).digest())
        chosen.update(order[: len(order) // 2])
    return chosen


@functools.cache
def _mended(half: str) -> Path:
    """A copy of the half with every fix made. Neither twin then holds a trace of the other."""
    faults = load(half).values()
    texts = {f"{fault.name}.py": fault.source.with_suffix(".py").read_text() for fault in faults}
    texts |= {fault.source.name: fault.mended_text() for fault in faults}
    folder = _MENDED / hashlib.sha256(repr(texts).encode()).hexdigest()[:12]
    for name, text in texts.items():
        if not (folder / name).exists():
            write_atomically(folder / name, text)
    return folder
