"""Kernels on either side of the rules by which the sanitizer tells a signal from a race."""

import numpy as np
import pytest

from gpuemu import KernelFault
from gpuemu_device.buffers import TAINTED
from tests.ptx.engine.bench import Array, module_of, run


def launched(name, first=None, out=None):
    out = out or Array([0] * 192)
    run(module_of("idioms.cu").kernel(name), 3, 64, first or Array([0] * 192), out, timeout=20)
    return out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stops_itself", [5000] * 3),
        ("converges", [5000] * 3),
        ("ticket_lock", [192]),
        ("append_unless_full", [1] * 100),
    ],
)
def test_a_correct_idiom_passes(name, expected):
    assert np.trim_zeros(launched(name).values).tolist() == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("waits_in_vain", "deadlock"),
        ("scatter_maximum", r"reads .*\[0\], which thread \(0,0,0\) writes"),
        ("append_then_count", r"reads .*\[0\], which thread \(0,0,0\) atomically updates"),
        ("volatile_slots_collide", r"writes shared slots\[0\]"),
        ("halves_sync_apart", r"thread \(16,0,0\): reads .*\[0\], which thread \(0,0,0\) writes"),
    ],
)
def test_a_fault_that_resembles_one_is_found(name, message):
    with pytest.raises(KernelFault, match=message):
        launched(name)


def test_a_minimum_that_puts_the_same_bits_back_races_with_no_reader():
    lengths = np.random.default_rng(0).integers(1, 20, (3, 8, 8)) * (1 - np.eye(8, dtype=int))
    expected = [np.minimum(d, d[:, [k]] + d[[k]]) for k, d in enumerate(lengths)]
    assert launched("shortest_paths", out=Array(lengths)).values.tolist() == np.ravel(expected).tolist()
    with pytest.raises(KernelFault, match="no barrier"):
        launched("shortest_paths", out=Array(lengths - np.eye(8, dtype=int)))


def test_a_grid_barrier_that_one_thread_polls_for_its_block_opens_after_few_turns():
    turns = Array([0] * 100)
    run(module_of("idioms.cu").kernel("polls_for_its_block"), 100, 32, Array([0]), turns)
    assert 0 < turns.values.max() < 500


def test_an_undefined_bit_carries():
    assert (launched("mean_of_bytes").states == TAINTED).all()


def test_memory_computed_from_unwritten_memory_is_not_called_unwritten():
    indices = launched("doubled", Array(size=64))
    with pytest.raises(KernelFault, match=r"\[0\], which was computed from .* doubled read at .*idioms"):
        launched("gathered", indices)


def test_an_allocation_that_ends_inside_an_element_is_described():
    with pytest.raises(KernelFault, match=r"\[38\].*38 elements of 4 bytes, and 2 bytes more"):
        launched("doubled", Array([0] * 77, dtype=np.float16))


def test_a_race_names_the_right_block_wherever_it_is_in_the_grid():
    for first in range(29):
        with pytest.raises(KernelFault, match=rf"block \(29,0,0\).*which block \({first},0,0\)"):
            run(module_of("idioms.cu").kernel("uneven_blocks"), 30, 1, Array([0]), first, 29)
