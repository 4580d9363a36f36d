"""Which launches `auto` also runs as compiled code.

Each kernel and config gets one aligned and one ragged launch, whatever they cost. Every launch earns a little
credit, which pays for more. Costs are rough seconds, worked out from sizes alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from gpuemu_core.sdk.kernels import Ration
from gpuemu_device.launches import Grid
from gpuemu_ptx.engine.layout import WARP
from gpuemu_triton.compiled.estimates import instructions, trips
from gpuemu_triton.compiled.specialisation import Specialisation
from gpuemu_triton.signatures import passed_arguments

_OPENING_CREDIT, _EARNED = 1.0, 0.01
_TO_COMPILE, _TO_COMPILE_EACH = 0.1, 1e-3  # a kernel, and an instruction of it
_TO_RUN, _TO_RUN_EACH = 0.01, 2e-8  # a launch, and an instruction of a thread
_FEWEST_PROGRAMS, _LONGEST_RUN = 16, 0.05
_RESERVE = 2  # code that shows nothing new must leave this many times its cost for code that does
_ALIGNED_SHARE = 0.75
_MOST_TRIES = 2  # launches that are passed over for being tiny, or too ill-conditioned to compare


@dataclass(frozen=True)
class Grant:
    programs: int  # how many of the grid to run
    _ration: Ration
    _owed: Hashable
    _shows: frozenset[Hashable]

    def settle(self, *, is_conclusive: bool = True) -> None:
        """Not after a finding: the call may have been one whose verdict nobody sees."""
        self._ration.checked |= self._shows
        if is_conclusive or not _put_off(self._ration, self._owed):
            self._ration.checked.add(self._owed)


def grant(
    ration: Ration,
    kernel: Specialisation,
    grid: Grid,
    longest_axis: int,
    config: str | None,
    *,
    owed_only: bool = False,
) -> Grant | None:
    assert kernel.program is not None
    owed, traits = _traits(kernel, config)
    if ration.covers == "none" or (owed_only and owed in ration.checked):
        return None
    warps = kernel.options["num_warps"]
    size = instructions(kernel.program, warps)
    each = _TO_RUN_EACH * size * warps * WARP
    programs = max(_FEWEST_PROGRAMS, int(_LONGEST_RUN / each))
    total = math.prod(grid)
    cost = _TO_RUN + each * min(programs, total) * trips(kernel.program, longest_axis, total)
    is_compiled = kernel in ration.checked
    cost += 0 if is_compiled else _TO_COMPILE + _TO_COMPILE_EACH * size
    ration.credit += _EARNED
    is_new = not traits <= ration.checked
    is_owed = owed not in ration.checked
    if is_owed and ration.covers == "some" and total == 1:  # a campaign has larger cases to come
        is_owed = not _put_off(ration, owed)
    if not (is_owed or ration.covers == "all" or (ration.covers == "new" and is_new)):
        if ration.credit + _OPENING_CREDIT < cost * (1 if is_new else _RESERVE):
            return None
        ration.credit -= cost
        owed = owed if total > 1 else None
    return Grant(programs, ration, owed, frozenset({kernel, *traits}))


def _put_off(ration: Ration, owed: Hashable) -> bool:
    """Leaves what is owed to a later launch, unless that has been done too often."""
    tries = sum((owed, number) in ration.checked for number in range(_MOST_TRIES))
    ration.checked.add((owed, tries))
    return tries < _MOST_TRIES


def _traits(kernel: Specialisation, config: str | None) -> tuple[Hashable, set[Hashable]]:
    """The class of launches of which one is owed, and what sets this one's code apart."""
    source = kernel.source
    own = source.fn.cache_key
    passed = [(path, type, bool(source.attrs.get(path))) for _, path, type in passed_arguments(source)]
    hints = [is_aligned for _, type, is_aligned in passed if type[0] in "iu" and type[1:] != "1"]
    pointers = [is_aligned for _, type, is_aligned in passed if type[0] == "*"]
    is_aligned = all(pointers) and (not hints or sum(hints) > _ALIGNED_SHARE * len(hints))
    constants = [(path, repr(value)) for path, value in source.constants.items()]
    options = [(name, kernel.options[name]) for name in ("num_warps", "num_stages", "num_ctas")]
    return (own, config, is_aligned), {(own, *trait) for trait in (*passed, *constants, *options)}
