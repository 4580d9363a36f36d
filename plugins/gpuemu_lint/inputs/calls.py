"""The calls that stand for a Python target: a few fixed, typical cases of its op."""

from __future__ import annotations

import functools
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from gpuemu_core.sdk.basics import UsageError, unknown
from gpuemu_core.sdk.campaigns import (
    Subject,
    differentiable_inputs,
    first_call,
    load_op,
    load_settings,
    load_target,
    prepare,
    resolve_target,
)
from gpuemu_core.sdk.kernels import (
    LEADING,
    Case,
    Op,
    Session,
    collect_outputs,
    kernel_arguments,
    nearest,
    parameters_of,
    solve,
)
from gpuemu_lint.recipe import Recipe

Call = tuple[str, Callable[[], object]]  # the case's label, empty where the target chooses its own inputs

# Baselines are keyed by these sizes, so changing one renames every user's kernels.
# Each round size has an odd one with the same next power of two, and so the same block size.
ODD_SIZES = {1024: 1001, 512: 501, 256: 251, 128: 123, 64: 59, 32: 27, 16: 13, 8: 7, 4: 3, 2: 2}
MAX_ELEMENTS = 2**21
_FEW_SIZES = 16


def calls_of(recipe: Recipe, arch: str, session: Session) -> list[Call]:
    if recipe.target.endswith(".py"):
        _require_no_case_options(recipe, "a script")
        return [("", functools.partial(_run_script, Path(recipe.target).expanduser()))]
    options = load_settings().campaign_options(
        framework="torch", device="emulated", arch=arch, dtypes=recipe.dtypes or None, grad=recipe.grad
    )
    target = resolve_target(recipe.target)
    function = load_target(target, options)
    if not recipe.op and _needs_no_argument(function):
        _require_no_case_options(recipe, "a function without arguments")
        return [("", function)]
    subject = first_call(
        prepare(function, load_op(recipe.op, target, options) if recipe.op else None, options)
    ).subject
    shapes = typical_sizes(subject.op, _parse_dims(recipe.dims))
    return [
        (
            f"{dtype} {'x'.join(map(str, sizes.values()))}".strip(),
            functools.partial(_call, subject, _plain_case(subject.op, sizes, dtype), session),
        )
        for dtype in subject.op.dtypes
        for sizes in shapes
    ]


def typical_sizes(op: Op, fixed: Mapping[str, int]) -> list[dict[str, int]]:
    """Round sizes and odd ones, since Triton compiles multiples of 16 differently."""
    is_flat = all(len(param.axes(op.ranks[0])) < 2 for param in op.arrays)
    rank = 1 if is_flat and 1 in op.ranks else op.ranks[0]
    allowed = op.allowed_sizes(rank)
    for name in fixed.keys() - allowed.keys():
        raise unknown("dimension", name, (other for other in allowed if not other.startswith(LEADING)))
    allowed |= {name: np.array([size]) for name, size in fixed.items()}
    wishes = {name: _typical(op, name, rank, len(allowed[name])) for name in (*fixed, *allowed)}
    while op.elements({name: nearest(allowed[name], wish) for name, wish in wishes.items()}) > MAX_ELEMENTS:
        if not (free := [name for name in wishes if wishes[name] > max(2, allowed[name][0])]):
            break
        wishes[max(free, key=wishes.__getitem__)] //= 2
    found: list[dict[str, int]] = []
    for wished in (wishes, {name: ODD_SIZES[wish] for name, wish in wishes.items()}):
        solved = solve(allowed, op.requirements, wished)
        if solved is not None and (sizes := {name: solved[name] for name in allowed}) not in found:
            found.append(sizes)
    if not found:
        rules = ", ".join(rule.text for rule in op.requirements)
        raise UsageError(
            f"no typical sizes meet the constraints of {op.name} ({rules}); give some with --dim"
        )
    return found


def _typical(op: Op, name: str, rank: int, choices: int) -> int:
    """Rows are long and a batch is short; with three axes or more, as in attention, all are shorter."""
    shapes = [[axis.names for axis in param.axes(rank)] for param in op.arrays]
    is_deep = any(len(shape) > 2 for shape in shapes)
    if any(name in shape[-1] for shape in shapes if shape):
        return 64 if is_deep or choices <= _FEW_SIZES else 1024
    if name.startswith(LEADING):
        return 4 if is_deep else 64
    if is_deep:
        return 256 if any(name in shape[-2] for shape in shapes if len(shape) > 1) else 4
    return 256


def _plain_case(op: Op, sizes: Mapping[str, int], dtype: str) -> Case:
    defaults = {p.name: p.default for p in op.inputs if p.optional and not p.is_array and p.name not in sizes}
    return Case(op, sizes=sizes, dtype=dtype, inputs=defaults)


def _call(subject: Subject, case: Case, session: Session) -> None:
    op, adapter = subject.op, subject.adapter
    values = dict(case.inputs)
    for name, array in values.items():
        if isinstance(array, np.ndarray):
            values[name] = adapter.place(array, case.layout(name, array.shape), subject.device, session).array
    wrt = differentiable_inputs(op, case.inputs) if subject.options.grad else []

    def forward(*primals: Any) -> list[Any]:
        arguments = {**values, **dict(zip(wrt, primals, strict=True))}
        positional, keywords = kernel_arguments(op, arguments)
        return collect_outputs(op, subject.kernel(*positional, **keywords), arguments, in_place=True)

    if not wrt:
        forward()
        return
    outputs, pullback = adapter.vjp(forward, [values[name] for name in wrt])
    pullback([out.new_ones(out.shape) if getattr(out, "requires_grad", False) else None for out in outputs])


def _parse_dims(assignments: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in assignments:
        name, _, size = (part.strip() for part in text.partition("="))
        if not (size.isdecimal() and 0 < int(size[:12]) < 2**31):
            raise UsageError(f"--dim takes NAME=SIZE, such as H=4096, not {text!r}")
        sizes[name] = int(size)
    return sizes


def _needs_no_argument(function: Any) -> bool:
    parameters = (
        parameters_of(function) if callable(function) and not hasattr(function, "arg_names") else None
    )
    return parameters is not None and all(p.default is not inspect.Parameter.empty for p in parameters)


def _require_no_case_options(recipe: Recipe, what: str) -> None:
    if recipe.op or recipe.dtypes or recipe.dims or recipe.grad:
        raise UsageError(
            f"{what} makes its own inputs; --op, --dtype, --dim and --grad need file.py:function"
        )


def _run_script(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    search_path = [str(path.resolve().parent), *sys.path]
    with mock.patch.multiple(sys, argv=[str(path)], path=search_path):
        try:
            runpy.run_path(str(path.resolve()), run_name="__main__")
        except SystemExit as request:
            if request.code:
                raise UsageError(f"{path} exited with {request.code!r}") from None
