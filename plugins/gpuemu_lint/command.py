"""`gpuemu lint`. Every command loads this module, so the work is imported only when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.commands import Json, OpName, emit
from gpuemu_lint.documents import require_replaceable, write_json

if TYPE_CHECKING:
    from gpuemu_lint.project import Project

Texts = list[str] | None


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def lint(
    target: Annotated[
        str,
        typer.Argument(
            help="file.py:function, module:function, a kernel's name, a script, a .ptx, .cu or .cubin file, "
            "a fat binary or a Triton cache folder. Left out: every baseline of the project.",
            show_default=False,
        ),
    ] = "",
    arch: Annotated[Texts, _option("--arch", "ARCH", "Such as sm_80 or sm_90. May be repeated.")] = None,
    baseline: Annotated[Path | None, _option("--baseline", "FILE", "Compare with this baseline.")] = None,
    save_baseline: Annotated[Path | None, _option("--save-baseline", "FILE", "Write a baseline.")] = None,
    update: Annotated[
        bool, _option("--update", None, "Accept the changes and rewrite the baseline.")
    ] = False,
    any_toolchain: Annotated[bool, _option("--any-toolchain", None, "Compare across toolchains.")] = False,
    most: Annotated[Texts, _option("--max", "METRIC=N", "Fail above this limit.")] = None,
    least: Annotated[Texts, _option("--min", "METRIC=N", "Fail below this limit.")] = None,
    drift: Annotated[Texts, _option("--drift", "METRIC=N", "Allowed worsening: 8, 10% or off.")] = None,
    rules: Annotated[list[Path] | None, _option("--rules", "FILE", "A rule pack: .toml or .py.")] = None,
    strict: Annotated[bool, _option("--strict", None, "Fail on warnings too.")] = False,
    kernel: Annotated[Texts, _option("--kernel", "GLOB", "Only kernels with this name.")] = None,
    op: OpName = None,
    dtype: Annotated[Texts, _option("--dtype", "D", "Call a Python target with this dtype.")] = None,
    dim: Annotated[Texts, _option("--dim", "NAME=N", "Call a Python target with this size.")] = None,
    grad: Annotated[bool, _option("--grad", None, "Include the backward pass's kernels.")] = False,
    nvcc_flags: Annotated[str, _option("--nvcc-flags", "TEXT", "For a .cu file, such as '-Isrc'.")] = "",
    threads: Annotated[int, _option("--threads", "N", "Block size of kernels that state none.")] = 0,
    verbose: Annotated[bool, _option("--verbose", None, "Show every metric.")] = False,
    as_json: Json = False,
    sarif: Annotated[Path | None, _option("--sarif", "FILE", "Also write the findings as SARIF.")] = None,
    no_cache: Annotated[bool, _option("--no-cache", None, "Compile and measure everything again.")] = False,
) -> None:
    """Gate registers, spills, occupancy and instructions of compiled kernels. Needs no GPU."""
    from gpuemu_lint import gate, linter
    from gpuemu_lint.outputs import data, text
    from gpuemu_lint.outputs.sarif import document as sarif_document
    from gpuemu_lint.policy import parse_assignments
    from gpuemu_lint.project import find_project
    from gpuemu_lint.recipe import Recipe

    if sarif:
        require_replaceable(sarif, "a SARIF log", "2.1.0")
    project = find_project(Path.cwd())
    recipe = Recipe(
        target=target.strip(),
        arch=_listed(arch),
        kernels=tuple(kernel or ()),
        threads=threads,
        nvcc_flags=nvcc_flags,
        op=op or "",
        dtypes=_listed(dtype),
        dims=_listed(dim),
        grad=grad,
    )
    policy = parse_assignments({"max": _listed(most), "min": _listed(least), "drift": _listed(drift)})
    options = linter.Options(policy, tuple(rules or ()), strict, any_toolchain, use_cache=not no_cache)
    results = [
        linter.run(project, recipe, options, compared, saved)
        for compared, saved in _baseline_paths(project, target, baseline, save_baseline, update)
    ]
    if sarif:
        write_json(sarif, sarif_document(results, project.root))
    report = "\n\n".join(text.render(result, every_metric=verbose) for result in results)
    emit(report, data.document(results), as_json)
    raise typer.Exit(gate.EXIT_STATUS[gate.overall(results)])


def _listed(values: Texts) -> tuple[str, ...]:
    return tuple(part.strip() for value in values or () for part in value.split(",") if part.strip())


def _baseline_paths(
    project: Project, target: str, baseline: Path | None, save: Path | None, update: bool
) -> Sequence[tuple[Path | None, Path | None]]:
    """For each run, the baseline to compare with and the one to write."""
    if update and (save or (target and not baseline)):
        raise UsageError("--update rewrites the file that --baseline names; to make one, use --save-baseline")
    if target or baseline:
        return [(baseline, baseline if update else save)]
    if save or not (paths := project.baselines()):
        raise UsageError("name a target to lint, or save a baseline in lint-baselines/ to check them all")
    return [(path, path if update else None) for path in paths]
