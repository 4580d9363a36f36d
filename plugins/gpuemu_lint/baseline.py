"""The baseline file: one figure a line, in a fixed order, and nothing that an unrelated edit changes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from gpuemu_core.sdk.basics import UsageError, located, parse_document, read_json, unknown
from gpuemu_lint.architectures import chip, parse_arch
from gpuemu_lint.documents import write_json
from gpuemu_lint.kernels import COUNTS, METRICS, Kernel, Metrics
from gpuemu_lint.recipe import Recipe

FORMAT = 1
KIND = "gpuemu lint baseline"
MAX_BYTES = 64 << 20
_RANGE = Meta(ge=0, le=2**53)
_Figure = Annotated[Annotated[int, _RANGE] | Annotated[float, _RANGE], Meta(description="a count")]


def _metrics(stored: object) -> object:
    if not isinstance(stored, dict):
        return stored
    for name in stored.keys() - set(METRICS):
        raise unknown("metric", name, METRICS)
    for name in {"registers", "sass.instructions"} - stored.keys():
        raise UsageError(f"{name} is missing")
    zeros = {name for name in COUNTS if f"{name.partition('.')[0]}.instructions" in stored}
    return {name: stored.get(name, 0) for name in METRICS if name in stored or name in zeros}


@dataclass(frozen=True)
class Figures:
    """One architecture's part of a baseline."""

    toolchain: Mapping[str, str]
    kernels: Mapping[str, Annotated[Mapping[str, _Figure], _metrics]]


@dataclass(frozen=True)
class _Document:
    kind: str
    root: Annotated[str, Meta(pattern=r"\A[^\0]*\Z", description="a path")]
    recipe: Recipe
    architectures: Mapping[str, Figures]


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
    data = read_json(path, MAX_BYTES)
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise UsageError(f"{path} is not a lint baseline; make one with --save-baseline")
    document = parse_document(_Document, data, path, FORMAT)
    with located(path):
        architectures = {chip(parse_arch(arch)): part for arch, part in document.architectures.items()}
    return Baseline(path, (path.resolve().parent / document.root).resolve(), document.recipe, architectures)


def _portable(target: str, root: Path) -> str:
    return os.path.relpath(target, root) if os.path.isabs(target) else target


def _without_zero_counts(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value or name not in COUNTS}
