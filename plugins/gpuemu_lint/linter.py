"""One run of the gate: build, measure, compare, judge and, if asked, save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.campaigns import Store
from gpuemu_lint import baseline as baselines
from gpuemu_lint import gate, packs
from gpuemu_lint.baseline import Baseline
from gpuemu_lint.cache import Cache
from gpuemu_lint.documents import require_replaceable
from gpuemu_lint.inputs import collect
from gpuemu_lint.inputs.job import Job, WrongArchitecture
from gpuemu_lint.kernels import ASSUMED_THREADS, Kernel
from gpuemu_lint.policy import Policy
from gpuemu_lint.project import Project
from gpuemu_lint.recipe import Recipe


@dataclass(frozen=True)
class Options:
    policy: Policy = field(default_factory=Policy)
    rule_files: tuple[Path, ...] = ()
    strict: bool = False
    any_toolchain: bool = False
    use_cache: bool = True


def run(
    project: Project,
    asked: Recipe,
    options: Options,
    baseline_path: Path | None,
    save_path: Path | None = None,
) -> gate.Result:
    """Saving over the baseline in use is an update: its changes are shown, and accepted."""
    files = [*project.rule_files, *options.rule_files]
    policy = project.policy + packs.policy_in(files) + options.policy
    rules = packs.gather(policy, files)
    if save_path:
        require_replaceable(save_path, "a lint baseline", baselines.KIND)
    baseline = baselines.load(baseline_path) if baseline_path else None
    is_update = bool(baseline_path and save_path and baseline_path.resolve() == save_path.resolve())

    root = baseline.root if baseline and not asked.target else Path.cwd()
    recipe = asked.over(baseline.recipe) if baseline else asked
    job = Job(recipe, Cache(Store().root / "lint" if options.use_cache else None))
    try:
        kernels = _collect_in(root, job)
    except WrongArchitecture as error:
        if baseline and not asked.arch:
            raise UsageError(f"{baseline.path} is from another architecture: {error}") from None
        raise
    notes = list(dict.fromkeys([*job.notes, *_unknowns(kernels), *_idle_rules(policy, kernels)]))
    if baseline:
        notes += _require_comparable(kernels, baseline, options, is_update)

    rows, removed = gate.compare(kernels, baseline, asked)
    judged = [gate.Row(kernel) for kernel in kernels] if is_update else rows
    findings = gate.judge(judged, rules, has_baseline=bool(baseline) and not is_update, strict=options.strict)
    if save_path and kernels:
        baselines.save(save_path, root, _pinned(job.recipe, kernels), kernels)
        notes.append(f"saved the baseline {save_path}")
    return gate.Result(
        job.recipe.target,
        rows,
        findings,
        rules,
        baseline,
        removed,
        notes,
        job.skipped,
        is_update=is_update,
        compiled=len(set(job.cache.misses)),
        cached=len(set(job.cache.hits) - set(job.cache.misses)),
    )


def _pinned(recipe: Recipe, kernels: Sequence[Kernel]) -> Recipe:
    """So that neither a new default nor a new architecture in a library changes what is checked."""
    return replace(recipe, arch=recipe.arch or tuple(baselines.by_architecture(kernels)))


def _collect_in(root: Path, job: Job) -> list[Kernel]:
    if not job.recipe.target or not root.is_dir():
        raise UsageError("the baseline does not say where its target is on this machine; name the target")
    with contextlib.chdir(root):
        return collect(job)


def _require_comparable(
    kernels: Sequence[Kernel], baseline: Baseline, options: Options, is_update: bool
) -> list[str]:
    architecture = gate.other_architectures(kernels, baseline)
    toolchain = gate.other_toolchain(kernels, baseline)
    if architecture and not is_update:
        raise UsageError(f"{architecture}; save a baseline for each")
    if toolchain and not (is_update or options.any_toolchain):
        raise UsageError(f"{toolchain}; renew it with --update, or compare anyway with --any-toolchain")
    return [difference for difference in (architecture, toolchain) if difference]


def _unknowns(kernels: Sequence[Kernel]) -> Iterator[str]:
    for kernel in kernels:
        if "spill_store_bytes" not in kernel.metrics:
            yield (
                f"cubins from CUDA {kernel.toolchain['ptxas']} do not tell spills from local arrays, "
                "so only stack_bytes shows them; lint the source for spill bytes"
            )
        if "triton" in kernel.toolchain and kernel.half_accumulators is None:
            yield f"{kernel.name} has no IR that this Triton can read, so its accumulators were not checked"
        if "occupancy" not in kernel.metrics:
            yield f"the limits of {kernel.arch} are not known, so there is no occupancy"
        if "threads" not in kernel.resources:
            yield f"kernels that state no block size are taken to have {ASSUMED_THREADS} threads (--threads)"


def _idle_rules(policy: Policy, kernels: Sequence[Kernel]) -> Iterator[str]:
    if idle := [d.id for d in policy.demands if kernels and not any(map(d.applies_to, kernels))]:
        yield f"rules that match no kernel here: {', '.join(idle)}"
