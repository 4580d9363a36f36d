"""The mutation operators for CUDA C++. Each yields its changes to one function, whose comments are blank.

They read text, and take an operator with a space on each side for a comparison and not for a template's bracket.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.mutation.cuda.excerpts import arguments, closing, operands

_FLIPS = {
    "<": ("<=", ">"),
    "<=": ("<", ">="),
    ">": (">=", "<"),
    ">=": (">", "<="),
    "==": ("!=",),
    "!=": ("==",),
}
_INTEGER = re.compile(r"\s*(?:const\s+)?(?:int|unsigned|size_t|u?int\d+_t|index_t)\s+(\w+)\s*")
_FLOAT = r"(?:float|T|acc\w*)"
_ZERO = re.compile(rf"(?<![\w.])(0\.0*f?(?![\w.])|{_FLOAT}\(0\)|static_cast<(?!int)\w+>\(0\))")
_LOWEST = re.compile(
    r"-INFINITY|-std::numeric_limits<\w+>::infinity\(\)|std::numeric_limits<\w+>::lowest\(\)"
)


@dataclass(frozen=True)
class Change:
    variant: str
    start: int
    end: int
    # `{}` stands for the text that is replaced.
    instead: str

    def apply(self, text: str) -> str:
        """Every line stays where it was, so that a finding names the line of the installed file."""
        old = text[self.start : self.end]
        new = self.instead.replace("{}", old)
        return text[: self.start] + new + "\n" * (old.count("\n") - new.count("\n")) + text[self.end :]


def _comparisons(code: str) -> list[re.Match[str]]:
    """Not those that define a constant."""
    constants = [range(*found.span()) for found in re.finditer(r"\bconstexpr\b[^;{]*", code)]
    return [
        found
        for found in re.finditer(r"(?<=\s)([<>]=?|[=!]=)(?=\s)", code)
        if not any(found.start() in span for span in constants)
    ]


def _openings(code: str, name: str) -> list[int]:
    return [found.end() - 1 for found in re.finditer(rf"\b(?:{name})\s*\(", code)]


def drop_mask(code: str) -> Iterator[Change]:
    """A check gets the answer that it has within bounds. A loop's own test is no check."""
    loops = [range(at, closing(code, at)) for at in _openings(code, "for|while")]
    for found in _comparisons(code):
        if found[0] not in ("==", "!=") and not any(found.start() in loop for loop in loops):
            start, end = operands(code, *found.span())
            is_within = found[0].startswith("<") or code[found.end() : end].strip() == "0"
            yield Change("check", start, end, f"{str(is_within).lower()} ")
    for name in re.findall(r"\bbool (\w+) = [^;]* <=? ", code):
        for found in re.finditer(rf"\bif \(({name})\)", code):
            yield Change("guard", *found.span(1), "true")


def change_other(code: str) -> Iterator[Change]:
    """A wrong identity, or a wrong value for what lies out of bounds."""
    for found in _ZERO.finditer(code):
        yield Change("to 1", *found.span(), re.sub(r"\b0", "1", found[0], count=1))
    for found in _LOWEST.finditer(code):
        yield Change("to 0", *found.span(), "0.0f")
    for found in re.finditer(r"(?<= = )(init|identity\w*)(?=;)", code):
        yield Change("plus 1", *found.span(), "{} + 1")


def flip_comparison(code: str) -> Iterator[Change]:
    for found in _comparisons(code):
        for flipped in _FLIPS[found[0]]:
            yield Change(f"to {flipped}", *found.span(), flipped)


def swap_strides(code: str) -> Iterator[Change]:
    """Neighbouring integer parameters whose names share a word; and the two axes of an index that has both."""
    signature = _openings(code[: code.index("{")], r"\w+")
    spans = arguments(code, signature[-1]) if signature else []
    for one, other in itertools.pairwise(_INTEGER.fullmatch(code, *span) for span in spans):
        if one and other and set(one[1].split("_")) & set(other[1].split("_")):
            swapped = other[1] + code[one.end(1) : other.start(1)] + one[1]
            yield Change(f"{one[1]} and {other[1]}", one.start(1), other.end(1), swapped)
    for found in re.finditer(r"\b(threadIdx|blockIdx)\.([xy])\b", code):
        if (axis := f"{found[1]}.{'y' if found[2] == 'x' else 'x'}") in code:
            yield Change(f"to {axis}", *found.span(), axis)


def shift_bound(code: str) -> Iterator[Change]:
    for found in _comparisons(code):
        # One up is the flip of < to <=. Adding on the left keeps an unsigned limit from wrapping.
        if found[0] in ("<", "<="):
            yield Change("limit - 1", *found.span(), "+ 1 {}")
    for found in re.finditer(r"\bfor \([^;=]*= ([^;]+);", code):
        yield Change("start + 1", *found.span(1), "({}) + 1")
    for opening in _openings(code, "min"):
        for sign in "-+":
            yield Change(f"cap {sign} 1", *arguments(code, opening)[-1], f"({{}}) {sign} 1")


def narrow_accumulator(code: str) -> Iterator[Change]:
    """Round a running sum to the tensors' element type after each addition."""
    for found in re.finditer(r"\b(\w+)((?:\[\w+\])*) \+= [^;{]+(?=;)", code):
        if re.search(rf"\b{_FLOAT} {found[1]}\b", code):
            total = found[1] + found[2]
            yield Change("loop", *found.span(), f"{{}}, {total} = element({total})")


def drop_barrier(code: str) -> Iterator[Change]:
    for found in re.finditer(r"\b__sync(threads|warp)\(\)", code):
        yield Change(found[1], *found.span(), "")


def shift_shuffle(code: str) -> Iterator[Change]:
    """Read from a lane that is twice or half as far."""
    for name, position in ((r"__shfl_(?:up|down|xor)_sync", 2), (r"WARP_SHFL_(?:UP|DOWN|XOR)", 1)):
        for opening, sign in itertools.product(_openings(code, name), "*/"):
            yield Change(f"offset {sign} 2", *arguments(code, opening)[position], f"({{}}) {sign} 2")


OPERATORS: dict[str, Callable[[str], Iterator[Change]]] = {
    operator.__name__: operator
    for operator in (
        drop_mask,
        change_other,
        flip_comparison,
        swap_strides,
        shift_bound,
        narrow_accumulator,
        drop_barrier,
        shift_shuffle,
    )
}
