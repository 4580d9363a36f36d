"""From a target of any kind to its kernels."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, os_errors, unknown
from gpuemu_lint.inputs import binaries, sources, triton_builds
from gpuemu_lint.inputs.job import Job
from gpuemu_lint.kernels import Kernel, is_named, split_key
from gpuemu_lint.parsers import containers

Reader = Callable[[Path, Job], list[Kernel]]

_BY_CONTENT: dict[containers.Format, Reader] = {
    "cubin": binaries.read_cubin,
    "fat": binaries.read_fat,
    "archive": binaries.read_fat,
}
_BY_SUFFIX: dict[str, Reader] = {
    ".ptx": sources.read_ptx,
    ".cu": sources.read_cuda,
    ".cuh": sources.read_cuda,
}
_SUFFIXES = (*_BY_SUFFIX, ".cubin", ".fatbin", ".so", ".o", ".a")
_SNIFFED_BYTES = 4096


def collect(job: Job) -> list[Kernel]:
    """The target's kernels, each with a key of its own."""
    target = job.recipe.target
    path = Path(target).expanduser()
    if is_python(target):
        from gpuemu_lint.inputs.triton_targets import read_target  # imports the frameworks

        kernels = read_target(job)
    else:
        try:
            kernels = [_placed(kernel, path) for kernel in _read(path, job)]
        except UsageError as error:
            raise type(error)(str(error) if str(path) in str(error) else f"{target}: {error}") from None
    if job.recipe.threads:
        kernels = [replace(k, resources={"threads": job.recipe.threads, **k.resources}) for k in kernels]
    return list(_numbered(_selected(kernels, job.recipe.kernels)))


def is_python(target: str) -> bool:
    """A function, a kernel's name or a script, as opposed to a compiled file, its source or a folder."""
    path = Path(target).expanduser()
    if path.suffix == ".py":
        return True
    if not os.path.exists(path):  # which, unlike Path.exists, takes a name too long to be a file's
        return target.isidentifier() or (":" in target and path.suffix.lower() not in _SUFFIXES)
    # A kernel often shares its name with the package that holds it.
    return target.isidentifier() and any(path.glob("*.py")) and not any(path.rglob("*.cubin"))


def _read(path: Path, job: Job) -> list[Kernel]:
    if not os.path.exists(path):
        raise UsageError("no such file or folder")
    if path.is_dir():
        return triton_builds.read_cache_folder(path, job)
    kernels = _reader(path)(path, job)
    if len({kernel.name for kernel in kernels}) == 1 and (metadata := triton_builds.metadata_beside(path)):
        return [triton_builds.with_dynamic_shared(kernel, metadata) for kernel in kernels]
    return kernels


def _reader(path: Path) -> Reader:
    if not path.is_file():
        raise UsageError("it is not a regular file")
    with os_errors("cannot read it"), path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
    if not head:
        raise UsageError("it is empty")
    if kind := containers.identify(head):
        return _BY_CONTENT[kind]
    if head.startswith(b"version https://git-lfs"):
        raise UsageError("it is a Git LFS pointer; run `git lfs pull`")
    if reader := _BY_SUFFIX.get(path.suffix.lower()):
        return reader
    if b".version" in head and b".target" in head:
        return sources.read_ptx
    raise UsageError("it is not PTX, CUDA source (.cu), a cubin or a fat binary")


def _placed(kernel: Kernel, path: Path) -> Kernel:
    """A kernel without line information points at the input."""
    return replace(kernel, place=replace(kernel.place, file=os.path.abspath(kernel.place.file or path)))


def _selected(kernels: list[Kernel], patterns: Sequence[str]) -> list[Kernel]:
    for pattern in patterns:
        if not any(is_named(kernel.key, [pattern]) for kernel in kernels):
            raise unknown("kernel", pattern, (split_key(kernel.key)[0] for kernel in kernels))
    return [kernel for kernel in kernels if not patterns or is_named(kernel.key, patterns)]


def _numbered(kernels: list[Kernel]) -> Iterator[Kernel]:
    """Drops exact repeats, and numbers the different kernels that share a key."""
    seen: set[object] = set()
    count: Counter[tuple[str, str]] = Counter()
    for kernel in kernels:
        if (identity := (kernel.arch, kernel.key, tuple(kernel.metrics.items()))) not in seen:
            seen.add(identity)
            count[kernel.arch, kernel.key] += 1
            if (number := count[kernel.arch, kernel.key]) > 1:
                kernel = replace(kernel, variant=f"{kernel.variant}, #{number}".removeprefix(", "))
            yield kernel
