"""An opcode taken apart, and what a family of instructions makes of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from gpuemu_device.llvm.builder import BITS as LLVM_BITS
from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.syntax.model import BITS


@dataclass(frozen=True)
class Operation:
    """Every value in and out is an integer of raw bits, as wide as its PTX type."""

    sources: tuple[str, ...]
    results: tuple[str, ...]  # two for `p|q`, of which the instruction may name only the first
    compute: Callable[..., Val | tuple[Val, ...]]
    reads_carry: bool = False  # the flag is then one more, last, argument
    writes_carry: bool = False  # and one more, last, result


# A modifier that PTX cannot spell: nothing will look at the bits of a float32 result that is a NaN.
ANY_NAN = "any NaN"


class UnknownForm(Exception):
    pass


class Form:
    """A family takes the modifiers that it implements. Any that are left make the form unknown."""

    def __init__(self, name: str, modifiers: Iterable[str], selectors: Sequence[str]) -> None:
        self.name = name
        self.left = list(modifiers)
        self.selectors = selectors  # of each operand, the destination first
        self.any_nan = self.has(ANY_NAN)

    def has(self, modifier: str) -> bool:
        return bool(self.choice((modifier,), ""))

    def choice(self, options: Collection[str], default: str | None = None) -> str:
        """The first modifier that is among the options."""
        for modifier in self.left:
            if modifier in options:
                self.left.remove(modifier)
                return modifier
        if default is None:
            raise UnknownForm
        return default


Family = Callable[[Form], Operation]


def require(condition: object) -> None:
    if not condition:
        raise UnknownForm


def uniform(type: str, arity: int, compute: Callable[..., Val]) -> Operation:
    return Operation((type,) * arity, (type,), compute)


def is_signed(type: str) -> bool:
    return type[0] == "s"


def llvm_type(type: str) -> str:
    return f"i{BITS[type]}"


def split(whole: Val, count: int) -> list[Val]:
    """Equal parts, lowest first."""
    width = LLVM_BITS[whole.type] // count
    return [(whole >> width * index if index else whole).to(f"i{width}") for index in range(count)]


def join(parts: Sequence[Val]) -> Val:
    width = LLVM_BITS[parts[0].type]
    wide = [part.to(f"i{width * len(parts)}") for part in parts]
    return reduce(operator.or_, (part << width * index if index else part for index, part in enumerate(wide)))


def by_element(type: str, compute: Callable[..., Val]) -> Callable[..., Val]:
    """Extends a function of single elements to the pairs of an `x2` type."""
    if not type.endswith("x2"):
        return compute
    return lambda *pairs: join(list(map(compute, *(split(pair, 2) for pair in pairs))))
