"""Which seeds a campaign runs: the dealt ones, some of them aimed, and each axis at its largest size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from gpuemu_core.base.errors import BrokenReference, Undefined, UsageError
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.pairings import aimed
from gpuemu_core.inputs.plans import ENTROPY_BITS, Plan, case_seed, pack, unpack
from gpuemu_core.inputs.shapes import LONG_CLASSES, LONGEST, last_axes, longest_axis, stretchable
from gpuemu_core.model.op import Op
from gpuemu_core.model.seeds import parse_strategy
from gpuemu_core.model.signature import leading_rank
from gpuemu_core.model.solver import solve
from gpuemu_core.model.values import ADVERSARIAL
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.plugin.adapter import Adapter, Arithmetic

PLAIN_CASES = 8  # A campaign begins with the usual rank and the sizes at which most faults show.
_WIDER = ("model", "between", *[None] * 6)
_EVERY, _LAPS_PER_TAIL = 16, 4
_TRIAL_SIZES = (96, 192)
_QUICK, _TOO_LARGE = 2**22, 2**25
_SURELY_FITS = 512
# Values that tell one position from another.
_FIRST_FAMILY, _LATER_FAMILIES = "ends", ("rising", "gaussian", "positive", "sorted")


def campaign_seed(op: Op, adapter: Adapter, seed: int, index: int, strategy: str) -> int:
    dealt = case_seed(op, seed, index, strategy)
    shapes, values = parse_strategy(strategy)
    if shapes == "regular":
        return dealt
    if may_be_longest(index) and (
        longest := _longest(op, adapter, dealt, index // _EVERY, values == "adversarial")
    ):
        return longest
    plan = unpack(dealt)
    if shapes == "mixed" and index >= PLAIN_CASES:
        lap, place = divmod(index, len(_WIDER))
        plan = replace(plan, shape_class=Rng(seed, "wider", lap).shuffled(_WIDER)[place] or plan.shape_class)
    return within_memory(op, adapter, pack(aimed(op, plan, index // len(ADVERSARIAL))))


def may_be_longest(index: int) -> bool:
    return index % _EVERY == _EVERY - 1


def _longest(op: Op, adapter: Adapter, dealt: int, turn: int, adversarial: bool) -> int | None:
    """Left to the deal, one campaign in three would never pass 65,536 on any axis."""
    rank = next((rank for rank in op.ranks if rank), 0)
    if not (axes := stretchable(op, rank)):
        return None
    # Each axis once, then the last axes again: they are where tiles and reductions run.
    again = [axis for axis in axes if axis in last_axes(op)] or axes
    first = turn < len(axes)
    axis = axes[turn] if first else again[(turn - len(axes)) % len(again)]
    plan = replace(unpack(dealt), shape_class=LONGEST, rank=rank, history="single")
    if "contiguous" in op.layouts:
        plan = replace(plan, layout="contiguous")
    if first and "float32" in op.dtypes:
        plan = replace(plan, dtype="float32")  # It has the tightest budget.
    if adversarial:
        plan = replace(plan, family=_FIRST_FAMILY if first else _LATER_FAMILIES[turn % len(_LATER_FAMILIES)])
    case = _stretched(op, plan, axis, whole=not first and turn % _LAPS_PER_TAIL > 0)
    if case.sizes[axis] <= op.allowed_sizes(rank)[axis][-1] // 2:
        # It is as costly as a case may be, so once is enough. An earlier axis may be tied to this one.
        earlier = (_stretched(op, plan, other, whole=False) for other in axes[:turn])
        if not first or any(each.sizes[axis] >= case.sizes[axis] for each in earlier):
            return None
    demand = _demand(case, axis, adapter)
    return case.seed if demand and not demand.loops and demand.elements <= _QUICK else None


def _stretched(op: Op, plan: Plan, axis: str, *, whole: bool) -> Case:
    seeds = (pack(replace(plan, entropy=derive(plan.entropy, draw) >> 64 - ENTROPY_BITS)) for draw in count())
    return Case.from_seed(
        op, next(s for s in seeds if longest_axis(op, plan.rank, Rng(s, "sizes")) == (axis, whole))
    )


def within_memory(op: Op, adapter: Adapter, seed: int) -> int:
    """The seed, with a shorter axis if the reference pairs up the long one: 65,537 squared is 34 GB."""
    if unpack(seed).shape_class not in LONG_CLASSES or op.builtin or op.cost:
        return seed
    return seed if fits_in_memory(Case.from_seed(op, seed), adapter) else shortened(seed)


def fits_in_memory(case: Case, adapter: Adapter) -> bool:
    axis = max(case.sizes, key=case.sizes.__getitem__, default=None)
    demand = _demand(case, axis, adapter) if axis and case.sizes[axis] > _SURELY_FITS else None
    return not demand or demand.elements <= _TOO_LARGE


def shortened(seed: int) -> int:
    plan = unpack(seed)
    return pack(replace(plan, shape_class="wide")) if plan.shape_class in (*LONG_CLASSES, LONGEST) else seed


@dataclass(frozen=True)
class _Demand:
    loops: bool = False  # the reference takes more steps as the axis grows
    elements: float = 0  # of its largest intermediate


def _demand(case: Case, axis: str, adapter: Adapter) -> _Demand | None:
    """Projected from two small runs of the reference. None if they say nothing."""
    op = case.op
    if op.builtin or op.cost or case.sizes[axis] <= _TRIAL_SIZES[-1]:
        return _Demand()
    if op.reference is None:
        return None
    try:
        (small, few, least), (large, many, most) = (_work(case, axis, n, adapter) for n in _TRIAL_SIZES)
    except (BrokenReference, Undefined, UsageError):
        return None
    if large <= small:
        return None
    power = math.log(most / least) / math.log(large / small)
    return _Demand(many > few, most * (case.sizes[axis] / large) ** power)


def _work(case: Case, axis: str, wish: int, adapter: Adapter) -> tuple[int, int, int]:
    """The axis's size, the reference's steps, and the elements of its largest intermediate."""
    op, steps = case.op, [1]
    allowed = op.allowed_sizes(leading_rank(case.sizes))
    sizes = solve(allowed, op.requirements, {**case.sizes, axis: wish}) or case.sizes

    def note(shape: tuple[int, ...]) -> np.ndarray:
        steps.append(math.prod(shape))
        return np.ones(shape)

    problem = forward_problem(op, case.changed(sizes=sizes).inputs, adapter)
    problem.function(problem.wide, Arithmetic(jitter=note, sees=steps.append))
    return sizes[axis], len(steps), max(steps)
