"""The instructions that record coverage. Each sets bytes of its site, and does nothing in a launch with no marks."""

from __future__ import annotations

from gpuemu_core.sdk.kernels import OUTCOMES
from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import LANES
from gpuemu_triton.engine.native.steps import Step, instruction

MOST_TRIPS = OUTCOMES["loop"].index("more trips")
_REMAINDER, _NO_REMAINDER = (OUTCOMES["loop"].index(name) for name in ("remainder", "no remainder"))
_ALL_ON, _PARTLY_OFF, _ALL_OFF = (
    OUTCOMES["mask"].index(name) for name in ("all on", "partly off", "all off")
)


def _site(step: Step) -> tuple[Val, Val]:
    """Whether the launch has marks, and where the site's are."""
    marks = step.register().load("i64")
    return marks.ne(0), marks + step.word()


def _set(address: Val) -> None:
    address.store(address.fn.constant("i8", 1))


@instruction
def lanes(step: Step, is_mask: bool) -> None:
    """Further operands: a count, which is a power of two, and so many booleans."""
    fn, (is_wanted, site) = step.fn, _site(step)
    count, flags = step.word(), step.register()
    with fn.when(is_wanted):
        on, off = (fn.variable(fn.constant("i8", 0).splat(LANES)) for _ in range(2))
        with fn.loop(count, LANES) as index:
            vector = (flags + index).load("i8", LANES)
            on.set(on.get() | vector)
            off.set(off.get() | vector ^ 1)
        present = step.within(fn.word(0), count)
        some_on, some_off = ((each.get().ne(0) & present).any() for each in (on, off))
        if is_mask:
            _set(site + some_on.select(some_off.select(_PARTLY_OFF, _ALL_ON), _ALL_OFF))
        else:
            _set(site + (~some_on).to("i64"))
            _set(site + some_off.to("i64"))


@instruction
def trips(step: Step, type: str, signed: bool) -> None:
    """Further operands: a loop's start, stop and step."""
    is_wanted, site = _site(step)
    start, stop, stride = (step.register().load(type).to("i64", signed=signed) for _ in range(3))
    with step.fn.when(is_wanted):
        span = stop - start
        first, second, third = ((span > stride * earlier).to("i64") for earlier in range(MOST_TRIPS))
        _set(site + first + second + third)


@instruction
def remainder(step: Step, type: str) -> None:
    """Further operands: the start and the end of what a loop steps through, and its step."""
    is_wanted, site = _site(step)
    start, stop, stride = (step.register().load(type).to("i64", signed=True) for _ in range(3))
    with step.fn.when(is_wanted & (stop > start) & (stride > 0)):
        _set(site + ((stop - start) % stride).eq(0).select(_NO_REMAINDER, _REMAINDER))
