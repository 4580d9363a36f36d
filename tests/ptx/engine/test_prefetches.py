"""A store may race with a load whose value is dropped, as at the end of a GEMM's pipeline."""

from pathlib import Path

import numpy as np
import pytest

from gpuemu import KernelFault
from tests.ptx.engine.bench import Array, module_of, run


def result_of(name, *numbers):
    out = Array(size=64)
    run(module_of("prefetches.cu").kernel(name), 1, 64, out, *numbers)
    return out.values.tolist()


def test_a_dropped_prefetch_is_no_race():
    assert result_of("with_NONE", 3) == (3 * np.arange(64) + 1).tolist()


def test_a_spent_counter_shows_that_a_prefetch_is_dropped():
    assert result_of("in_rounds", 2, 0) == (3 * np.arange(63, -1, -1) + 1).tolist()


def test_a_finding_in_a_wrapper_names_its_callers():
    lines = Path(__file__).with_name("prefetches.cu").read_text().splitlines()
    wrapper, caller, kernel = (
        next(number for number, line in enumerate(lines, 1) if text in line)
        for text in ("ld.shared", "tiles[steps % 2]", "KERNEL(LAST_IS_USED)")
    )
    with pytest.raises(KernelFault) as caught:
        result_of("with_LAST_IS_USED", 3)
    assert str(caught.value).endswith(f"(line {wrapper} is called from line {caller}, from line {kernel})")


@pytest.mark.parametrize(
    "twist", ["LAST_IS_USED", "USED_AFTER_THE_BARRIER", "ANOTHER_LOAD_IS_USED", "BARRIERS_DIFFER"]
)
def test_a_load_that_is_used_races(twist):
    with pytest.raises(KernelFault, match=r"reads shared tiles\[\d+\], .* with no barrier between"):
        result_of(f"with_{twist}", 3)
