"""Seeds and strategies, as people write them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.model.values import ADVERSARIAL

# The top two bits of a case's seed, at most. Any change to what a seed gives needs a new number, beside these.
MAPPING_VERSION = 2
MAX_CONFIGS = 1024
HISTORIES = ("single", "repeated", "primed", "cold")
_BOUNDARY = ("tiny", "one", "edges", "edges", "tail", "tail", "tail", "wide", "wide", "long")
SHAPE_STRATEGIES = {
    "mixed": (*_BOUNDARY, "regular", "regular", "regular"),
    "boundary": _BOUNDARY,
    "regular": ("regular",),
}
VALUE_STRATEGIES = {"adversarial": ADVERSARIAL, "uniform": ("uniform",), "nan_injected": ("nan_injected",)}
BLIND = "blind"  # Beside those two: no case is steered.


def parse_seed(given: object) -> int:
    """Decimal or hex, with or without 0x, in any letter case."""
    text = str(given).strip().lower().replace("_", "")
    if re.fullmatch(r"[0-9]{1,20}", text):
        seed = int(text)
    elif re.fullmatch(r"0x[0-9a-f]{1,16}|[0-9a-f]{16}", text):
        seed = int(text, 16)
    else:
        seed = -1
    if not 0 <= seed < 1 << 64:
        raise UsageError(f"bad seed {given!r}: give a whole number from 0 to 2^64 - 1, such as 42 or 0x2a")
    return seed


def format_seed(seed: int) -> str:
    return f"0x{seed:016x}"


def parse_strategy(given: str | Sequence[str]) -> tuple[str, str]:
    """A shape strategy, a value strategy or one of each, as (shapes, values)."""
    names = _strategy_names(given)
    shapes = sorted({name for name in names if name in SHAPE_STRATEGIES}) or ["mixed"]
    values = sorted({name for name in names if name in VALUE_STRATEGIES}) or ["adversarial"]
    for chosen in (shapes, values):
        if len(chosen) > 1:
            raise UsageError(f"strategies {' and '.join(chosen)} exclude each other")
    return shapes[0], values[0]


def is_blind(given: str | Sequence[str]) -> bool:
    return BLIND in _strategy_names(given)


def deals_everything(given: str | Sequence[str]) -> bool:
    return parse_strategy(given) == parse_strategy(())


def canonical_strategy(given: str | Sequence[str]) -> str:
    return ",".join([*parse_strategy(given), *[BLIND] * is_blind(given)])


def _strategy_names(given: str | Sequence[str]) -> list[str]:
    words = re.split(r"[\s,+]+", (given if isinstance(given, str) else " ".join(given)).strip().lower())
    names = [{"nan": "nan_injected"}.get(word, word.replace("-", "_")) for word in words if word]
    known = [*SHAPE_STRATEGIES, *VALUE_STRATEGIES, BLIND, "default"]
    for name in names:
        if name not in known:
            raise unknown("strategy", name, known)
    return names
