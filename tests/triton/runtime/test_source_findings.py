"""Faults that a GPU shows, which the TTIR engine finds by itself from an ordinary launch."""

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import gpuemu
from tests.triton.engine.test_descriptors import access
from tests.triton.engine.test_hints import copy_rows, matmul


def descriptor_tail():
    whole = torch.full((2, 64), 7.0, device="cuda")
    access[(1,)](TensorDescriptor.from_tensor(whole[:, :18], [2, 32]), 0, "store")


def descriptor_offset():
    access[(1,)](TensorDescriptor.from_tensor(torch.ones(2, 64, device="cuda"), [2, 32]), 1, "store")


def false_hint():
    x = torch.ones(1100, device="cuda")
    copy_rows[(2,)](x, torch.zeros_like(x), 513, 512, 16)


def hint_that_a_strides_value_makes_harmful():
    a, b, c = (torch.ones(32, columns, device="cuda") for columns in (32, 48, 41))
    matmul[(1, 2)](a, b, c, 32, 41, 32, 32, 48, 41, False)


@pytest.mark.parametrize(
    ("launch", "kind"),
    [
        (descriptor_tail, "out_of_bounds"),
        (descriptor_offset, "crash"),
        (false_hint, "crash"),
        (hint_that_a_strides_value_makes_harmful, "crash"),
    ],
)
def test_on_hopper(launch, kind):
    with pytest.raises(gpuemu.KernelFault) as caught, gpuemu.emulate(arch="sm_90", engine="ttir"):
        launch()
    assert caught.value.kind == kind


def test_ampere_has_no_tma():
    with gpuemu.emulate(arch="sm_80", engine="ttir") as session:
        descriptor_tail()
        descriptor_offset()
    assert len(session.launches) == 2
