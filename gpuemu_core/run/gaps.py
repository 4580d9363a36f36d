"""Cases for the dtypes and listed sizes that a campaign's own cases left unjudged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.plans import ENTROPY_BITS, case_seed, pack, unpack
from gpuemu_core.inputs.shapes import LONG_CLASSES, affordable
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options, parse_dims
from gpuemu_core.model.scope import DTYPE, gaps
from gpuemu_core.model.signature import LEADING, leading_names
from gpuemu_core.model.solver import solve

# Their numbers in a campaign begin here, past the long sums, and each gap has a block of its own.
FIRST_GAP, _BLOCK = 2**22, 64
_TRIES = {
    True: 32,
    False: 8,
}  # for a dtype, and for a size. The rest of a block tries the kernel's own numbers.
_FEW = 8  # for a dtype that is refused as such
_CASES_PER_WANTED = 20
_DRAWS = 24
_MOST_NAMED = 8
# Past this many, a list of sizes is a range written out.
_MOST_LISTED = 256
# For rows and for other axes. Between them, these divide by what kernels usually insist on.
_WHOLE_TILES = ((32, 1024), (16, 4096), (48, 1920), (128, 128), (256, 256), (8, 8192), (64, 64), (16, 16))


def wanted_dtypes(op: Op, options: Options) -> tuple[str, ...]:
    if options.grad and any(map(dtypes.is_differentiable, op.dtypes)):
        return tuple(filter(dtypes.is_differentiable, op.dtypes))
    return op.dtypes


def asked_for(op: Op, options: Options) -> dict[str, list[Any]]:
    """The dtypes and sizes that the user named one by one."""
    typed = parse_dims(options.dims or {})
    asked: dict[str, list[Any]] = {}
    for name, given in (typed if op.builtin else op.dims).items():
        if name != LEADING and not isinstance(given, range) and len(op.sizes[name]) <= _MOST_LISTED:
            asked[name] = [
                size for size in op.sizes[name].tolist() if name in typed or _can_have(op, name, size)
            ]
    if options.dtypes or op.dtypes_are_given:
        asked[DTYPE] = list(wanted_dtypes(op, options))
    return asked


def gap_numbers(header: Header, done: Mapping[int, CaseResult]) -> Iterator[int]:
    """The caller adds each result to `done` before asking again, unless it was rejected."""
    if any(case.status == "fail" for case in done.values()) or not any(c.is_judged for c in done.values()):
        return
    enough = max(1, int(header.options["iterations"]) // _CASES_PER_WANTED)
    for position, (name, value) in enumerate(_targets(header)):
        is_dtype = name == DTYPE
        # One lucky case says little about a dtype that the kernel mostly refuses.
        refusals = [c for c in done.values() if is_dtype and c.dtype == value and c.status == "rejected"]
        is_picky = bool(refusals)
        tries = _TRIES[is_dtype]
        if refusals:
            tries = _BLOCK if any("named_sizes" in case.verdict.details for case in refusals) else _FEW
        for attempt in range(tries):
            cases = list(done.values())
            is_thin = is_picky and sum(case.dtype == value and case.is_judged for case in cases) < enough
            if not is_thin and (name, value) not in gaps(header, cases):
                break
            yield (number := FIRST_GAP + position * _BLOCK + attempt)
            if number in done and done[number].status == "fail":
                return


def gap_case(
    op: Op, options: Options, header: Header, number: int, named: Mapping[str, Sequence[int]]
) -> Case:
    """An ordinary seed where one will do. Else the sizes are chosen outright, and the store keeps them.

    `named` has, for each dtype, the numbers in the code that refused it.
    """
    position, attempt = divmod(number - FIRST_GAP, _BLOCK)
    name, value = _targets(header)[position]
    key = derive(options.seed, "gap", number)
    plan = replace(unpack(case_seed(op, key, attempt, options.strategy)), history="single")
    plan = replace(plan, layout="contiguous") if "contiguous" in op.layouts else plan
    plan = replace(plan, dtype=value if name == DTYPE else op.dtypes[attempt % len(op.dtypes)])
    plan = replace(plan, shape_class="regular") if attempt % 4 or plan.shape_class in LONG_CLASSES else plan
    seeds = (pack(replace(plan, entropy=derive(key, draw) >> 64 - ENTROPY_BITS)) for draw in range(_DRAWS))
    cases = [Case.from_seed(op, seed) for seed in seeds]
    is_named = attempt >= _TRIES[True] and bool(named.get(value))
    if name == DTYPE and attempt % 4 < 3 and not is_named:
        return max(cases, key=_alignment) if attempt % 4 == 1 else cases[0]
    if fitting := [case for case in cases if case.sizes.get(name) == value]:
        return max(fitting, key=_alignment) if attempt % 2 else fitting[0]
    rows, size = _WHOLE_TILES[(attempt // 4 if name == DTYPE else attempt) % len(_WHOLE_TILES)]
    if is_named:
        pairs = _pairs(named[value])
        rows, size = pairs[(attempt - _TRIES[True]) % len(pairs)]
    allowed = op.allowed_sizes(plan.rank)
    first_axes = {param.dims[0].text for param in op.arrays if param.dims and len(param.dims) > 1}
    wishes = {axis: rows if axis in (*leading_names(plan.rank), *first_axes) else size for axis in allowed}
    if name != DTYPE:
        if not _can_have(op, name, value):
            return cases[0]  # The result then says that it was never judged.
        allowed[name], wishes[name] = allowed[name][allowed[name] == value], value
    sizes = affordable(op, allowed, wishes, name if name in allowed else None, {}, Rng(key))
    # Below every seed of the mapping, so that it is never taken for one.
    return cases[0].changed(sizes={**cases[0].recipe()["sizes"], **sizes}, seed=key >> 2)


def _pairs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Rows and other sizes. First with the usual rows, then with the fewest."""
    sizes = list(dict.fromkeys([*numbers[:_MOST_NAMED], math.lcm(*numbers[:2])]))
    return list(itertools.product([_WHOLE_TILES[-1][0], *sorted(sizes)], sizes))


def _targets(header: Header) -> Sequence[tuple[str, Any]]:
    return sorted(gaps(header, ()), key=lambda gap: gap[0] != DTYPE)


def _can_have(op: Op, name: str, size: int) -> bool:
    allowed = {**op.sizes, name: op.sizes[name][op.sizes[name] == size]}
    return (
        solve(allowed, op.requirements, {name: size, **{n: s for n, s in op.smallest.items() if n != name}})
        is not None
    )


def _alignment(case: Case) -> tuple[int, int]:
    powers = [size & -size for size in case.sizes.values()]
    return min(16, *powers, 16), sum(power.bit_length() for power in powers)
