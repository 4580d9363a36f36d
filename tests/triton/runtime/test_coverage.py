"""What a Triton launch reports of the code that it reached, and of the numbers that the code tests."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from gpuemu_core.model.coverage import Coverage
from gpuemu_core.plugin.device import Ration, SessionRequest
from gpuemu_core.plugin.emulation import find_session


@triton.jit
def rows(X, Y, m, n, limit, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    if row >= m:  # spare
        return
    total = tl.zeros([BLOCK], tl.float32)
    for k in range(tl.cdiv(n, BLOCK)):  # tiles
        columns = k * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + columns, mask=columns < n, other=0.0)  # loads
        x = tl.where(tl.abs(2 * x - 1) > 41.0, 0.0, x)  # cuts
        if k >= 5:  # late
            tl.store(Y + row, 0.0, mask=row == 77)  # hidden
        total += tl.minimum(x, limit)  # clamps
    if n % 96 == 17 and m > 4:  # tuned
        tl.store(Y + row, 1.0)
    tl.debug_barrier()
    tl.store(Y + row, tl.sum(total))


@triton.jit
def indices(X, Y, n, N: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * BLOCK + lanes
    x = tl.load(X + offsets, mask=offsets < n, other=0)
    x += tl.load(X + lanes, mask=lanes < N, other=0)
    x = tl.where(offsets > 3000, 0, x)
    x = tl.where(x - 3 == -100, offsets.to(tl.int16), x)  # narrows
    done, trips = 0, 0
    while done < n:  # waits
        done += 48
    for _ in range(0, n, 4):
        x += tl.where(trips % 16 == 15, 1, 0)
        trips = trips + 1
    tl.store(Y + offsets, x + done, mask=offsets < n)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def tuned(X, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + offsets, 1.0, mask=offsets < n)


def recorded(work, **settings) -> Coverage:
    with find_session(SessionRequest(**{"records_coverage": True, "engine": "ttir", **settings})) as session:
        work()
    return session.record().coverage


def sum_rows(m, n, programs=None, fill=1.0, limit=6.5, **settings):
    def work():
        x, y = torch.full((m, n), fill, device="cuda"), torch.zeros(m, device="cuda")
        rows[(programs or m,)](x, y, m, n, limit, 32)

    return recorded(work, **settings)


def on(each, label):
    return linecache.getline(each.file, each.line).rstrip().endswith(label)


def outcomes(coverage, kind, label):
    (visit,) = (each for each in coverage.visits if each.site.kind == kind and on(each.site, label))
    return set(visit.outcomes)


def numbers(coverage, role, label):
    return {each.value for each in coverage.constants if each.role == role and on(each, label)}


@pytest.mark.parametrize(
    ("n", "loop", "mask"),
    [
        (0, {"no trip"}, set()),
        (7, {"one trip", "remainder"}, {"partly off"}),
        (32, {"one trip", "no remainder"}, {"all on"}),
        (33, {"two trips", "remainder"}, {"all on", "partly off"}),
        (96, {"more trips", "no remainder"}, {"all on"}),
    ],
)
def test_trips_and_masks(n, loop, mask):
    coverage = sum_rows(3, n)
    assert outcomes(coverage, "loop", "tiles") == loop
    assert outcomes(coverage, "mask", "loads") == mask


@pytest.mark.emulator
def test_branches_and_selects():
    small, large = sum_rows(3, 7), sum_rows(5, 209, programs=6, fill=22.0)
    assert outcomes(small, "branch", "spare") == outcomes(small, "branch", "tuned") == {"false"}
    assert outcomes(large, "branch", "spare") == outcomes(large, "branch", "late") == {"true", "false"}
    assert outcomes(large, "branch", "tuned") == {"true"}
    assert outcomes(small, "mask", "hidden") == set()
    assert outcomes(large, "mask", "hidden") == {"all off"}
    assert outcomes(small, "select", "cuts") == {"false"}
    assert outcomes(large, "select", "cuts") == {"true", "false"}


def test_sites_are_the_same_where_a_specialisation_folds_some_away():
    general, folded = ({each.site for each in sum_rows(m, 7).visits} for m in (3, 1))
    assert folded < general


def test_conditions_come_with_the_launchs_values():
    found = {each.text: dict(each.values) for each in sum_rows(3, 7).conditions}
    assert found["n % 96 == 17 and m > 4"] == {"n": 7, "m": 3}
    assert found["grid0 > 77"] == {"grid0": 3}
    assert {"n % 32 == 0", "cdiv(n, 32) > 5", "cdiv(n, 32) > 5 and grid0 > 77"} <= found.keys()


def test_constants_are_given_as_the_loads_would_have_to_be():
    assert numbers(sum_rows(3, 7), "value", "cuts") == {21.0, -20.0}
    assert numbers(sum_rows(3, 7), "value", "clamps") == {6.5}
    assert numbers(sum_rows(3, 7, limit=7**-0.5), "value", "clamps") == set()


@pytest.mark.emulator
def test_sizes_that_reach_an_index():
    def work():
        x = torch.ones(100, dtype=torch.int32, device="cuda")
        indices[(2,)](x, torch.empty_like(x), 100, 50, 64)

    coverage = recorded(work)
    texts = {each.text for each in coverage.conditions}
    assert {"n > 3001", "n % 64 == 0", "N % 64 == 0", "n % 48 == 0", "cdiv(n, 4) > 15", "n > 32768"} <= texts
    assert numbers(coverage, "size", "narrows") == {1 << 15, 1 << 16}
    assert numbers(coverage, "value", "narrows") == {-97}
    assert outcomes(coverage, "loop", "waits") == {"more trips"}


@pytest.mark.emulator
def test_variants():
    def work(n, dtype):
        return lambda: tuned[(2,)](torch.zeros(32, dtype=dtype, device="cuda"), n)

    def variants(coverage):
        found = [each for each in coverage.visits if each.site.kind == "variant"]
        assert all(on(each.site, "def tuned(X, n, BLOCK: tl.constexpr):") for each in found)
        return [text for each in found for text in each.outcomes]

    types, constexprs, hints, config = variants(recorded(work(32, torch.float16), config=1))
    assert (types, constexprs, hints) == ("*fp16: X; i32: n", "BLOCK=32", "n % 16 == 0")
    assert config.startswith("BLOCK=32, num_warps=4")
    assert variants(recorded(work(1, torch.float32), config=0))[:3] == ["*fp32: X", "BLOCK=16", "n == 1"]


def test_the_compiled_run_of_auto_adds_nothing():
    assert sum_rows(3, 33, engine="auto", ration=Ration("all")) == sum_rows(3, 33)


@pytest.mark.emulator
def test_compiled_code_is_charged_to_the_same_lines():
    coverage = sum_rows(3, 33, engine="ptx", programs=4)
    assert outcomes(coverage, "branch", "spare") == {"true", "false"}
    assert outcomes(coverage, "branch", "tuned") == {"false"}
    assert outcomes(coverage, "loop", "tiles") == {"two trips"}
    assert outcomes(coverage, "mask", "loads") == {"partly off"}
    assert outcomes(coverage, "mask", "hidden") == set()
    assert outcomes(sum_rows(3, 200, engine="ptx"), "loop", "tiles") == {"more trips"}
    assert coverage.conditions == sum_rows(3, 33, programs=4).conditions


def test_nothing_is_recorded_unless_it_is_asked_for():
    assert sum_rows(3, 33, records_coverage=False) == Coverage()


@pytest.mark.gpu
def test_a_real_launch_has_the_variants_conditions_and_constants_of_an_emulated_one():
    real, emulated = sum_rows(3, 33, device="cuda"), sum_rows(3, 33)
    assert real.visits == tuple(each for each in emulated.visits if each.site.kind == "variant")
    assert (real.conditions, real.constants) == (emulated.conditions, emulated.constants)
