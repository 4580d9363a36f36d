"""What TMA does to tensor descriptors from sm_90 on. Before that they are plain masked accesses.

Each outcome on sm_90 was seen on an H200.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from gpuemu import KernelFault
from tests.triton.engine.direct import empty, run


def fault(kind, match):
    return pytest.raises(KernelFault, match=match, check=lambda found: found.kind == kind)


@triton.jit
def access(tile, column, HOW: tl.constexpr):
    if HOW == "load":
        tile.store([0, 0], tile.load([0, column]))
    elif HOW == "store":
        tile.store([0, column], tl.full([2, 32], 1, tile.dtype))
    else:
        tile.atomic_add([0, column], tl.full([2, 32], 1, tile.dtype))


@triton.jit
def made_on_device(x, skip, rows, columns, stride):
    access(tl.make_tensor_descriptor(x + skip, [rows, columns], [stride, 1], [2, 32]), 0, "store")


def described(tensor):
    return TensorDescriptor.from_tensor(tensor, [2, 32])


@pytest.mark.parametrize("how", ["store", "add"])
def test_a_store_runs_on_to_16_bytes(how):
    whole = torch.full((2, 64), 7.0)
    with fault("out_of_bounds", "tile at offset 18, which is not one of its elements: TMA stores on to"):
        run(access, 1, described(whole[:, :18]), 0, how)
    assert (whole == 7).all()
    for arch, columns in ((80, 18), (90, 20)):
        whole.fill_(7)
        run(access, 1, described(whole[:, :columns]), 0, how, arch=arch)
        assert (whole != 7).sum(1).tolist() == [columns] * 2


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 20), (torch.float16, 24), (torch.int8, 32)])
def test_inside_the_tensor_it_overwrites_the_neighbours(dtype, reach):
    x = torch.zeros(2, 64, dtype=dtype)
    run(made_on_device, 1, x, 0, 2, 18, 64)
    assert x.sum(1).tolist() == [reach] * 2


def test_padding_that_holds_no_data_may_be_overwritten():
    for padded in (empty(2, 20), torch.ones(2, 20), torch.zeros(18)[None]):
        x = padded[:, :18]
        run(access, 1, TensorDescriptor(x, x.shape, [20, 1], [2, 32]), 0, "store")
        assert (x == 1).all()


@pytest.mark.parametrize("how", ["load", "store", "add"])
def test_the_last_offset_is_a_multiple_of_16_bytes(how):
    run(access, 1, described(torch.ones(2, 64)), 4, how)
    run(access, 1, described(torch.ones(2, 64)), 1, how, arch=80)
    with fault("crash", "at a last offset that is not a multiple of 16 bytes"):
        run(access, 1, described(torch.ones(2, 64)), 1, how)


@pytest.mark.parametrize("how", ["store", "add"])
def test_only_a_load_may_start_before_the_tensor(how):
    run(access, 1, described(torch.ones(2, 64)), -4, "load")
    run(access, 1, described(torch.ones(2, 64)), -4, how, arch=80)
    with fault("crash", "at a negative offset"):
        run(access, 1, described(torch.ones(2, 64)), -4, how)


@pytest.mark.parametrize("shape", [(0, 32), (2, 0)])
def test_an_empty_descriptor_cannot_be_used(shape):
    run(made_on_device, 1, torch.ones(128), 0, *shape, 64, arch=80)
    with fault("crash", "with a size of 0"):
        run(made_on_device, 1, torch.ones(128), 0, *shape, 64)


@pytest.mark.parametrize(("skip", "stride"), [(4, 66), (2, 64)])
def test_so_are_the_base_and_the_strides(skip, stride):
    run(made_on_device, 1, torch.ones(128), skip, 2, 32, stride, arch=80)
    with fault("crash", "base or stride is not a multiple of 16 bytes"):
        run(made_on_device, 1, torch.ones(128), skip, 2, 32, stride)


def test_a_single_row_has_no_use_for_its_stride():
    x = torch.zeros(64)
    run(made_on_device, 1, x, 4, 1, 32, 66)
    assert x.sum() == 32
