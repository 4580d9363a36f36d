"""Each operator makes the change that it names, and only in memory."""

import ast
import inspect
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from benchmarks.mutation.mutants import installed, mutants_of
from benchmarks.mutation.subjects import Subject
from benchmarks.mutation.testing import Bench

pytestmark = pytest.mark.emulator


@triton.jit
def row_sum_kernel(x, out, row_stride, column_stride, n, DOUBLE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * row_stride + at * column_stride, mask=at < n, other=0.0)  # Σ is not ASCII
        total += tl.sum(values.to(tl.float32))
    if DOUBLE == 1:
        total = 2 * total + tl.load(x, mask=(n < 0) & (row < 0), other=0.0)
    tl.store(out + row, total)


def row_sum(x):
    out = x.new_empty(len(x))
    row_sum_kernel[(len(x),)](x, out, *x.stride(), x.shape[1], DOUBLE=False, BLOCK=64)
    return out


ROW_SUM = Subject(
    "row_sum",
    row_sum,
    gpuemu.Op("x[B, H] -> [B]", lambda x: x.sum(1), dtypes=["bfloat16"]),
    __name__,
    ("row_sum_kernel",),
    (),
    {"B": 4, "H": 64},
    {"B": 3, "H": 50},
)
MUTANTS = list(mutants_of("row_sum", "row_sum_kernel", row_sum_kernel))


def mutant(operator, variant):
    found = (each for each in MUTANTS if (each.operator, each.variant) == (operator, variant))
    return min(found, key=lambda each: each.line)


@pytest.mark.parametrize(
    ("operator", "variant", "line_holds", "becomes"),
    [
        ("drop_mask", "load", "mask=at < n", "mask=None, other=None"),
        ("drop_mask", "left of &", "(n < 0)", "mask=(n < 0) | True"),
        ("change_other", "to 1.0", "mask=at < n", "mask=at < n, other=1.0"),
        ("flip_comparison", "to <=", "mask=at < n", "mask=at <= n,"),
        ("swap_strides", "0 and 1", "row * row_stride", "row * column_stride + at * row_stride"),
        ("shift_bound", "limit - 1", "mask=at < n", "mask=at < n - 1"),
        ("shift_bound", "start + 1", "for start", "range(0 + 1, n, BLOCK)"),
        ("narrow_accumulator", "sum", "tl.sum", "tl.sum(values.to(tl.float32).to(x.dtype.element_ty)).to("),
        ("narrow_accumulator", "loop", "total = 0.0", "total = tl.cast(0.0, x.dtype.element_ty)"),
    ],
)
def test_an_operator_changes_the_line_that_it_names(operator, variant, line_holds, becomes):
    found = mutant(operator, variant)
    assert line_holds in inspect.findsource(row_sum)[0][found.line - 1]
    assert becomes in ast.unparse(ast.parse(found.source)).replace(
        "mask=((n < 0) | True)", "mask=(n < 0) | True"
    )
    assert found.source.count("\n") == row_sum_kernel.src.count("\n")


def test_a_choice_made_at_compile_time_is_not_mutated():
    assert all("if DOUBLE == 1:" in each.source for each in MUTANTS)


def test_the_kernel_is_itself_again_afterwards():
    def total():
        with gpuemu.emulate():
            return row_sum(torch.ones(1, 50, device="cuda")).item()

    assert total() == 50
    with pytest.raises(KeyboardInterrupt), installed(row_sum_kernel, mutant("change_other", "to 1.0").source):
        assert total() == 64
        raise KeyboardInterrupt
    assert total() == 50


@pytest.fixture(scope="module")
def bench():
    return Bench(ROW_SUM, grad=False, iterations=20)


def test_a_campaign_kills_what_one_typical_shape_misses(bench):
    assert bench.unmutated.ok
    for operator, variant, kind, ragged in [
        ("change_other", "to 1.0", "mismatch", "values"),
        ("drop_mask", "load", None, "sanitizer"),
    ]:
        row = bench.try_mutant(mutant(operator, variant))
        assert (row["outcome"], row["typical"], row["ragged"]) == ("killed", None, ragged)
        assert kind in (None, row["kind"])


def test_an_equivalent_mutant_survives(bench):
    assert bench.try_mutant(mutant("shift_bound", "stop + 1"))["outcome"] == "survived"


def test_a_wrong_label_shows_even_without_a_campaign(bench):
    row = bench.try_mutant(mutant("change_other", "to 1.0"), is_trusted=True)
    assert row == {"outcome": "trusted", "typical": None, "ragged": "values"}


def test_a_mutant_that_never_runs_is_no_kill(bench):
    assert bench.try_mutant(mutant("drop_mask", "left of &")) == {"outcome": "not reached"}
    broken = replace(mutant("drop_mask", "load"), source=row_sum_kernel.src.replace("0, BLOCK)", "0, 3)"))
    assert bench.try_mutant(broken)["outcome"] == "does not compile"
