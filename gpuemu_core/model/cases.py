"""What became of one case, and what was tested."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import msgspec

from gpuemu_core.base.errors import Kind
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.seeds import format_seed, parse_seed
from gpuemu_core.model.steps import Allowance
from gpuemu_core.model.verdict import Verdict, jsonable

EXTERNAL = "external"  # the device and framework of a kernel that another program ran
_PASSING = ("coverage", "left")
_INDENT = "\n     "
_HISTORIES = {
    "primed": "after two calls with other values",
    "cold": "as a first call, with autotune's trials",
}


@dataclass(frozen=True)
class CaseResult:
    seed: int
    status: Literal["pass", "fail", "inconclusive", "rejected"]
    verdict: Verdict
    dtype: str
    shapes: Mapping[str, tuple[int, ...]]
    sizes: Mapping[str, int] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)  # only those that are not contiguous
    history: str = "single"
    launched: Mapping[str, int] = field(default_factory=dict)
    configs: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # kernel: its config, of how many
    engines: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # kernel: its launches on each
    aimed_at: str | None = None  # the line or the number, if the case was steered
    stored: str | None = None  # the snapshot's path
    replay: str | None = None  # the command that replays it
    # These two are here only on their way to the driver.
    coverage: Coverage | None = field(default=None, compare=False)
    left: Allowance | None = field(default=None, compare=False)

    @property
    def kind(self) -> Kind | None:
        return self.verdict.kind

    @property
    def is_judged(self) -> bool:
        return self.status in ("pass", "fail")

    @property
    def message(self) -> str:
        return self.verdict.message

    @property
    def reason(self) -> str:
        """What like messages share: the line that raised, or else the words without their numbers."""
        raised_at = re.search(r"(`[^`]*` )?\(\S+:\d+\)$", self.message)
        return raised_at[0] if raised_at else re.sub(r"\d+", "", self.message)

    @property
    def raised_at(self) -> str | None:
        """The file and line of the exception that ended the call."""
        places = re.findall(r"\((\S+:\d+)\)(?=$|;| \()", self.message)
        return places[-1] if places else None

    @property
    def config(self) -> str | None:
        return "; ".join(text for text, _ in self.configs.values()) or None

    @property
    def arguments(self) -> str:
        parts = [f"dtype={self.dtype}"]
        for name, shape in self.shapes.items():
            layout = f"({self.layouts[name]})" if name in self.layouts else ""
            parts.append(f"{name}=[{','.join(map(str, shape))}]{layout}")
        parts += [f"{name}={value!r}" for name, value in self.scalars.items()]
        parts += [f"upstream={layout}" for name, layout in self.layouts.items() if name not in self.shapes]
        if families := sorted(set(self.values.values()) - {"gaussian"}):
            parts.append(f"values={','.join(families)}")
        return " ".join(parts)

    def alone(self) -> CaseResult:
        """Without what only the driver needs."""
        return replace(self, coverage=None, left=None)

    def __str__(self) -> str:
        head = f"{self.status.upper()} seed={format_seed(self.seed)} {self.arguments}"
        lines = [self.verdict.headline, "; ".join(self.verdict.diagnosis)]
        lines += [f"autotune config: {self.config}"] if self.config else []
        if self.history == "primed" or (self.history == "cold" and self.configs):
            lines.append(_HISTORIES[self.history])
        lines += [f"found by aiming at {self.aimed_at}"] if self.aimed_at and self.status == "fail" else []
        lines += [f"replay with: {self.replay}"] if self.replay else []
        return _INDENT.join([head, *filter(None, lines)])

    def to_json(self) -> dict[str, Any]:
        spelt = {"seed": format_seed(self.seed), "verdict": self.verdict.to_json()}
        derived = {"kind": self.kind, "message": self.message, "config": self.config}
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        passing = {name: msgspec.to_builtins(value) for name in _PASSING if (value := own.pop(name))}
        return dict(jsonable(own | spelt | derived)) | passing

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> CaseResult:
        known = {f.name: data[f.name] for f in fields(cls) if f.name in data}
        known["seed"], known["verdict"] = parse_seed(data["seed"]), Verdict.from_json(data["verdict"])
        for name in ("shapes", "configs"):
            known[name] = {key: tuple(value) for key, value in data.get(name, {}).items()}
        known["coverage"] = msgspec.convert(data.get("coverage"), Coverage | None)
        known["left"] = msgspec.convert(data.get("left"), Allowance | None)
        return cls(**known)


@dataclass(frozen=True)
class Header:
    """What was tested, and where."""

    kernel: str
    op: str
    signature: str
    framework: str
    device: str  # cuda, emulated or cpu
    device_name: str  # the GPU's model, the emulated architecture, or the CPU's
    options: Mapping[str, Any]
    target: str | None = None  # how to load the kernel again, if it can be
    op_target: str | None = None
    source_hash: str | None = None  # SHA-256 of the kernel's file
    versions: Mapping[str, str] = field(default_factory=dict)
    dtypes: Sequence[str] = ()  # each of these gets judged cases, unless the kernel refuses it
    asked: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # what must be judged; see scope.py
    ranks: Sequence[int] = ()  # how many leading axes a built-in's cases may have, the usual number first
    refused_ranks: Sequence[int] = ()  # of the first input
    # What the first call left out. A wrapper that has fallen back once may never try its kernel again.
    unchecked: Sequence[str] = ()
    never_ran: Sequence[str] = ()
    recorded: Sequence[Mapping[str, Any]] = ()  # the cases that `shapes_from` adds, as RecordedCase has them

    @property
    def place(self) -> str:
        return "cpu" if self.device == "cpu" else f"{self.device} {self.device_name}"

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Header:
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    def to_json(self) -> dict[str, Any]:
        return dict(jsonable(vars(self)))
