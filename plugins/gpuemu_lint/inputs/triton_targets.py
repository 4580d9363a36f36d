"""Python targets: run on the emulator to see what they launch, then compiled by Triton's real back end."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpuemu_core.sdk.basics import Ended, Server, UsageError, one_line, serve
from gpuemu_core.sdk.kernels import DEFAULT_ARCH, emulate, suspended
from gpuemu_lint.architectures import chip
from gpuemu_lint.cache import Cache
from gpuemu_lint.inputs.calls import Call, calls_of
from gpuemu_lint.inputs.job import Job, in_parallel
from gpuemu_lint.kernels import Kernel, is_named
from gpuemu_lint.recipe import Recipe

if TYPE_CHECKING:
    from gpuemu_lint.inputs.triton_compiler import Recorder, Specialisation


# Modules choose their configs by the GPU as they are imported, so a process serves one architecture.
_ARCH_OF_THIS_PROCESS: list[str] = []


def read_target(job: Job) -> list[Kernel]:
    kernels = []
    for arch in dict.fromkeys(map(chip, job.recipe.arch or [DEFAULT_ARCH])):
        if _ARCH_OF_THIS_PROCESS in ([], [arch]):
            kernels += _read(arch, job)
        else:
            kernels += _read_apart(arch, job)
    return kernels


def _logs(job: Job) -> tuple[list[str], ...]:
    return job.notes, job.skipped, job.cache.hits, job.cache.misses


def _read_apart(arch: str, job: Job) -> list[Kernel]:
    try:
        with Server(__name__) as server:
            kernels, logs = server.ask(
                msgspec.to_builtins([arch, job.recipe, job.cache.folder], enc_hook=str)
            )
    except Ended as ended:
        raise UsageError(f"the process that ran {job.recipe.target} for {arch} {ended}") from None
    for ours, theirs in zip(_logs(job), logs, strict=True):
        ours += theirs
    return msgspec.convert(kernels, list[Kernel])


def _answer(request: Any, note: object) -> Any:
    arch, recipe, folder = request
    job = Job(msgspec.convert(recipe, Recipe), Cache(folder and Path(folder)))
    return msgspec.to_builtins([_read(arch, job), _logs(job)])


def _read(arch: str, job: Job) -> list[Kernel]:
    emulation = emulate(arch)  # first, since it says what to install if Triton is missing
    from gpuemu_lint.inputs.triton_compiler import Recorder, private_builds

    _ARCH_OF_THIS_PROCESS[:] = [arch]
    recorder = Recorder(notes=job.notes)
    with _prints_to_stderr(), private_builds():
        with emulation as session, suspended():
            calls = calls_of(job.recipe, arch, session)
            with recorder.watching():
                _make_calls(calls, job, recorder)
        found = list(recorder.found.values())
        wanted = [each for each in found if is_named(each.key, job.recipe.kernels or ["*"])]
        # If none is wanted, the caller needs the others' names to suggest one.
        return _compile(wanted or found, arch, job)


def _make_calls(calls: list[Call], job: Job, recorder: Recorder) -> None:
    failures = []
    for recorder.case, call in calls:
        try:
            call()
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            if not recorder.case:
                raise UsageError(f"{job.recipe.target} stopped with {one_line(error)}") from error
            failures.append(one_line(error))
            job.skip(f"[{recorder.case},", f"the case {recorder.case} stopped with {failures[-1]}")
    if failures and not recorder.found:
        raise UsageError(f"{job.recipe.target} launched nothing: {failures[0]}; see --dim and --dtype")


def _compile(found: list[Specialisation], arch: str, job: Job) -> list[Kernel]:
    from gpuemu_lint.inputs.triton_compiler import COMPILE_ERRORS

    def build(each: Specialisation) -> Kernel | str:
        # A session is per thread, and a kernel may ask Triton's driver what it is compiled for.
        with emulate(arch):
            try:
                return job.cache.fetch(each.fingerprint(), each.build)[0]
            except COMPILE_ERRORS as error:
                return one_line(error)

    distinct = {each.identity: each for each in found}
    built = dict(zip(distinct, in_parallel(build, distinct.values()), strict=True))
    kernels = []
    for each in found:
        if isinstance(outcome := built[each.identity], str):
            job.skip(each.key, f"{each.key} does not compile: {outcome}")
        else:
            kernels.append(replace(outcome, name=each.name, variant=each.variant))
    # An autotuner passes over a config that does not compile, but something must be left.
    compiled = {kernel.name for kernel in kernels}
    if lost := next((each for each in found if each.name not in compiled), None):
        raise UsageError(f"{lost.key} does not compile for {arch}: {built[lost.identity]}")
    return kernels


@contextlib.contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Standard output is the report's, also when the target's native code or children print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


if __name__ == "__main__":
    serve(_answer)
