"""Campaigns from Python."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpuemu_core.base.copies import obstacle_to_forking
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.text import inert
from gpuemu_core.fuzz.budget import Budget
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.fuzz.pool import NeedsOneProcess, Pool
from gpuemu_core.infer.examples import Example, infer_op
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.options import MAX_ITERATIONS, Options
from gpuemu_core.model.pace import campaign_jobs, parse_budget
from gpuemu_core.model.results import Result
from gpuemu_core.ops import resolve_op
from gpuemu_core.project.targets import instance_of, load_named, needs_instance

# Set from a test runner's command line, which outranks what each test asks for.
OVERRIDES: dict[str, Any] = {}


def fuzz(
    kernel: Callable[..., Any],
    op: Op | str | Callable[..., Any] | None = None,
    iterations: int | None = None,
    seed: int | str = 0,
    framework: str | None = None,
    device: str = "auto",
    grad: bool = False,
    *,
    inputs: Any = None,
    dtypes: Iterable[object] | None = None,
    strategy: str | Sequence[str] | None = None,
    layouts: Iterable[str] | None = None,
    arch: str | None = None,
    engine: str | None = None,
    timeout: float | None = None,
    atol: PerDtype = None,
    rtol: PerDtype = None,
    precision: object = None,
    calibration: str | os.PathLike[str] | None = None,
    dims: Mapping[str, int | Iterable[int]] | None = None,
    constraints: Iterable[str] | None = None,
    shapes_from: str | os.PathLike[str] | None = None,
    jobs: int | str = 1,
    budget: float | str | None = None,
) -> Result:
    """Run a kernel on generated cases, judge each, and store the failures for `gpuemu reproduce`.

    With `inputs`, one example of the kernel's arguments, `op` is a reference and the rest is inferred.
    There are 100 iterations, unless a `budget` sets the end. With `jobs`, cases run in forked processes.
    """
    given = {name: value for name, value in locals().items() if name not in ("kernel", "op", "inputs")}
    if inputs is not None:
        if not callable(op):
            raise UsageError("with inputs=, the second argument is a reference: a function or a module")
        given["framework"] = framework or Example(op, inputs).adapter.name
        op = infer_op(op, inputs)
    elif callable(op):
        op = resolve_op(op)
    return run_campaign(kernel, op, **given)


def run_campaign(
    kernel: Callable[..., Any], op: Op | str | None, jobs: object = 1, budget: object = None, **given: Any
) -> Result:
    processes = 1 if jobs is None else campaign_jobs(jobs)
    time = None if budget is None else Budget(parse_budget(budget))
    if time and given.get("iterations") is None:
        given["iterations"] = MAX_ITERATIONS
    campaign = Campaign(kernel, op, campaign_options(given))
    if processes != 1:
        obstacle = (
            "CUDA does not survive a fork" if campaign.header.device == "cuda" else obstacle_to_forking()
        )
        if obstacle:
            message = f"gpuemu: jobs={jobs!r} has no effect in this process, since {obstacle}"
            warnings.warn(f"{message}; `gpuemu fuzz` starts fresh ones", RuntimeWarning, stacklevel=3)
        else:
            try:
                with Pool(campaign.store, jobs=processes) as pool:
                    pool.adopt(campaign)
                    if pool.jobs > 1:
                        return drive(pool, budget=time)
            except NeedsOneProcess as difference:
                warnings.warn(f"gpuemu: {inert(difference)}", RuntimeWarning, stacklevel=3)
    return drive(campaign, budget=time)


def campaign_options(given: Mapping[str, Any]) -> Options:
    return Options.parse({**given, **OVERRIDES})


def load(target: str, *, instantiate: bool = True) -> Any:
    """Import `file.py:name`, `module:name` or a kernel's name, even if its module needs a GPU to import.

    A class gives an instance. It is returned uncalled if it needs arguments, or with `instantiate=False`.
    """
    value = load_named(target)
    return (
        instance_of(value) if instantiate and needs_instance(value) and _needs_no_arguments(value) else value
    )


def _needs_no_arguments(kind: type) -> bool:
    try:
        inspect.signature(kind).bind()
    except TypeError:
        return False
    except ValueError:  # An extension's class may state no signature.
        pass
    return True
