"""Choosing sizes: at the edges where tiles break, and small enough to be fast."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gpuemu_core.base.rng import Rng
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.model.solver import nearest, solve

_TINY = (1, 2, 3, 4, 5, 7, 8, 9)
_FEW = (1, 2, 3, 3, 4, 5, 7)
# Besides primes and 2^k ± 1, each pool has multiples of 8 or 16 that fill no tile: kernels often demand those.
_EDGES = (2, 3, 7, 13, 15, 17, 31, 33, 37, 40, 48, 63, 65, 96, 97, 100, 127, 129)
_TAILS = tuple(blocks * block + tail for block in (32, 64, 128) for blocks in (2, 3) for tail in (1, 16, 19))
_WIDE = (255, 257, 320, 509, 511, 513, 768, 1000, 1023, 1025, 1040, 1537, 2047, 2049)
_LONG = (4095, 4097, 5003, 5120, 8191, 8193, 12289, 16385, 32769, 65521, 65537, 65537)
_REGULAR = (16, 32, 64, 128, 256, 512, 1024)
# Head sizes and patch counts; hidden, feed-forward and vocabulary sizes of published language and vision models.
_MODEL_HEADS = (40, 48, 72, 77, 80, 96, 112, 160, 192, 197)
_MODEL_WIDTHS = (
    *(384, 576, 640, 768, 896, 960, 1152, 1280, 1408, 1536, 1600, 2048, 2304, 2560, 2880, 3072, 3584, 4096),
    *(4608, 5120, 5376, 6144, 7168, 8192, 11008, 12288, 13824, 14336, 18944, 28672, 32000, 50257),
)
_MODEL_OTHERS = (1, 2, 3, 4, 6, 8, 12, 14, 16, 20, 24, 28, 32, 40, 64, 80, 96)
# Every count of trailing zero bits is as likely, so that some tiles divide a size and others do not.
_BETWEEN = tuple(odd << shift for shift in range(9) for odd in range(3, 48, 2) if 8 < odd << shift < 8192)
_BETWEEN_OTHERS = (2, 3, 5, 6, 9, 10, 11, 12, 18, 20, 22, 24, 27, 36, 44, 50, 56, 72, 88, 104, 120, 144, 200)

# One axis as long as the op allows. Only a campaign that has tried the reference deals this class.
LONGEST = "longest"

# For each class, the sizes of the one axis in focus and of the others. A seed names it by position.
Classes = dict[str, tuple[Sequence[int], Sequence[int]]]
CLASSES: Classes = {
    "tiny": (_TINY, _TINY),
    "one": ((1,), _EDGES),
    "edges": (_EDGES[4:], _EDGES),
    "tail": (_TAILS, _EDGES + _TAILS[:6]),
    "wide": (_WIDE, _FEW + _EDGES[3:8]),
    "long": (_LONG, _FEW),
    "regular": (_REGULAR, (1, 2, 4, 8, *_REGULAR[:4], *_REGULAR[:4])),
    LONGEST: (_LONG[-1:], _FEW),
}
# By the version of the seed mapping.
CLASSES_BY_MAPPING: dict[int, Classes] = {
    1: CLASSES,
    2: {"model": (_MODEL_HEADS + _MODEL_WIDTHS, _MODEL_OTHERS), "between": (_BETWEEN, _BETWEEN_OTHERS)},
}
_POOLS = {name: pools for classes in CLASSES_BY_MAPPING.values() for name, pools in classes.items()}
LONG_CLASSES = ("long", "model", "between")

# Soft limits on one case. They keep a reference to a few milliseconds.
_ELEMENTS = 2**18
_MULTIPLIES = 2**24
_COST = 2**20 + 2**13
_LONGEST_ROOM = 4
_TILE = 128
# Without `cost`, an axis that is not the last may be a sequence, over which the reference is quadratic.
_INNER_AXIS = 4097


def draw_sizes(op: Op, shape_class: str, rank: int, rng: Rng, at_least: Mapping[str, int]) -> dict[str, int]:
    allowed = op.allowed_sizes(rank)
    free = [name for name, options in allowed.items() if len(options) > 1]
    longest = shape_class == LONGEST
    focus, whole = (
        longest_axis(op, rank, rng) if longest else (_choose_focus(op, free, shape_class, rng), False)
    )
    in_focus, others = _POOLS[shape_class]
    wishes = {}
    for name in sorted(rng.shuffled(list(allowed)), key=lambda name: name != focus):
        pool = in_focus if name == focus else _FEW if name.startswith(LEADING) and rank > 1 else others
        wish = _pick(allowed[name], pool, rng, reach_top=name == focus and shape_class == "long")
        wishes[name] = max(wish, at_least.get(name, 0))
    if longest and focus:
        top = int(allowed[focus][-1])
        wishes[focus] = top // _TILE * _TILE if whole and top > _TILE else top
    return affordable(op, allowed, wishes, focus, at_least, rng, longest=longest)


def last_axes(op: Op) -> set[str]:
    return {name for param in op.arrays for axis in (param.dims or ())[-1:] for name in axis.names}


def stretchable(op: Op, rank: int) -> list[str]:
    """The axes with too many sizes for a campaign to try them all: last axes first, and `...` last."""
    last = last_axes(op)
    axes = [name for name, options in op.allowed_sizes(rank).items() if len(options) > len(_LONG)]
    return sorted(axes, key=lambda name: (name not in last, name.startswith(LEADING)))


def longest_axis(op: Op, rank: int, rng: Rng) -> tuple[str | None, bool]:
    """Which axis is stretched, and whether only to a whole number of tiles: many kernels stop at 65,536."""
    axes = stretchable(op, rank)
    return (rng.choice(axes), rng.chance(0.5)) if axes else (None, False)


def affordable(
    op: Op,
    allowed: Mapping[str, np.ndarray],
    wishes: dict[str, int],
    focus: str | None,
    at_least: Mapping[str, int],
    rng: Rng,
    *,
    longest: bool = False,
) -> dict[str, int]:
    """The sizes nearest to the wishes that meet the op's constraints and keep a case quick.

    With `longest`, the limits are wider, and the reference's work is taken to be linear in the focus.
    """
    for _ in range(64):
        sizes = solve(allowed, op.requirements, wishes)
        if sizes is not None and not is_too_big(
            op, sizes, _LONGEST_ROOM if longest else 1, is_linear=longest
        ):
            break
        if not _shrink(wishes, allowed, focus, at_least, rng, keep_rows=not longest):
            break
    if sizes is None:
        sizes = {**dict.fromkeys(allowed, 1), **op.smallest}
    return {name: sizes[name] for name in allowed}


def _choose_focus(op: Op, free: list[str], shape_class: str, rng: Rng) -> str | None:
    """Last axes are where tiles and reductions run, so they come up most; `...` least."""
    last = last_axes(op)
    weighted = []
    for name in free:
        listed = len(op.allowed_sizes(0).get(name, _LONG * 2)) <= len(_LONG)
        minor = listed or name.startswith(LEADING)
        weighted += [name] * (1 if minor or shape_class == "one" else 6 if name in last else 3)
    return rng.choice(weighted) if weighted else None


def _pick(options: np.ndarray, pool: Sequence[int], rng: Rng, *, reach_top: bool) -> int:
    """A size from the pool if the op allows any, else one of the op's own."""
    if len(options) <= len(_LONG):
        return int(options[-1] if reach_top else options[rng.below(len(options))])
    if options[0] == 0 and pool[0] == 1 and rng.chance(0.3):
        return 0
    if reach_top and options[-1] != _LONG[-1] and rng.chance(0.3):
        return int(options[-1])
    inside = [size for size in pool if options[0] <= size <= options[-1]]
    if inside:
        return nearest(options, rng.choice(inside))
    if pool[0] > options[-1]:
        return int(options[-1 - rng.below(min(len(options) // 2, 40))])
    return nearest(options, int(options[0]) + rng.choice(pool) - 1)


def is_too_big(op: Op, sizes: Mapping[str, int], room: int = 1, *, is_linear: bool = False) -> bool:
    """`room` widens the limits. `is_linear` says that the reference pairs up no axis."""
    if op.elements(sizes) > _ELEMENTS * max(room, 2 if max(sizes.values(), default=0) > _WIDE[-1] else 1):
        return True
    batch = math.prod(size for name, size in sizes.items() if name.startswith(LEADING))
    if op.cost is not None:
        return bool(batch * int(op.cost(sizes)) > room * _COST)
    if is_linear:
        return math.prod(sizes.values()) > _MULTIPLIES
    rank = leading_rank(sizes)
    inner = {name for param in op.arrays for axis in param.axes(rank)[:-1] for name in axis.names}
    deepest = max((sizes[name] for name in inner if not name.startswith(LEADING)), default=1)
    like_attention = any(len(param.axes(rank)) > 2 for param in op.arrays) or (
        sum(len(param.axes(rank)) == 2 for param in op.arrays) > 2
    )
    if like_attention:
        shared = [name for name in inner if not name.startswith(LEADING)]
        pairs = math.prod(sizes[name] for name in inner) * max((sizes[name] for name in shared), default=1)
        return pairs > 4 * room * _COST or math.prod(sizes.values()) > room * _MULTIPLIES
    return deepest > room * _INNER_AXIS or math.prod(sizes.values()) > room * _MULTIPLIES


def _shrink(
    wishes: dict[str, int],
    allowed: Mapping[str, np.ndarray],
    focus: str | None,
    at_least: Mapping[str, int],
    rng: Rng,
    *,
    keep_rows: bool,
) -> bool:
    """Halve one wish, keeping it odd or even. The focus goes last; a size that the user listed, never."""

    def halved(name: str) -> int:
        size = wishes[name]
        half = size // 2 if size < 4 else size // 2 | 1 if size % 2 else size // 2
        return max(nearest(allowed[name], half), at_least.get(name, 0), min(1, size))

    can_shrink = [name for name in wishes if halved(name) < wishes[name]]
    others = [name for name in can_shrink if name != focus]
    if focus in can_shrink and len(allowed[focus]) > len(_LONG):
        # Keep a second row or head for as long as the focus is the real cost.
        others = [name for name in others if not keep_rows or wishes[name] > 3 or rng.chance(0.4)] or [focus]
    if not others:
        return False
    name = max(others, key=lambda name: wishes[name] / max(int(allowed[name][0]), 1))
    wishes[name] = halved(name)
    return True
