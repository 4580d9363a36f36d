"""Cases that make sums long and one-sided, for a kernel that is seen to add in half precision."""

from __future__ import annotations

from gpuemu_core.base import dtypes
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.plans import ENTROPY_BITS, Plan, pack
from gpuemu_core.model.op import Op
from gpuemu_core.model.seeds import MAX_CONFIGS

# Their numbers in a campaign begin here, past any that can be asked for.
FIRST_LONG_SUM = 2**21
# Equal or same-sign terms stall a narrow sum, and large ones overflow float16.
_FAMILIES = ("constant", "large_mean", "positive")
_DRAWS = 16


def long_sum_seed(op: Op, campaign_seed: int, number: int) -> int:
    """An ordinary seed: of a few long cases, the longest along the axis whose turn it is."""
    rank = next((rank for rank in op.ranks if rank), 0)
    axes = [name for name, sizes in op.allowed_sizes(rank).items() if len(sizes) > 1] or [""]
    narrow = [name for name in op.dtypes if dtypes.is_float(name) and dtypes.unit(name) > dtypes.FLOAT32_UNIT]
    # Along a stride of 0 every row is the same, the upstream gradient's too.
    layouts = [name for name in ("contiguous", "broadcast") if name in op.layouts] or op.layouts
    rng = Rng(campaign_seed, "long sum", number)
    turn, axis = divmod(number, len(axes))
    choices = narrow or op.dtypes
    dtype, family = choices[turn % len(choices)], _FAMILIES[turn % len(_FAMILIES)]
    plan = (dtype, "long", family, rng.choice(layouts), "single", rank, number % MAX_CONFIGS)
    seeds = [
        pack(Plan(derive(campaign_seed, "long sum", number, draw) >> 64 - ENTROPY_BITS, *plan))
        for draw in range(_DRAWS)
    ]
    return max(seeds, key=lambda seed: Case.from_seed(op, seed).sizes.get(axes[axis], 0))
