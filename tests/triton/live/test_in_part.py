"""Launches that are handed more than the queue holds. In the emulator, and on a real GPU where there is one."""

import contextlib
import gc
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu_core.live.checks import Retry
from gpuemu_core.plugin.live import Unchecked
from gpuemu_triton.live import in_part, replay
from gpuemu_triton.live.in_part import judge_in_part
from gpuemu_triton.live.lent import PAGE
from tests.triton.live import kernels, recorded
from tests.triton.live.kernels import randn

ROWS, WIDTH = 2001, 300  # 2.4 MB, which ends inside a page


@pytest.fixture(autouse=True, params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "1MB")
    with gpuemu.emulate() if request.param == "emulated" else contextlib.nullcontext():
        yield


@triton.jit
def gather(table, slots, out, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(slots + row) * n + at, mask=at < n)
    tl.store(out + row * n + at, tl.exp(values), mask=at < n)


@triton.jit
def scatter(table, slots, new, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(new + row * n + at, mask=at < n)
    tl.store(table + tl.load(slots + row) * n + at, tl.exp(values), mask=at < n)


@triton.jit
def row_sums(table, out, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(table + row * n + at, mask=at < n, other=0), 0))


def launch(function):
    """The table, and the launch as the worker would be handed it."""
    table, slots = randn(ROWS, WIDTH), torch.tensor([7, ROWS - 1, 900], device="cuda")
    seen = recorded.captured(function, lambda kernel: kernel[(3,)](table, slots, randn(3, WIDTH), WIDTH, 512))
    assert seen[0].lent
    return table, *seen


@pytest.mark.parametrize("function", [gather, scatter])
def test_a_few_rows_of_a_large_table(function):
    _table, launched, analysis = launch(function)
    assert judge_in_part(launched, analysis).status == "pass" and launched.nbytes < 64 << 10


@pytest.mark.parametrize("row", [0, 1])
def test_a_wrong_result_is_found(row):
    _table, launched, analysis = launch(gather)
    analysis.written[0].over(launched.after)[row, -1] *= 1.01
    verdict = judge_in_part(launched, analysis)
    assert (verdict.status, verdict.wrong, verdict.worst.index) == ("fail", 1, (row, WIDTH - 1))


def test_a_wrong_write_to_a_cache_is_found():
    _table, launched, analysis = launch(scatter)
    analysis.read[1].over(launched.before)[2, 5] += 0.01
    verdict = judge_in_part(launched, analysis)
    assert (verdict.status, verdict.wrong) == ("fail", 1)


def test_a_row_beyond_the_table_is_found():
    _table, launched, analysis = launch(gather)
    analysis.read[1].over(launched.before)[2] = ROWS
    assert judge_in_part(launched, analysis).kind == "out_of_bounds"


@pytest.mark.parametrize("function", [gather, scatter])
def test_rows_that_changed_since_are_no_evidence(function):
    table, launched, analysis = launch(function)
    table[8] += 1  # on the same page
    assert judge_in_part(launched, analysis).status == "pass"
    table[7] += 1
    with pytest.raises(Retry, match="changed before the check"):
        judge_in_part(launched, analysis)


def test_a_table_is_not_kept_alive():
    launched, analysis = launch(gather)[1:]
    gc.collect()
    with pytest.raises(Unchecked, match="too large"):
        judge_in_part(launched, analysis)


def test_some_programs_of_a_launch_that_reads_it_all():
    table, out = randn(ROWS, WIDTH), randn(ROWS)
    launched, analysis = recorded.captured(row_sums, lambda kernel: kernel[(ROWS,)](table, out, WIDTH, 512))
    assert judge_in_part(launched, analysis).status == "pass"
    assert judge_in_part(replace(launched, grid=(ROWS + 1,)), analysis).kind == "out_of_bounds"
    analysis.written[0].over(launched.after)[-1] += 0.1
    assert judge_in_part(launched, analysis).status == "fail"


def test_the_oracle_is_not_shown_one_long_axis(monkeypatch):
    """It would allow for a sum of that length, and pass a product of millions of weights that is 30% off."""
    shapes, judge = [], replay.judge

    def noting_shapes(op, inputs, seen, *args, **kwargs):
        shapes.extend(each.shape for each in (*inputs.values(), *seen.outputs))
        return judge(op, inputs, seen, *args, **kwargs)

    monkeypatch.setattr(replay, "judge", noting_shapes)
    for function in (gather, scatter):
        _table, launched, analysis = launch(function)
        judge_in_part(launched, analysis)
    assert max(map(max, shapes)) == PAGE // 4


def test_a_launch_that_is_too_slow_whole_is_judged_in_part(monkeypatch):
    def too_slow_whole(launched, analysis, seen, replayer=None):
        if replayer is None:
            raise Unchecked(replay.TOO_SLOW)
        return replay.judge_replay(launched, analysis, seen, replayer)

    monkeypatch.setattr(in_part, "judge_replay", too_slow_whole)
    x = randn(1000)
    launched, analysis = recorded.captured(kernels.scale_in_place, lambda k: k[(16,)](x, 2.0, 1000, 64))
    assert in_part.judge_bare(launched, analysis).status == "pass"
    analysis.written[0].over(launched.after)[-1] += 0.1
    assert in_part.judge_bare(launched, analysis).status == "fail"


def test_what_cannot_be_replayed_in_part_is_too_large():
    table, out = randn(ROWS, WIDTH), randn(1)
    count = table.numel()
    for function, arguments in [(kernels.total, (table, out)), (kernels.scale_in_place, (table, 2.0))]:
        kernel = gpuemu.validate(name=f"whole {function.__name__}")(kernels.fresh(function))
        kernel[(triton.cdiv(count, 4096),)](*arguments, count, 4096)
        gpuemu.flush()
        assert gpuemu.stats()[f"whole {function.__name__}"].skipped == {"too large": 1}
