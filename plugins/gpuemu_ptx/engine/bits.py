"""A value with its undefined bits, and how arithmetic passes those on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuemu_device.llvm.builder import BITS, Val
from gpuemu_ptx.arithmetic.table import Operation
from gpuemu_ptx.syntax.model import Instruction


class Bits(NamedTuple):
    """Two integers of one width."""

    value: Val
    undefined: Val

    @property
    def is_defined(self) -> bool:
        """Known when compiling."""
        return self.undefined.name == "0"

    def map(self, move: Callable[[Val], Val]) -> Bits:
        """For what only moves bits, or fills with zeros."""
        value = move(self.value)
        return defined(value) if self.is_defined else Bits(value, move(self.undefined))

    def shifted(self, left: int) -> Bits:
        return self.map(lambda each: each << left if left > 0 else each >> -left)

    def to(self, type: str, signed: bool = False) -> Bits:
        return self.map(lambda each: each.to(type, signed))


def defined(value: Val) -> Bits:
    return Bits(value, value.like(0))


def derived(value: Val, *sources: Bits) -> Bits:
    """Each bit depends on the same bit of a source as wide, and on all of any other."""
    marks = [_as_wide(each.undefined, value.type) for each in sources if not each.is_defined]
    return Bits(value, _either(marks)) if marks else defined(value)


def smeared(value: Val, *sources: Bits) -> Bits:
    """Every bit depends on all of the sources."""
    marks = [Bits(each.value, each.undefined.ne(0)) for each in sources if not each.is_defined]
    return derived(value, *marks)


def joined(parts: Sequence[Bits]) -> Bits:
    """The first is the least significant."""
    width = BITS[parts[0].value.type]
    wide = [part.to(f"i{width * len(parts)}").shifted(at * width) for at, part in enumerate(parts)]
    return derived(_either([each.value for each in wide]), *wide)


def split(whole: Bits, count: int) -> list[Bits]:
    width = BITS[whole.value.type] // count
    return [whole.shifted(-at * width).to(f"i{width}") for at in range(count)]


def _either(values: Sequence[Val]) -> Val:
    result, *rest = values
    for each in rest:
        result |= each
    return result


def _as_wide(undefined: Val, type: str) -> Val:
    if undefined.type == type:
        return undefined
    return (undefined if undefined.type == "i1" else undefined.ne(0)).to(type, signed=True)


# How many of its first sources each of these only moves the bits of.
_MOVES = {"shl": 1, "shr": 1, "bfe": 1, "brev": 1, "szext": 1, "shf": 2, "prmt": 2, "bfi": 2}


def apply(instruction: Instruction, operation: Operation, sources: Sequence[Bits]) -> list[Bits]:
    """Exact where code masks, packs or selects, since what it discards that way is often undefined."""
    computed = operation.compute(*(each.value for each in sources))
    values = list(computed) if isinstance(computed, tuple) else [computed]
    if all(each.is_defined for each in sources):
        return [defined(value) for value in values]
    name, value = instruction.name, values[0]
    converts_integer = name == "cvt" and all(
        each[0] in "us" and each[1].isdigit() for each in instruction.modifiers
    )
    if count := _MOVES.get(name, converts_integer):
        moved = operation.compute(
            *(each.undefined for each in sources[:count]), *(each.value for each in sources[count:])
        )
        assert isinstance(moved, Val)
        return [derived(value, Bits(value, moved), smeared(value, *sources[count:]))]
    if name == "selp":
        yes, no, test = sources
        return [derived(value, Bits(value, test.value.select(yes.undefined, no.undefined)), test)]
    if name in ("and", "or"):
        first, second = ((each.value if name == "and" else ~each.value) | each.undefined for each in sources)
        return [Bits(value, (sources[0].undefined | sources[1].undefined) & first & second)]
    if name in ("mul", "mad") and operation.results[0][0] in "us" and len(values) == 1:
        first, second = (each.value | each.undefined for each in sources[:2])
        product = derived(value, *sources[:2])  # zero times any integer is zero
        product = Bits(value, (first.eq(0) | second.eq(0)).select(0, product.undefined))
        total = derived(value, product, *sources[2:])
        return [smeared(value, total) if "hi" in instruction.modifiers else _carried(total)]
    if name in ("add", "sub") and operation.results[0][0] in "us" and "x2" not in operation.results[0]:
        return [_carried(derived(each, *sources)) for each in values]
    if name == "lop3" and len(values) == 1:
        return [Bits(value, _either([other ^ value for other in _with_bits_flipped(operation, sources)]))]
    if name == "cvt" and operation.results[0].endswith("x2"):
        halves = split(sources[0], 2) if len(sources) == 1 else sources[::-1]
        parts = [
            smeared(part.value, half) for part, half in zip(split(defined(value), 2), halves, strict=True)
        ]
        return [Bits(value, joined(parts).undefined)]
    return [derived(each, *sources) for each in values]


def _carried(bits: Bits) -> Bits:
    """An undefined bit of a sum may carry into all above it."""
    return Bits(bits.value, bits.undefined | bits.value.like(0) - bits.undefined)


def _with_bits_flipped(operation: Operation, sources: Sequence[Bits]) -> list[Val]:
    choices = [
        [each.value] if each.is_defined else [each.value, each.value ^ each.undefined] for each in sources
    ]
    results = (operation.compute(*chosen) for chosen in itertools.product(*choices))
    return [each for each in results if isinstance(each, Val)]
