"""Which launches `auto` also runs as compiled code.

Each kernel and config gets one aligned and one ragged launch, whatever they cost. Every launch earns a little
credit, which pays for more. Costs are rough seconds, worked out from sizes alone.
"""

from __future__ import annotations

import hashlib
import math
import re
import weakref
from dataclasses import dataclass

from gpuemu_core.sdk.kernels import Ration
from gpuemu_device.launches import Grid
from gpuemu_ptx.engine.layout import WARP
from gpuemu_triton.compiled.estimates import instructions, trips
from gpuemu_triton.compiled.specialisation import Specialisation
from gpuemu_triton.signatures import passed_arguments

_EARNED = 0.01
_TO_COMPILE, _TO_COMPILE_EACH = 0.1, 1e-3  # a kernel, and an instruction of it
_TO_RUN, _TO_RUN_EACH = 0.01, 2e-8  # a launch, and an instruction of a thread
_FEWEST_PROGRAMS, _LONGEST_RUN = 16, 0.05
# Code that shows nothing new must leave so many times its cost for code that does. A campaign repeats itself more.
_RESERVE, _CAMPAIGN_RESERVE = 2, 16
_ALIGNED_SHARE = 0.75
_MOST_TRIES = 2  # launches that are passed over for being tiny, or too ill-conditioned to compare
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the repr of a constexpr


@dataclass(frozen=True)
class _Code:
    name: str
    family: str  # With a config, the class of launches of which one is owed.
    traits: frozenset[str]  # what sets this code apart


_CODES: weakref.WeakKeyDictionary[Specialisation, _Code] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Grant:
    programs: int  # how many of the grid to run
    _ration: Ration
    _owed: str | None
    _shows: frozenset[str]

    def settle(self, *, is_conclusive: bool = True) -> None:
        """Not after a finding: the call may have been one whose verdict nobody sees."""
        self._ration.checked |= self._shows
        if self._owed and (is_conclusive or not _put_off(self._ration, self._owed)):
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
    code = _CODES.get(kernel) or _CODES.setdefault(kernel, _describe(kernel))
    owed, traits = _name(code.family, config), code.traits
    if ration.covers == "none" or (owed_only and owed in ration.checked):
        return None
    warps = kernel.options["num_warps"]
    size = instructions(kernel.program, warps)
    each = _TO_RUN_EACH * size * warps * WARP
    programs = max(_FEWEST_PROGRAMS, int(_LONGEST_RUN / each))
    total = math.prod(grid)
    cost = _TO_RUN + each * min(programs, total) * trips(kernel.program, longest_axis, total)
    is_compiled = code.name in ration.checked
    cost += 0 if is_compiled else _TO_COMPILE + _TO_COMPILE_EACH * size
    ration.credit += _EARNED
    is_new = not traits <= ration.checked
    is_owed = owed not in ration.checked
    if is_owed and ration.covers == "some" and total == 1:  # a campaign has larger cases to come
        is_owed = not _put_off(ration, owed)
    if not (is_owed or ration.covers == "all" or (ration.covers == "new" and is_new)):
        reserve = _CAMPAIGN_RESERVE if ration.covers == "some" else _RESERVE
        if ration.credit < cost * (1 if is_new else reserve):
            return None
        ration.credit -= cost
        if total == 1:
            return Grant(programs, ration, None, traits | {code.name})
    return Grant(programs, ration, owed, traits | {code.name})


def _put_off(ration: Ration, owed: str) -> bool:
    """Leaves what is owed to a later launch, unless that has been done too often."""
    if may_wait := ration.put_off.count(owed) < _MOST_TRIES:
        ration.put_off.append(owed)
    return may_wait


def _name(*parts: object) -> str:
    return hashlib.blake2s(_ADDRESS.sub("", ascii(parts)).encode(), digest_size=6).hexdigest()


def _describe(kernel: Specialisation) -> _Code:
    source = kernel.source
    own = source.fn.cache_key
    passed = [(path, type, bool(source.attrs.get(path))) for _, path, type in passed_arguments(source)]
    hints = [is_aligned for _, type, is_aligned in passed if type[0] in "iu" and type[1:] != "1"]
    pointers = [is_aligned for _, type, is_aligned in passed if type[0] == "*"]
    is_aligned = all(pointers) and (not hints or sum(hints) > _ALIGNED_SHARE * len(hints))
    constants = [(path, repr(value)) for path, value in source.constants.items()]
    options = [(name, kernel.options[name]) for name in ("num_warps", "num_stages", "num_ctas")]
    traits = [_name(own, *trait) for trait in (*passed, *constants, *options)]
    return _Code(_name(*traits, kernel.target.arch), _name(own, is_aligned), frozenset(traits))
