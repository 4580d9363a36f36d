"""The baseline file: one figure a line, in a fixed order, and nothing that an unrelated edit changes."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import read_text
from gpuemu_lint.architectures import chip, parse_arch
from gpuemu_lint.documents import require_format, write_json
from gpuemu_lint.kernels import COUNTS, METRICS, Kernel, Metrics
from gpuemu_lint.recipe import Recipe

FORMAT = 1
KIND = "gpuemu lint baseline"
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Figures:
    """One architecture's part of a baseline."""

    toolchain: Mapping[str, str]
    kernels: Mapping[str, Metrics]


@dataclass(frozen=True)
class Baseline:
    path: Path
    root: Path  # the folder that the recipe's relative paths start from
    recipe: Recipe
    architectures: Mapping[str, Figures]


def toolchain_of(kernels: Sequence[Kernel]) -> dict[str, str]:
    """A library can hold code from several releases of a tool."""
    names = sorted({name for kernel in kernels for name in kernel.toolchain})
    return {n: " and ".join(sorted({k.toolchain[n] for k in kernels if n in k.toolchain})) for n in names}


def by_architecture(kernels: Sequence[Kernel]) -> dict[str, list[Kernel]]:
    architectures = sorted({kernel.arch for kernel in kernels}, key=lambda arch: (len(arch), arch))
    return {arch: [kernel for kernel in kernels if kernel.arch == arch] for arch in architectures}


def save(path: Path, root: Path, recipe: Recipe, kernels: Sequence[Kernel]) -> None:
    grouped = by_architecture(kernels)
    document = {
        "format": FORMAT,
        "kind": KIND,
        "root": Path(os.path.relpath(root.resolve(), path.resolve().parent)).as_posix(),
        "recipe": replace(recipe, target=_portable(recipe.target, root)).given(),
        "architectures": {
            arch: {
                "toolchain": toolchain_of(group),
                "kernels": {
                    k.key: _without_zero_counts(k.metrics) for k in sorted(group, key=lambda k: k.key)
                },
            }
            for arch, group in grouped.items()
        },
    }
    write_json(path, document)


def load(path: Path) -> Baseline:
    if not path.exists():
        raise UsageError(f"there is no baseline {path}; make it with --save-baseline")
    text = read_text(path, MAX_BYTES)
    if "\n<<<<<<< " in f"\n{text}":
        raise UsageError(f"{path} has an unresolved merge conflict; keep either side, then use --update")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a lint baseline, or is truncated: {error}") from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise UsageError(f"{path} is not a lint baseline; make one with --save-baseline")
    try:
        require_format(document.get("format"), FORMAT)
        architectures = _field(document, "architectures", dict)
        return Baseline(
            path,
            (path.resolve().parent / _field(document, "root", str)).resolve(),
            Recipe.from_json(_field(document, "recipe", dict)),
            {chip(parse_arch(arch)): _figures(_field(architectures, arch, dict)) for arch in architectures},
        )
    except ValueError as error:
        raise UsageError(f"cannot use {path}: {error}") from None


def _portable(target: str, root: Path) -> str:
    return os.path.relpath(target, root) if os.path.isabs(target) else target


def _without_zero_counts(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value or name not in COUNTS}


def _field(table: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(table.get(name), kind):
        raise UsageError(f"{name!r} is missing or is not {'an object' if kind is dict else 'text'}")
    return table[name]


def _figures(section: Mapping[str, Any]) -> Figures:
    toolchain, kernels = _field(section, "toolchain", dict), _field(section, "kernels", dict)
    return Figures(
        {tool: _field(toolchain, tool, str) for tool in toolchain},
        {key: _metrics(key, _field(kernels, key, dict)) for key in kernels},
    )


def _metrics(key: str, stored: Mapping[str, Any]) -> Metrics:
    for name, value in stored.items():
        if name not in METRICS:
            raise unknown("metric", name, METRICS)
        if type(value) not in (int, float) or not 0 <= value < math.inf or value > 2**53:
            raise UsageError(f"{name} of {key} is {value!r}, which is not a count")
    for name in ("registers", "sass.instructions"):
        if name not in stored:
            raise UsageError(f"{key} has no {name}")
    zeros = {name: 0 for name in COUNTS if f"{name.partition('.')[0]}.instructions" in stored}
    return {name: stored.get(name, 0) for name in METRICS if name in stored or name in zeros}
