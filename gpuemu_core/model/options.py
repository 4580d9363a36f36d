"""How a campaign is run."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gpuemu_core.base import dtypes as dtype_table
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.settings import parse_value
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.layouts import canonical_layouts
from gpuemu_core.model.op import PerDtype, canonical_dtypes, per_dtype
from gpuemu_core.model.seeds import canonical_strategy, format_seed, parse_seed

DEFAULT_ARCH = "sm_90"
ENGINES = ("auto", "ttir", "ptx")
DEVICES = ("auto", "cuda", "emulated", "cpu")
MAX_ITERATIONS = 1_000_000
_SIZES = re.compile(r"(\d{1,12})(?: *\.\. *(\d{1,12})(?: *: *([1-9]\d{0,11}))?)?", re.ASCII)


@dataclass(frozen=True)
class Options:
    """Build one with `parse`, which accepts what people type and refuses the rest."""

    iterations: int = 100
    seed: int = 0
    dtypes: tuple[str, ...] | None = None
    strategy: str = "mixed,adversarial"
    layouts: tuple[str, ...] | None = None
    framework: str | None = None
    device: str = "auto"
    arch: str = DEFAULT_ARCH
    engine: str = "auto"  # how Triton is run on the emulated device
    grad: bool = False
    timeout: float = 30.0  # seconds for one call of the kernel
    atol: PerDtype = None
    rtol: PerDtype = None
    precision: str | None = None
    calibration: str | None = None
    dims: Mapping[str, str] | None = None  # each dimension's sizes, as `--dim` spells them
    constraints: tuple[str, ...] | None = None
    shapes_from: str | None = None  # a path

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """None means the default."""
        for name in given.keys() - _PARSERS.keys():
            raise unknown("option", name, _PARSERS)
        return cls(**{name: _PARSERS[name](value) for name, value in given.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        # Left out when unset: a journal is resumed only if its options are spelt the same.
        given = {
            k: v for k, v in asdict(self).items() if v or k not in ("dims", "constraints", "shapes_from")
        }
        if self.engine == Options.engine:
            del given["engine"]
        return {**given, "seed": format_seed(self.seed)}


@dataclass(frozen=True)
class Job:
    """A campaign as text, which another process can load."""

    target: str
    op: str | None = None
    options: Options = Options()
    gauges: bool = False  # Each pass says how near it is to failing, for a report.

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "options": self.options.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Job:
        return cls(data["target"], data["op"], Options.parse(data["options"]), data["gauges"])


def parse_dims(given: Any) -> dict[str, range | list[int]]:
    """From texts such as `H=64,128`, or a mapping to such sizes, a range, a list or one size."""
    texts = [f"{n}={_spelt(s)}" for n, s in given.items()] if isinstance(given, Mapping) else _listed(given)
    dims: dict[str, range | list[int]] = {}
    for text in texts:
        name, _, sizes = (part.strip() for part in str(text).partition("="))
        matches = [match for part in sizes.split(",") if (match := _SIZES.fullmatch(part.strip()))]
        if len(matches) != sizes.count(",") + 1 or (len(matches) > 1 and ".." in sizes):
            raise UsageError(f"cannot read the sizes {text!r}; write H=64,128 or H=1..4096 or H=32..4096:32")
        if name in dims:
            raise UsageError(f"the sizes of {name} are given twice; list them once, as in {name}=64,128")
        low, high, step = matches[0].groups()
        dims[name] = range(int(low), int(high) + 1, int(step or 1)) if high else [int(m[1]) for m in matches]
        if not dims[name]:
            raise UsageError(f"the range {text!r} is empty; put the smaller size first")
    return dims


def _spelt(sizes: Any) -> str:
    if isinstance(sizes, range) and sizes:
        return f"{min(sizes[0], sizes[-1])}..{max(sizes[0], sizes[-1])}" + f":{abs(sizes.step)}" * (
            abs(sizes.step) > 1
        )
    return ",".join(map(str, _listed(sizes)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _iterations(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= MAX_ITERATIONS:
        raise UsageError(f"iterations must be a whole number from 1 to {MAX_ITERATIONS:,}, not {value!r}")
    return int(value)


def _words(value: Any) -> list[Any]:
    """One, a list, or several in one string."""
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return [
        word
        for item in items
        for word in (re.split(r"[\s,]+", item) if isinstance(item, str) else [item])
        if word
    ]


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    name = {"gpu": "cuda", "emulate": "emulated", "emulator": "emulated"}.get(name, name)
    if name not in DEVICES:
        raise unknown("device", value, DEVICES)
    return name


def parse_engine(value: Any) -> str:
    name = str(value).strip().lower()
    if name not in ENGINES:
        raise unknown("engine", value, ENGINES)
    return name


def _path(value: Any) -> str | None:
    """An empty one switches a setting off."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise UsageError(f"shapes_from must be the path of a file or of a store, not {value!r}")
    return os.fspath(value) or None


def _timeout(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {value!r}")
    return float(value)


def _arch(value: Any) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{2,3})a?", str(value).strip().lower().replace(".", ""))
    if match is None:
        raise UsageError(f"unknown arch {value!r}; write it as in {DEFAULT_ARCH!r}")
    return f"sm_{match[1]}"


_PARSERS: dict[str, Any] = {
    "iterations": _iterations,
    "seed": parse_seed,
    "dtypes": lambda value: canonical_dtypes(_words(value)),
    "strategy": lambda value: canonical_strategy([str(word) for word in _words(value)]),
    "layouts": lambda value: canonical_layouts(_words(value)),
    "framework": str,
    "calibration": str,
    "shapes_from": _path,
    "dims": lambda value: {name: _spelt(sizes) for name, sizes in parse_dims(value).items()},
    "constraints": lambda value: tuple(parse_expression(each).text for each in _listed(value)),
    "device": _device,
    "arch": _arch,
    "engine": parse_engine,
    "grad": lambda value: parse_value(value, bool, "grad"),
    "timeout": _timeout,
    "atol": lambda value: per_dtype("atol", value),
    "rtol": lambda value: per_dtype("rtol", value),
    "precision": dtype_table.canonical_precision,
}
