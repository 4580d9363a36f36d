"""Cases at the shapes that live checks recorded: exactly where that is affordable, and else with fewer rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import project_root
from gpuemu_core.base.rng import derive
from gpuemu_core.fuzz.load import DEALT_ELEMENTS, load
from gpuemu_core.fuzz.ranks import ranks_of
from gpuemu_core.inputs.case import Case, can_broadcast
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.layouts import EVERYDAY, Layout, dense_strides
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import parse_dims
from gpuemu_core.model.seeds import MAX_CONFIGS, parse_strategy
from gpuemu_core.model.signature import CASE_DTYPE, LEADING, leading_rank
from gpuemu_core.model.solver import solve
from gpuemu_core.model.steps import RecordedCase
from gpuemu_core.run.dealing import fits_in_memory
from gpuemu_core.run.subject import Subject
from gpuemu_core.store import shapes

# As loads: what a recorded case gets, and the most that one gets whose widths alone need more.
_USUAL, _MOST = 4, 40
_MOST_ELEMENTS = 20 * DEALT_ELEMENTS  # room for one 4096 x 4096 matrix
_MOST_EXTENT = 2**26  # elements that a strided array may span
_TILE = 64
_MOST_SHAPES, _FEW_SHAPES = 128, 8
_FAMILIES = ("gaussian", "rising", "large_mean")  # Each of a few shapes gets them all.
_MOST_NAMED = 6


class _LeftOut(Exception):
    """Why a recorded call gives no case."""


def recorded_cases(subject: Subject, kernel: str, target: str | None) -> list[RecordedCase]:
    given = Path(str(subject.options.shapes_from)).expanduser()
    path = given if given.exists() or not (project_root() / given).exists() else project_root() / given
    calls = _calls_of(shapes.read(path), subject.op, kernel, target, path)
    cases: dict[str, RecordedCase] = {}
    reasons: Counter[str] = Counter()
    for call in calls:
        try:
            case = _fitted(subject, call)
            cases.setdefault(repr(case), case)
        except (_LeftOut, UsageError) as reason:
            reasons[str(reason)] += 1
    if not cases:
        raise UsageError(f"none of the {len(calls)} shapes in {path} can be run: {next(iter(reasons))}")
    values = parse_strategy(subject.options.strategy)[1]
    families = _FAMILIES[: 1 if len(cases) > _FEW_SHAPES else None] if values == "adversarial" else (values,)
    notes = _notes(list(cases.values()), reasons)
    return [
        replace(case, values=family, notes=notes if at == turn == 0 else ())
        for turn, family in enumerate(families)
        for at, case in enumerate(cases.values())
        if turn == 0 or case.slowness <= _USUAL
    ]


def recorded_case(op: Op, recorded: RecordedCase, campaign_seed: int, number: int) -> Case:
    lead = [param.name for param in op.arrays if param.name not in op.out][:1]
    case = Case(
        op,
        sizes=_with_rank(recorded.sizes),
        dtype=recorded.dtype,
        values=dict.fromkeys(lead, recorded.values),
        config=number % MAX_CONFIGS,
        # Below every seed of the mapping, so that it is never taken for one.
        seed=derive(campaign_seed, "recorded", number) >> 2,
    )
    case.placements = {name: Layout(case.shapes[name], each) for name, each in recorded.strides.items()}
    return case


def _calls_of(
    kernels: Sequence[shapes.Kernel], op: Op, name: str, target: str | None, path: Path
) -> list[shapes.Call]:
    """The kernel's own, or else those of the other kernels of its op."""
    ways = (
        [each for each in kernels if target and each.target == target],
        [each for each in kernels if each.name == name and each.op in (None, op.name)],
        [each for each in kernels if each.op == op.name and (op.builtin or each.signature == op.signature)],
        [each for each in kernels if each.name == name],
    )
    for found in ways:
        if calls := [call for each in found for call in each.calls]:
            return calls[:_MOST_SHAPES]
    names = [
        each.name + f" ({each.op})" * (each.op not in (None, each.name)) for each in kernels if each.calls
    ]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    held = f"those of {', '.join(names[:_MOST_NAMED])}{more}" if names else "none at all"
    held = "".join(filter(str.isprintable, held))
    raise UsageError(f"{path} has no shapes of {name} or of the op {op.name}; it has {held}")


def _fitted(subject: Subject, call: shapes.Call) -> RecordedCase:
    op, arrays = subject.op, _named(subject.op, call)
    seen = bind_sizes(op, {**dict.fromkeys(param.name for param in op.inputs), **call.sizes, **arrays})
    if (rank := leading_rank(seen)) not in op.ranks and not ranks_of(subject):
        raise _LeftOut(f"the op does not allow {rank} leading axes")
    dtype = _dtype(subject, arrays)
    sizes = _affordable(subject, seen, dtype)
    strides = {}
    for param in op.arrays if set(op.layouts).issuperset(EVERYDAY) else ():
        array, shape = arrays.get(param.name), param.shape(sizes)
        if array and (steps := _strides(array, shape)) and (all(steps) or can_broadcast(op, param.name)):
            strides[param.name] = steps
    cut = {name: size for name, size in seen.items() if sizes[name] != size}
    return RecordedCase(sizes, dtype, strides, cut, slowness=max(1, math.ceil(load(op, sizes))))


def _named(op: Op, call: shapes.Call) -> dict[str, shapes.Array]:
    """By the op's names, or in its order: a call that was checked against a function has the kernel's own."""
    names = [param.name for param in op.arrays]
    needed = [param.name for param in op.arrays if not param.optional and param.name not in op.out]
    if call.arrays.keys() >= set(needed):
        return {name: call.arrays[name] for name in names if name in call.arrays}
    if len(call.arrays) < len(needed):
        raise _LeftOut(f"a call with {', '.join(call.arrays) or 'no array'} does not fit {op.signature}")
    return dict(zip(names, call.arrays.values(), strict=False))


def _dtype(subject: Subject, arrays: Mapping[str, shapes.Array]) -> str:
    """The recorded one, unless the op or the user allows only others."""
    op = subject.op
    seen = [arrays[p.name].dtype for p in op.arrays if p.name in arrays and p.dtypes[0] == CASE_DTYPE]
    name = dtypes.canonical(seen[0]) if seen else op.dtypes[0]
    is_open = not (subject.options.dtypes or op.dtypes_are_given) and name == "float64"
    return name if name in op.dtypes or is_open else op.dtypes[0]


def _affordable(subject: Subject, seen: Mapping[str, int], dtype: str) -> dict[str, int]:
    op = subject.op
    usual, batch = op.allowed_sizes(leading_rank(seen)), _batch_axes(op, seen)
    narrowed = parse_dims(subject.options.dims or {}) if op.builtin else op.dims
    allowed = dict(usual)
    for name, size in seen.items():
        options = usual[name]
        own = options[options == size] if name in narrowed or not size else np.array([size])
        allowed[name] = np.union1d(options[options < size], own) if name in batch else own
        if not allowed[name].size:
            raise _LeftOut(f"the op does not allow {name}={size}")
    smallest = {name: int(options[0]) for name, options in allowed.items()}
    sizes = solve(allowed, op.requirements, {**smallest, **seen})
    least = solve(allowed, op.requirements, smallest)
    if sizes is None or least is None:
        raise _LeftOut(f"they break {' or '.join(rule.text for rule in op.requirements)}")
    if op.elements(least) > _MOST_ELEMENTS or load(op, least) > _MOST:
        raise _LeftOut("they are too large to judge, even with one row")
    # Large weights make any case dear, and a few rows add little to that.
    limit = min(_MOST, max(_USUAL, 2 * load(op, least)))

    def is_too_large(sizes: Mapping[str, int]) -> bool:
        if load(op, sizes) > limit or op.elements(sizes) > _MOST_ELEMENTS:
            return True
        return not fits_in_memory(Case(op, sizes=_with_rank(sizes), dtype=dtype), subject.adapter)

    # A second row or head shows a wrong stride, so those go last.
    for floor in (2, 1):
        wishes = {name: sizes[name] for name in batch if sizes[name] > floor}
        while wishes and is_too_large(sizes):
            name = _next_to_cut(wishes, seen, batch)
            wish = wishes[name] = max(floor, _halved(wishes[name]))
            capped = {axis: options[options <= sizes[axis]] for axis, options in allowed.items()}
            capped[name] = capped[name][capped[name] <= max(wish, capped[name][0])]
            sizes = solve(capped, op.requirements, {**sizes, name: wish}) or sizes
            if wish == floor:
                del wishes[name]
    if is_too_large(sizes):
        raise _LeftOut("they are too large to judge, even with one row")
    return {name: int(sizes[name]) for name in allowed}


def _next_to_cut(wishes: Mapping[str, int], seen: Mapping[str, int], batch: Sequence[str]) -> str:
    """Short axes, which count requests and heads, go before long ones, along which tiles run."""
    short = [name for name in wishes if seen[name] <= 2 * _TILE]
    return (
        short[0] if short else max(wishes, key=lambda name: wishes[name] * (_TILE if name == batch[0] else 1))
    )


def _batch_axes(op: Op, sizes: Mapping[str, int]) -> list[str]:
    """All but the widths, which come last in an array of several axes. Outermost first."""
    rank = leading_rank(sizes)
    params = [(param, param.axes(rank)) for param in (*op.arrays, *op.outputs)]
    widths = {
        name for p, axes in params if len(axes) > 1 or (p.leading and p.dims) for name in axes[-1].names
    }
    widths |= {param.name for param in op.inputs if op.is_size(param)}
    places = sorted((at, name) for _, axes in params for at, axis in enumerate(axes) for name in axis.names)
    return list(dict.fromkeys(name for _, name in places if name in sizes and name not in widths))


def _halved(size: int) -> int:
    """With the same last tile, or at least as odd or even."""
    unit = _TILE if size > 2 * _TILE else 2 if size > 3 else 1
    return size // unit // 2 * unit + size % unit


def _strides(array: shapes.Array, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None for dense ones, and for those that cannot hold a case's values. Outside a cut axis they close up."""
    if array.strides is None or min(array.strides, default=0) < 0 or not all(shape):
        return None
    strides, span, is_cut = list(array.strides), 1, False
    for axis in sorted(range(len(shape)), key=array.strides.__getitem__):
        if strides[axis] and shape[axis] > 1:
            strides[axis] = span if is_cut else strides[axis]
            if strides[axis] < span:
                return None  # Elements overlap.
            span = strides[axis] * shape[axis]
            is_cut |= shape[axis] != array.shape[axis]
    pairs = zip(strides, dense_strides(shape), shape, strict=True)
    is_dense = all(stride == dense for stride, dense, size in pairs if size > 1)
    return None if is_dense or span > _MOST_EXTENT else tuple(strides)


def _with_rank(sizes: Mapping[str, int]) -> dict[str, Any]:
    return dict(sizes) if leading_rank(sizes) else {**sizes, LEADING: []}


def _notes(cases: Sequence[RecordedCase], reasons: Counter[str]) -> tuple[str, ...]:
    total, notes = len(cases) + reasons.total(), []
    if cut := [case for case in cases if case.cut_from]:
        example = ", ".join(
            f"{name.replace(LEADING, 'axis ')} from {size} to {cut[-1].sizes[name]}"
            for name, size in cut[-1].cut_from.items()
        )
        notes.append(
            f"{len(cut)} of {total} recorded shapes ran with their batch axes cut, such as {example}"
        )
    if reasons:
        notes.append(
            f"{reasons.total()} of {total} recorded shapes were not run: {reasons.most_common()[0][0]}"
        )
    return tuple(notes)
