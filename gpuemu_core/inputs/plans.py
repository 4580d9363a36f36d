"""Seeds. A case's seed holds its whole plan, so the op and the seed alone give its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.rng import Rng, derive, splitmix
from gpuemu_core.inputs.shapes import CLASSES_BY_MAPPING
from gpuemu_core.model.layouts import EVERYDAY, LAYOUTS
from gpuemu_core.model.op import MAX_RANK, Op
from gpuemu_core.model.seeds import (
    HISTORIES,
    MAX_CONFIGS,
    SHAPE_STRATEGIES,
    VALUE_STRATEGIES,
    format_seed,
    parse_strategy,
)
from gpuemu_core.model.values import FAMILIES

T = TypeVar("T")


# The mappings differ only in their shape classes.
_FIELDS: dict[int, dict[str, tuple[int, Sequence[object]]]] = {
    version: {
        "dtype": (4, dtypes.NAMES),
        "shape_class": (3, tuple(classes)),
        "family": (5, tuple(FAMILIES)),
        "layout": (3, (*LAYOUTS, "assorted")),
        "history": (2, HISTORIES),
        "rank": (2, range(MAX_RANK + 1)),
        "config": (10, range(MAX_CONFIGS)),
    }
    for version, classes in CLASSES_BY_MAPPING.items()
}
_VERSIONS = {name: version for version, classes in CLASSES_BY_MAPPING.items() for name in classes}
FIRST_SEED = 1 << 62  # No mapping gives a smaller one.
_PLAN_BITS = sum(width for width, _ in _FIELDS[1].values())
ENTROPY_BITS = 62 - _PLAN_BITS

_HISTORY_MIX = ("single",) * 4 + ("repeated", "primed", "cold")


@dataclass(frozen=True)
class Plan:
    entropy: int
    dtype: str
    shape_class: str
    family: str
    layout: str
    history: str
    rank: int
    config: int


def pack(plan: Plan) -> int:
    packed, version = 0, _VERSIONS[plan.shape_class]
    for name, (width, options) in _FIELDS[version].items():
        packed = packed << width | options.index(getattr(plan, name))
    return version << 62 | plan.entropy << _PLAN_BITS | packed ^ _whitening(plan.entropy)


def unpack(seed: int) -> Plan:
    entropy = seed >> _PLAN_BITS & (1 << ENTROPY_BITS) - 1
    packed = seed & (1 << _PLAN_BITS) - 1 ^ _whitening(entropy)
    if seed >> 62 not in _FIELDS:
        raise _not_a_seed(seed)
    fields = {}
    for name, (width, options) in reversed(_FIELDS[seed >> 62].items()):
        index, packed = packed & (1 << width) - 1, packed >> width
        if index >= len(options):
            raise _not_a_seed(seed)
        fields[name] = options[index]
    return Plan(entropy, **fields)  # type: ignore[arg-type]


def case_seed(op: Op, campaign_seed: int, index: int, strategy: str | Sequence[str] = "default") -> int:
    """The seed of a campaign's case number `index`, independent of every other case."""
    shapes, values = parse_strategy(strategy)
    key = derive(campaign_seed, "".join(op.signature.split()))

    def dealt(label: str, deck: Sequence[T]) -> T:
        # Dealing from shuffled decks covers every entry early, without tying one choice to another.
        return Rng(key, label, index // len(deck)).shuffled(deck)[index % len(deck)]

    unusual = [layout for layout in op.layouts if layout != "contiguous"]
    layouts = ["contiguous"] * (len(unusual) + 3) if "contiguous" in op.layouts else []
    layouts += unusual + (["assorted"] if set(EVERYDAY) <= set(op.layouts) else [])
    return pack(
        Plan(
            entropy=derive(key, index) >> 64 - ENTROPY_BITS,
            dtype=dealt("dtype", op.dtypes),
            shape_class=dealt("shape", SHAPE_STRATEGIES[shapes]),
            family=dealt("family", VALUE_STRATEGIES[values]),
            layout=dealt("layout", layouts),
            history=dealt("history", _HISTORY_MIX),
            rank=dealt("rank", op.ranks),
            config=index % MAX_CONFIGS,
        )
    )


def _not_a_seed(seed: int) -> UsageError:
    advice = "; a steered case is made only from its stored failure" * (seed < FIRST_SEED)
    return UsageError(f"{format_seed(seed)} is not the seed of a case that this gpuemu can make{advice}")


def _whitening(entropy: int) -> int:
    return splitmix(entropy) >> 64 - _PLAN_BITS
