"""What a campaign should try, from the conditions and constants in a kernel's code."""

from __future__ import annotations

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from gpuemu_core.fuzz.guidance.history import History, Line
from gpuemu_core.fuzz.guidance.variables import AXES, DENSE, INNER, IS, RANK, names_in, parsed
from gpuemu_core.model.coverage import Constant

# How many judged cases each kind of target should have. A side of a test gets every dtype twice.
SIDE, _NAMED_SIZE, _EDGE = 6, 3, 2
# A block size that follows the row's gives its line another divisor for each power of two.
_MOST_DIVISORS = 2
_MOST_AXES, _MOST_TOGETHER = 4, 3
_TRIPS = range(2, 9)
_LONG_ROW, _VECTORS = 1024, (2, 4, 8)
_SMALL, _LIKELY_A_COUNT = 4, 2**13
_ORDERS = {ast.Lt: -1, ast.LtE: 1, ast.Gt: 1, ast.GtE: -1}  # the side of equality on which the answer differs


@dataclass(frozen=True)
class Target:
    line: Line
    goals: tuple[str, ...]  # all must hold
    wanted: int
    cases: frozenset[int]  # that came to its line
    is_optional: bool = False  # It may take a dealt case's place, but no case is added for it.

    @property
    def reason(self) -> str:
        file, line = self.line
        return f"{PurePath(file).name}:{line}" if line else file


def size_targets(history: History) -> list[Target]:
    found: list[Target] = []
    loose: dict[Constant, frozenset[int]] = {}
    explained: set[tuple[Line, float]] = set()
    divisors: dict[Line, int] = defaultdict(int)
    for (line, text), seen in sorted(history.conditions.items(), key=lambda each: -len(each[1])):
        cases, formulas, needs = frozenset(history.lines[line]), {}, set()
        for name in sorted(next(iter(seen.values()))):
            values = {at: each[name] for at, each in seen.items() if name in each}
            fitted = history.formula((line[0], name), history.named[line[0], name])
            if fitted := fitted or history.formula((line, text, name), values):
                formulas[name] = fitted[0]
                needs |= {f"{DENSE} == 1"} if fitted[1] else set()
        sides, edges, constants = _read(text, tuple(formulas.items()))
        explained |= {(line, number) for number in _numbers_of(text)} - {
            (line, value) for value, _ in constants
        }
        for value, divides in constants:
            if not _is_usual(value) or value >= _LIKELY_A_COUNT:
                loose[Constant(*line, value, "divisor" if divides else "size")] = cases
        is_plain_tile = _is_a_usual_division(text)
        divisors[line] += is_plain_tile
        if not is_plain_tile or divisors[line] <= _MOST_DIVISORS:
            found += [Target(line, (*goals, *needs), SIDE, cases, is_plain_tile) for goals in sides]
            found += [Target(line, (*goals, *needs), _EDGE, cases, is_plain_tile) for goals in edges]
            found += [Target(line, (goal, *needs), 1, cases, True) for goal in _trip_counts(sides[:1])]
    for each, came in history.constants.items():
        if each.role != "value" and ((each.file, each.line), each.value) not in explained:
            loose[each] = frozenset(came)
    # Optional targets are taken in order, and guesses from loose numbers would use up every place.
    return [
        *_half_aligned(history, loose),
        *_strided_batches(history),
        *found,
        *_from_constants(history, loose),
    ]


def _half_aligned(history: History, constants: Iterable[Constant]) -> Iterator[Target]:
    """Long rows that suit one width of vector and not the next, since such loads often begin past some length."""
    named = sorted(
        {
            int(each.value)
            for each in constants
            if each.role == "size" and _LONG_ROW < each.value <= _LIKELY_A_COUNT
        }
    )
    every = frozenset(range(len(history.rows)))
    for axis, bound, width in itertools.product(history.dims[:1], (_LONG_ROW, *named[-2:]), _VECTORS):
        goals = (f"{axis} % {2 * width} == {width}", f"{axis} > {bound}")
        yield Target(("a row's alignment", 0), goals, _EDGE, every, is_optional=True)


def _strided_batches(history: History) -> Iterator[Target]:
    """Leading axes can be taken for one only if their strides allow it, which no line need test."""
    taken, every = history.taken(), frozenset(range(len(history.rows)))
    batch = (f"{RANK} >= 2", f"{AXES[0]} > 1", f"{INNER} > 1")
    for layout in taken.layouts[1:] if max(taken.ranks) >= 2 else ():
        yield Target(("a strided batch", 0), (*batch, f"{IS}{layout} == 1"), 1, every, is_optional=True)


@functools.lru_cache(1024)
def _read(
    text: str, formulas: tuple[tuple[str, str], ...]
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]], list[tuple[int, bool]]]:
    """Goals for both sides of each comparison, where it decides the whole, and for its edges.

    Last come the numbers of comparisons that could not be put in a case's terms, and whether each divides.
    """
    sides: list[tuple[str, ...]] = []
    edges: list[tuple[str, ...]] = []
    constants: list[tuple[int, bool]] = []
    if parsed(text) is None:
        return sides, edges, constants
    known = {name: ast.parse(formula, mode="eval").body for name, formula in formulas}
    for comparison, context in _comparisons(ast.parse(text, mode="eval").body, ()):
        if (test := _restated(comparison, known)) is None:
            constants += _numbers(comparison)
        elif _varies(test):
            given = [
                each for part in context if (each := _restated(part, known)) is not None and _varies(each)
            ]
            around = tuple(map(ast.unparse, given))
            sides += [(ast.unparse(test), *around), (f"not ({ast.unparse(test)})", *around)]
            edges += [(*goals, *around) for goals in _edges(test)]
    return sides, edges, constants


def _comparisons(
    node: ast.expr, context: tuple[ast.expr, ...]
) -> Iterator[tuple[ast.expr, tuple[ast.expr, ...]]]:
    """Each with what the others must be for it to decide the answer."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            yield from _comparisons(inner, context)
        case ast.BoolOp(op=connective, values=parts):
            for part in parts:
                others = [other for other in parts if other is not part]
                if isinstance(connective, ast.Or):
                    # The entries of a table exclude each other anyway.
                    others = [
                        ast.UnaryOp(ast.Not(), other) for other in others if len(parts) <= _MOST_TOGETHER
                    ]
                yield from _comparisons(part, (*context, *others))
        case ast.Compare(left=left, ops=[_, _, *_] as ops, comparators=rest):
            pairs = zip([left, *rest], ops, rest, strict=False)
            yield from _comparisons(
                ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]), context
            )
        case ast.Compare():
            yield node, context
        case _:
            yield ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), context


def _restated(node: ast.expr, known: Mapping[str, ast.expr]) -> ast.expr | None:
    class Substitution(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return known.get(name.id, name)

    expression = parsed(ast.unparse(node))
    if expression is None or not expression.names <= known.keys():
        return None
    restated: ast.expr = Substitution().visit(ast.parse(expression.text, mode="eval").body)
    return restated


def _varies(node: ast.expr) -> bool:
    """Not if it only checks that two inputs agree in a size, as the op makes them."""
    match node:
        case ast.Compare(left=left, comparators=[right]) if ast.dump(left) == ast.dump(right):
            return False
        case ast.BoolOp(values=parts):
            return any(map(_varies, parts))
        case ast.UnaryOp(operand=inner):
            return _varies(inner)
    return bool(names_in([ast.unparse(node)]))


def _trip_counts(sides: Sequence[tuple[str, ...]]) -> list[str]:
    """A pipelined or unrolled loop may go wrong at one small number of trips alone."""
    match sides and ast.parse(sides[0][0], mode="eval").body:
        case ast.Compare(left=ast.BinOp(left=size, op=ast.Mod(), right=ast.Constant(value=int(tile)))) if (
            tile > _SMALL
        ):
            counts = [count for count in _TRIPS if count * tile <= _LIKELY_A_COUNT]
            return [f"cdiv({ast.unparse(size)}, {tile}) == {count}" for count in counts]
    return []


def _edges(test: ast.expr) -> Iterator[tuple[str, ...]]:
    match test:
        case ast.Compare(
            left=ast.BinOp(left=size, op=ast.Mod(), right=tile), ops=[ast.Eq() | ast.NotEq()]
        ) if _varies(size):
            n, block = f"({ast.unparse(size)})", f"({ast.unparse(tile)})"
            yield f"{n} % {block} == 1", f"{n} > {block}"
            yield f"{n} % {block} == {block} - 1", f"{n} > {block}"
            yield (
                ast.unparse(ast.Compare(test.left, [ast.Eq()], test.comparators)),
                f"{n} // {block} % 2 == 1",
                f"{n} > 2 * {block}",
            )
        case ast.Compare(left=left, ops=[order], comparators=[right]) if type(order) in _ORDERS:
            one, other = f"({ast.unparse(left)})", f"({ast.unparse(right)})"
            yield (f"{one} == {other}",)
            if not any(
                isinstance(each, ast.Constant) and isinstance(each.value, float) for each in ast.walk(test)
            ):
                step = _ORDERS[type(order)]
                yield (f"{one} == {other} + {step}",)
                # A count of blocks or splits is often right only at round numbers.
                if any(word in one + other for word in ("//", "cdiv")):
                    yield (f"{one} == {other} - {step}",)


@functools.lru_cache(1024)
def _numbers_of(text: str) -> list[int]:
    return [number for number, _ in _numbers(ast.parse(text, mode="eval").body)] if parsed(text) else []


def _numbers(node: ast.expr) -> list[tuple[int, bool]]:
    divisors = [
        each.right
        for each in ast.walk(node)
        if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod | ast.FloorDiv)
    ]
    return [
        (each.value, each in divisors)
        for each in ast.walk(node)
        if isinstance(each, ast.Constant) and type(each.value) is int
    ]


@functools.lru_cache(1024)
def _is_a_usual_division(text: str) -> bool:
    match parsed(text) and ast.parse(text, mode="eval").body:
        case ast.Compare(
            left=ast.BinOp(op=ast.Mod(), right=ast.Constant(value=int(tile))),
            comparators=[ast.Constant(value=0)],
        ):
            return tile & (tile - 1) == 0
    return False


def _is_usual(number: int) -> bool:
    """Dealt cases are full of these, and so is every kernel."""
    return any(near & (near - 1) == 0 for near in (number, number + 1))


def _from_constants(history: History, constants: Mapping[Constant, frozenset[int]]) -> Iterator[Target]:
    """Nothing says which size meets these, so each axis takes its turn."""
    axes = history.dims[:_MOST_AXES]
    whole = history.formula("elements", {at: row.elements for at, row in enumerate(history.rows)})
    by_line: dict[Line, list[Constant]] = defaultdict(list)
    for constant, cases in constants.items():
        number, line = int(constant.value), (constant.file, constant.line)
        if number < 2 or number != constant.value:
            continue
        by_line[line].append(constant)
        is_usual = _is_usual(number)
        counts = [f"({whole[0]})"] if whole and number >= _LIKELY_A_COUNT else []
        for axis in [*axes, *counts] if number > _SMALL or not is_usual else []:
            exact, past = _meeting(constant, axis)
            yield Target(line, exact, 1 if is_usual else _NAMED_SIZE, cases, is_usual)
            yield Target(line, past, 1, cases, is_usual)
    for line, together in by_line.items():
        cases = frozenset.intersection(*(constants[each] for each in together))
        is_usual = all(_is_usual(int(each.value)) for each in together)
        for goals in _combinations(together, axes) if 1 < len(together) <= _MOST_TOGETHER else ():
            yield Target(line, goals, 1, cases, is_usual)


def _meeting(constant: Constant, axis: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """On the number, and just past it."""
    number = int(constant.value)
    if constant.role == "divisor":
        return (f"{axis} % {number} == 0",), (f"{axis} % {number} == 1", f"{axis} > {number}")
    return (f"{axis} == {number}",), (
        f"{axis} > {number}",
        f"{axis} <= {number + max(1, number // _LIKELY_A_COUNT * 64)}",
    )


def _combinations(together: Sequence[Constant], axes: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Numbers of one line are likely to be tested at once."""
    for one, other in itertools.permutations(together, 2):
        number = int(other.value)
        for axis in axes if one.role == "divisor" and other.role == "size" else ():
            divisor = int(one.value)
            yield (
                (f"{axis} % {divisor} == {number}",)
                if number < divisor
                else (f"{axis} % {divisor} == 0", f"{axis} > {number}")
            )
    for one, other in itertools.combinations(together, 2):
        for first, second in itertools.permutations(axes[:_MOST_TOGETHER], 2):
            (on_one, past_one), (on_other, past_other) = _meeting(one, first), _meeting(other, second)
            yield (*on_one, *on_other)
            yield from [(*on_one, *past_other)] * (other.role == "size")
            yield from [(*past_one, *on_other)] * (one.role == "size")
