"""Judging inputs and outputs that a program dumped on its own, such as one layer of a real run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.exchange import arrays, judging, tasks
from gpuemu_core.exchange.external_op import ExternalOp
from gpuemu_core.model.layouts import poison
from gpuemu_core.model.options import Options
from gpuemu_core.model.signature import CASE_DTYPE, Param, parse_literal


def options_for(options: Options, dtype: str | None) -> Options:
    """For one case. The project's dtypes and sizes to fuzz say nothing about what these files hold."""
    stated = (dtypes.canonical(dtype),) if dtype else None
    return replace(options, iterations=1, dtypes=stated, dims=None, constraints=None)


def judge_files(
    external: ExternalOp, inputs: Sequence[str], scalars: Sequence[str], outputs: Sequence[str]
) -> judging.Judged:
    op = external.op
    given = _read_files(inputs, [param.name for param in op.arrays if param.name not in op.out])
    produced = _read_files(outputs, [param.name for param in op.outputs])
    return judge_dump(external, *gather(external, given, parse_scalars(scalars), produced))


def _read_files(given: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each is FILE or NAME=FILE. A .npy file goes by its stem if that is in `names`, else by position."""
    found: dict[str, np.ndarray] = {}
    unnamed = []
    for text in given:
        name, equals, rest = text.partition("=")
        labelled = bool(equals) and name.isidentifier() and not Path(text).exists()
        path = Path(rest if labelled else text).expanduser()
        held = arrays.decode(arrays.read_bytes(path), path)
        if labelled and name not in held and len(held) != 1:
            raise UsageError(f"{path} holds {len(held)} arrays, and none is called {name!r}")
        if labelled:
            held = {name: held.get(name, next(iter(held.values())))}
        elif arrays.UNNAMED in held and path.stem in names:
            held = {path.stem: held[arrays.UNNAMED]}
        elif arrays.UNNAMED in held:
            unnamed.append(held.pop(arrays.UNNAMED))
        for twice in sorted(found.keys() & held.keys()):
            raise UsageError(f"{twice!r} is given twice")
        found |= held
    free = [name for name in names if name not in found]
    if len(unnamed) > len(free):
        raise UsageError(f"too many files: the op has only {', '.join(names)}")
    return found | dict(zip(free, unnamed, strict=False))


def parse_scalars(given: Sequence[str]) -> dict[str, Any]:
    scalars = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"write a scalar as name=value, not {text!r}")
        scalars[name.strip()] = parse_literal(value)
    return scalars


def gather(
    external: ExternalOp,
    given: Mapping[str, np.ndarray],
    scalars: Mapping[str, Any],
    produced: Mapping[str, np.ndarray],
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The op's arguments and its outputs, in their intended dtypes."""
    op = external.op
    outputs = judging.ordered_outputs(op, produced, "what was given")
    params = {param.name: param for param in op.inputs if param.is_array}
    named = {name.removeprefix("input."): values for name, values in given.items()}
    for param, output in zip(op.outputs, outputs, strict=True):
        if param.name in op.out and param.name not in named:
            typed = _typed(external, param, output)
            named[param.name] = poison(typed.shape, typed.dtype)
    inputs = {
        n: _typed(external, params[n], values) if n in params else values for n, values in named.items()
    }
    return judging.complete_inputs(op, inputs, scalars), outputs


def judge_dump(
    external: ExternalOp, inputs: Mapping[str, Any], outputs: Sequence[np.ndarray]
) -> judging.Judged:
    return judging.judge_task(external, tasks.describe(external, inputs), inputs, outputs)


def _typed(external: ExternalOp, param: Param, values: np.ndarray) -> np.ndarray:
    stated = external.options.dtypes or ()
    follows_case = CASE_DTYPE in param.dtypes
    allowed = [name for each in param.dtypes for name in (stated if each == CASE_DTYPE else [each])]
    if not follows_case or stated:
        meant = arrays.as_meant(values, allowed, param.name)
        if arrays.is_raw(meant) and all(map(dtypes.is_float, allowed)):
            raise UsageError(f"{param.name} holds {meant.dtype.name}, not the bits of {' or '.join(allowed)}")
        return meant
    if values.dtype.name == "void16":  # numpy saves no other two-byte type so
        return values.view(dtypes.to_numpy("bfloat16"))
    if arrays.is_raw(values) and values.dtype.name not in (*allowed, *external.op.dtypes):
        example = "bfloat16" if values.itemsize == 2 else "float8_e4m3fn"
        raise UsageError(
            f"{param.name} holds raw {8 * values.itemsize}-bit elements; name them, as in --dtype {example}"
        )
    return values
