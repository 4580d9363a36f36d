"""The CUDA operators make the changes that they name, and a campaign runs what they made."""

from dataclasses import replace
from pathlib import Path

import pytest

import gpuemu
from benchmarks.mutation.cuda.excerpts import code_of
from benchmarks.mutation.cuda.operators import OPERATORS
from benchmarks.mutation.cuda.subject import CudaSubject, Extension
from benchmarks.mutation.testing import Bench

HEADER = Path(__file__).with_name("row_sum.cuh")
EXTENSION = Extension(HEADER, ["row_sum"], HEADER.with_suffix(".cu"), ["bfloat16"])


def row_sum(x):
    y = x.new_empty(len(x))
    EXTENSION.launch([x, y], [*x.shape, *x.stride()])
    return y


ROW_SUM = CudaSubject(
    "row_sum",
    row_sum,
    gpuemu.Op("x[B, H] -> [B]", lambda x: x.sum(1), dtypes=["bfloat16"]),
    EXTENSION,
    {"B": 4, "H": 64},
    {"B": 3, "H": 50},
)
MUTANTS = list(ROW_SUM.mutants())


def mutant(operator, line):
    return next(each for each in MUTANTS if (each.operator, each.line) == (operator, line))


@pytest.mark.parametrize(
    ("operator", "line", "becomes"),
    [
        ("drop_mask", 9, "is_inside = true ;"),
        ("drop_mask", 10, "if (true) total"),
        ("drop_mask", 15, "if (false ) return"),
        ("change_other", 6, "total = 1.f;"),
        ("flip_comparison", 9, "at <= width;"),
        ("flip_comparison", 13, "lane != 0"),
        ("swap_strides", 2, "int64_t column_stride, int64_t row_stride, int width"),
        ("swap_strides", 5, "lane = threadIdx.y, warp = threadIdx.y"),
        ("shift_bound", 9, "at + 1 < width;"),
        ("shift_bound", 12, "lanes = (16) + 1;"),
        ("narrow_accumulator", 10, "column_stride], total = element(total);"),
        ("drop_barrier", 14, "  ;"),
        ("shift_shuffle", 12, "total,( lanes) * 2)"),
    ],
)
def test_an_operator_changes_the_line_that_it_names_and_no_other(operator, line, becomes):
    old, new = HEADER.read_text().splitlines()[1:], mutant(operator, line).source.splitlines()
    assert becomes in new.pop(line - 2)
    assert new == old[: line - 2] + old[line - 1 :]


@pytest.mark.parametrize(
    ("operator", "before", "after"),
    [
        ("drop_mask", "(a >= 0 && f(b, c[1]) < std::max(d, e)) ? x", ["(true && f(", "&& true ) ? x"]),
        ("drop_mask", "return a >\n b ? a : b;", ["return false \n? a"]),
        (
            "change_other",
            "m = -INFINITY; s = T(0); int n = 0; x = 10.0f; r = init;",
            ["T(1)", "m = 0.0f", "init + 1"],
        ),
        ("shift_bound", "n = ::min(f(a, b), c);", ["( c) - 1)", "( c) + 1)"]),
        (
            "narrow_accumulator",
            "int n; float* p; acc_t s[2]; n += 1; p += 1; s[i] += v;",
            ["s[i] = element(s[i])"],
        ),
        ("flip_comparison", "Add<T> add; a = b << 1 >> c;", []),
    ],
)
def test_an_operator_finds_just_its_sites(operator, before, after):
    text = f"void f() {{ {before} }}"
    changed = [change.apply(text) for change in OPERATORS[operator](code_of(text))]
    assert all(part in whole for part, whole in zip(after, changed, strict=True))


def test_comments_and_constants_are_not_mutated():
    assert not {3, 8} & {each.line for each in MUTANTS}


def test_only_a_mutant_that_runs_is_killed():
    bench = Bench(ROW_SUM, grad=False, iterations=10)
    assert bench.unmutated.ok
    row = bench.try_mutant(mutant("drop_barrier", 14))
    assert (row["outcome"], row["kind"], row["typical"]) == ("killed", "race", "sanitizer")
    assert bench.try_mutant(mutant("drop_mask", 15)) == {"outcome": "same code"}
    assert bench.try_mutant(replace(MUTANTS[0], source="?")) == {"outcome": "does not compile"}
    assert [test.finding() for test in bench.one_shape["typical"]] == [None]
