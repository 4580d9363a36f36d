"""What a launch of PTX reports of the source lines that it reached, and of the numbers that they test."""

import functools
import linecache
import struct
from pathlib import Path

import numpy as np
import pytest

from gpuemu_cuda.toolchain import ptx_of
from gpuemu_device.coverage.tally import Tally
from gpuemu_ptx.engine.modules import LoadedModule
from tests.ptx.engine.bench import Array, run

SOURCE = Path(__file__).with_name("needles.cu")


@functools.cache
def kernel_of(name):
    return module().kernel(name)


@functools.cache
def module():
    return LoadedModule(ptx_of(SOURCE.read_text(), name=str(SOURCE)))


def reached(name, grid, block, *arguments):
    tally = Tally()
    run(kernel_of(name), grid, block, *arguments, tally=tally)
    return tally.coverage()


def clues(name, layout, *arguments):
    tally = Tally()
    kernel_of(name).add_clues(tally, (3, 1, 1), (32, 1, 1), struct.pack(layout, *arguments))
    return tally.coverage()


def sum_rows(m, n, blocks, fill=1.0):
    x, y = (Array(np.full(size, fill), dtype=np.float32) for size in (m * n + 1, 8192))
    return reached("rows", blocks, 32, x, y, m, n, struct.pack("f", 6.5))


def on(each, label):
    return linecache.getline(each.file, each.line).rstrip().endswith(f"// {label}")


def outcomes(coverage, kind, label):
    (visit,) = (each for each in coverage.visits if each.site.kind == kind and on(each.site, label))
    return set(visit.outcomes)


def numbers(coverage, role, label):
    return {each.value for each in coverage.constants if each.role == role and on(each, label)}


@pytest.mark.parametrize(
    ("n", "trips"),
    [(7, {"no trip", "one trip"}), (32, {"one trip"}), (33, {"one trip", "two trips"}), (96, {"more trips"})],
)
def test_trips(n, trips):
    assert outcomes(sum_rows(2, n, 2), "loop", "strides") == trips


def test_branches_have_the_sense_of_the_source():
    small, large = sum_rows(2, 7, 2), sum_rows(5, 113, 6, fill=22.0)
    for label in ("spare", "cuts", "tuned"):
        assert outcomes(small, "branch", label) == {"false"}
    assert outcomes(large, "branch", "spare") == {"true", "false"}
    assert outcomes(large, "branch", "cuts") == outcomes(large, "branch", "tuned") == {"true"}
    assert outcomes(small, "select", "chooses") == {"true", "false"}
    assert outcomes(sum_rows(2, 0, 2), "branch", "cuts") == set()


def test_the_tests_inside_tanhf_are_no_sites():
    assert not [each for each in sum_rows(2, 7, 2).visits if on(each.site, "clamps")]


@pytest.mark.parametrize(
    ("n", "blocks", "mask"),
    [(64, 2, {"all on"}), (40, 2, {"all on", "partly off"}), (9, 2, {"partly off", "all off"})],
)
def test_a_predicated_access_is_a_mask_of_its_block(n, blocks, mask):
    assert outcomes(reached("flat", blocks, 32, Array(range(64)), Array(size=64), n), "mask", "loads") == mask


def test_conditions_and_constants():
    coverage = clues("rows", "<QQiif", 1 << 46, 1 << 46, 3, 7, 6.5)
    found = {each.text: dict(each.values) for each in coverage.conditions}
    assert found["m >= 5 and n % 96 == 17"] == {"m": 3, "n": 7}
    assert found["n % block0 == 0"] == {"n": 7, "block0": 32}
    assert {"grid0 > 77", "n > 3000"} <= found.keys()
    assert numbers(coverage, "value", "cuts") == {21.0, -20.0}
    assert {0.5, 6.5} <= numbers(coverage, "value", "clamps")
    coverage = clues("flat", "<QQi", 1 << 46, 1 << 46, 9)
    assert numbers(coverage, "value", "ignores") == {-100}
    assert numbers(coverage, "size", "ignores") == {1 << 15, 1 << 16}


def test_divisors_are_found_in_products_and_shifts():
    coverage = clues("divides", "<QiIqQiIqi", 4096, 1, 2, 3, 4, 5, 6, 7, 8)
    found = {each.text: dict(each.values) for each in coverage.conditions}
    assert {
        "s7 >= 210 and s7 <= 216",
        "u7 % 7 == 3",
        "l % 1000 == 999",
        "ul % 2880 == 0",
        "sizes_0 % 40 == 0",
        "sizes_8 >= 100 and sizes_8 <= 149",
        "p % 32 == 5",
        "p % 64 == 0",
        "l % p == 0",
    } <= found.keys()
    assert found["sizes_4 % 24 == 0"] == {"sizes_4": 6}
    assert not any("y" in values for values in found.values())
