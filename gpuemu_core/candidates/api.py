"""Judging from Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.versions import base_versions
from gpuemu_core.candidates.examination import Examination
from gpuemu_core.candidates.reports import Judgement, Reporter
from gpuemu_core.candidates.stage import Candidate, LocalStage
from gpuemu_core.candidates.syllabus import Syllabus
from gpuemu_core.candidates.tasks import Settled
from gpuemu_core.infer.examples import Example
from gpuemu_core.model.cases import Header
from gpuemu_core.model.options import Options
from gpuemu_core.model.registration import suspended
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.run.subject import kernel_name
from gpuemu_core.store.failures import Store


def compare(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    *,
    grad: bool = False,
    seed: int | str = 0,
    device: str = "auto",
    arch: str | None = None,
    precision: object = None,
    timeout: float | None = None,
) -> Judgement:
    """Judge a module or function against another, from one example of their arguments.

    The result's `verdict` is `correct`, `fragile`, `wrong`, `broken`, `cheat` or `unjudged`.
    """
    given = {"grad": grad, "seed": seed, "device": device, "arch": arch, "precision": precision}
    options = Options.parse({**given, "timeout": timeout})
    if isinstance(candidate, type) or not callable(candidate):
        raise UsageError(f"the candidate must be a function or an instance of a module, not {candidate!r}")
    example = Example(reference, inputs)
    adapter, modules = example.adapter, example.adapter.modules()
    where = adapter.choose_device(options.device)
    header = header_of(kernel_name(candidate), kernel_name(reference), adapter, where, options)
    holder = modules.hold(candidate) if modules else None
    stage = LocalStage(
        Candidate(lambda sizes: (candidate, holder), lambda sizes: example.given), adapter, where, options
    )
    with suspended():
        try:
            problem = Syllabus(example, options.seed, can_sample=where == "emulated")
        except Settled as settled:
            return Judgement(header, (), report=settled.report)
        example.kinds = problem.script.kinds
        examination = Examination(problem, stage, options, needs_kernel=False)
        return Reporter(examination, header).judgement(examination.conclude(), Store())


def header_of(kernel: str, op: str, adapter: Adapter, device: str, options: Options) -> Header:
    return Header(
        kernel=kernel,
        op=op,
        signature="",
        framework=adapter.name,
        device=device,
        device_name=options.arch if device == "emulated" else adapter.describe_device(device),
        options=options.to_json(),
        op_target="",
        versions={**base_versions(), **adapter.versions()},
    )
