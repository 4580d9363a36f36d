"""Putting a calibration into force for one op."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import project_root
from gpuemu_core.model.op import Op, PerDtype, per_dtype
from gpuemu_core.store.calibrations import read_calibration


def calibrated(op: Op, file: str | os.PathLike[str], *, kernel: object = None, grad: bool = False) -> Op:
    """The op with the file's tolerances. Every verdict then says which tolerance it was given under."""
    given = Path(file).expanduser()
    path = given if given.exists() or not (project_root() / given).exists() else project_root() / given
    entries = [
        each
        for each in read_calibration(path)
        if _folded(each.op) == _folded(op.spelling) and each.grad == grad
    ]
    for entry in entries:
        if entry.signature and _folded(entry.signature) != _folded(op.signature):
            raise UsageError(
                f"{file} was fitted for {entry.op} as {entry.signature}, not {op.signature}; calibrate again"
            )
    own = None if kernel is None else identity(kernel)
    usable = [each for each in entries if own not in each.controls]
    # A tolerance that the user gave outright wins.
    usable = [each for each in usable if each.dtype not in op.atol and each.dtype not in op.rtol]
    if usable:
        note = f"judged under the tolerances in {file} for {', '.join(each.dtype for each in usable)}"
    elif any(own in each.controls for each in entries):
        note = f"{file} was not used: it was fitted on this very kernel"
    elif entries:
        note = f"{file} was not used: atol or rtol is given"
    else:
        note = f"{file} was not used: it has no tolerance for {op.spelling}{' with gradients' * grad}"
    return op.changed(
        atol={**{each.dtype: each.atol for each in usable if each.rule == "absolute"}, **op.atol},
        scales={each.dtype: (each.scale, each.replay_scale) for each in usable if each.rule == "normalised"},
        notes=(*op.notes, note),
    )


def _folded(text: str) -> str:
    return "".join(text.split()).lower()


def identity(kernel: object) -> str:
    """A name for a kernel that stays the same however it is loaded, and after it is edited."""
    if isinstance(kernel, functools.partial):
        plain = (bool, int, float, str)
        keywords = [
            f"{name}={value!r}" for name, value in kernel.keywords.items() if isinstance(value, plain)
        ]
        bound = [repr(value) for value in kernel.args if isinstance(value, plain)] + keywords
        return f"{identity(kernel.func)}({', '.join(bound)})"
    if isinstance(getattr(kernel, "__self__", None), type):
        return f"{identity(kernel.__self__)}.{kernel.__name__}"  # type: ignore[attr-defined]
    function = inspect.unwrap(kernel if hasattr(kernel, "__qualname__") else type(kernel))  # type: ignore[arg-type]
    name = str(function.__qualname__)
    if name.endswith("<lambda>"):
        name += f"@{function.__code__.co_firstlineno}"
    try:
        path = Path(inspect.getfile(function)).resolve()
    except (OSError, TypeError):
        return f"{function.__module__}:{name}"
    root = project_root().resolve()
    if "site-packages" in path.parts:
        return f"{function.__module__}:{name}"
    return f"{(path.relative_to(root) if path.is_relative_to(root) else path).as_posix()}:{name}"


def with_tolerances(op: Op, *, atol: PerDtype, rtol: PerDtype, precision: object) -> Op:
    return op.changed(
        atol={**op.atol, **per_dtype("atol", atol)},
        rtol={**op.rtol, **per_dtype("rtol", rtol)},
        precision=op.precision if precision is None else dtypes.canonical_precision(precision),
    )
