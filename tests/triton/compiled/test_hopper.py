"""Hopper's instructions as Triton emits them, against the bits that a GPU gave."""

import json

import pytest

import gpuemu
from tests.triton.compiled import hopper

pytestmark = pytest.mark.emulator


@pytest.mark.parametrize("instruction", hopper.CASES)
def test_compiled_code_gives_the_gpus_bits_and_agrees_with_its_source(instruction):
    with gpuemu.emulate(engine="ptx"):
        out, kernel = hopper.CASES[instruction]()
        assert instruction in kernel._kernel.compiled.ptx
        assert hopper.digest(out) == json.loads(hopper.RECORD.read_text())["digests"][instruction]
    with gpuemu.emulate() as session:
        hopper.CASES[instruction]()
    assert session.record().engine_runs[0].engine == "ptx"


def test_a_tile_that_is_used_before_its_barrier_is_a_race():
    with gpuemu.emulate(), pytest.raises(gpuemu.KernelFault, match=r"TMA copy .* is awaited") as raised:
        hopper.gluon_product(waits=False)
    assert raised.value.kind == "race"
