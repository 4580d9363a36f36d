"""Memory from `torch.empty`, followed through torch ops."""

import ctypes

import pytest
import torch

import gpuemu
from gpuemu import KernelFault
from tests.device.kernels import scale


@pytest.fixture(autouse=True)
def seen():
    with gpuemu.emulate() as session:
        yield session


def with_hole(dtype=torch.float32):
    """Eight elements, of which a kernel wrote all but the last."""
    return scale(torch.arange(8, device="cuda").to(dtype), skip=1)


def kind_of(seen, tensor):
    try:
        seen.check_written(tensor)
    except KernelFault as fault:
        return fault.kind
    return None


@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.float, torch.double, torch.float8_e4m3fn]
)
def test_empty_holds_nan(dtype):
    made = torch.empty(3, dtype=dtype, device="cuda")
    for tensor in (made, torch.empty_like(made), made.new_empty(2), made.new_empty_strided((2,), (3,))):
        assert all(value != value for value in tensor.tolist())


@pytest.mark.emulator
def test_an_unwritten_element_is_named(seen):
    with pytest.raises(KernelFault, match=r"1 of 8 elements .* never written, the first at \[7\]") as caught:
        seen.check_written(with_hole())
    details = caught.value.details
    assert (caught.value.kind, details["kernel"], details["offset"]) == ("unwritten", "scale_kernel", 7)
    assert details["file"].endswith("kernels.py")


def index(*positions):
    return torch.tensor(positions, device="cuda")


CASES = {
    "copy": (lambda x: x.clone(), "unwritten"),
    "cast": (lambda x: x.half(), "unwritten"),
    "to the CPU": (lambda x: x.cpu(), "unwritten"),
    "transposed": (lambda x: x.view(2, 4).T.contiguous(), "unwritten"),
    "cat": (lambda x: torch.cat([x, x]), "unwritten"),
    "gathered": (lambda x: x[index(7, 0)], "unwritten"),
    "copied into": (lambda x: torch.empty_like(x, dtype=torch.half).copy_(x), "unwritten"),
    "added to": (lambda x: x + 1, "uninitialised_read"),
    "added to in place": (lambda x: x.add_(1), "uninitialised_read"),
    "sum": (lambda x: x.sum(), "uninitialised_read"),
    "product": (lambda x: x.view(2, 4) @ x.new_ones(4, 2), "uninitialised_read"),
    "read by a kernel": (scale, "uninitialised_read"),
    "sliced off": (lambda x: x[:7] * 2, None),
    "sliced off later": (lambda x: (x * 2 + 1)[:7], None),
    "other row summed": (lambda x: x.view(2, 4).sum(1)[0], None),
    "not gathered": (lambda x: x[index(6, 0)], None),
    "not selected": (lambda x: torch.where(index(*range(8)) < 7, x, 0), None),
    "masked": (lambda x: x.masked_fill_(index(*range(8)) == 7, 0), None),
    "assigned": (lambda x: (x.__setitem__(7, 1), x)[1], None),
    "scattered": (lambda x: x.index_put_((index(7),), x[:1].clone()), None),
    "zeroed": (lambda x: x.zero_(), None),
    "drawn": (lambda x: x.random_(5), None),
    "out=": (lambda x: torch.add(torch.ones_like(x), 1, out=x), None),
    "beta=0": (lambda x: x.view(2, 4).addmm_(x.new_ones(2, 3), x.new_ones(3, 4), beta=0), None),
    "shape only": (torch.zeros_like, None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("name", CASES)
def test_only_what_reaches_the_result_is_a_finding(seen, name, dtype):
    step, kind = CASES[name]
    assert kind_of(seen, step(with_hole(dtype))) == kind


def test_a_nan_that_was_computed_is_not_mistaken_for_poison(seen):
    x = with_hole()
    x[0] = torch.nan
    assert kind_of(seen, (x * 2)[:7]) is None


@pytest.mark.parametrize(
    "look", [lambda x: x.sum().item(), lambda x: torch.allclose(x, x), lambda x: bool(x[7])]
)
def test_a_python_value_that_depends_on_unwritten_memory_raises(look):
    with pytest.raises(KernelFault):
        look(with_hole() * 0)


def test_an_unwritten_index_raises():
    with pytest.raises(KernelFault, match="never written"):
        torch.ones(20, device="cuda")[with_hole(torch.int64)]


def test_handing_the_whole_tensor_to_python_only_warns():
    with pytest.warns(RuntimeWarning, match="never written"):
        assert with_hole().cpu().numpy()[6] == 12


def test_a_write_by_native_code_is_no_finding_but_hides_the_precision(seen):
    out = torch.empty_like(scale(torch.ones(4, device="cuda")))
    ctypes.memset(out.data_ptr(), 0, 16)
    assert kind_of(seen, out) is None and seen.narrowings is None


def test_a_tensor_can_be_resized(seen):
    out = torch.empty(0, device="cuda")
    torch.add(torch.ones(100, device="cuda"), 1, out=out)
    assert scale(out).tolist() == [4] * 100 and kind_of(seen, out) is None


@pytest.mark.parametrize("look", [torch.Tensor.cpu, torch.Tensor.tolist, repr])
def test_what_a_kernel_computed_from_unwritten_memory_cannot_leave_the_device(look):
    result = scale(with_hole())
    look(result[:7])
    with pytest.raises(KernelFault, match=r"1 of 8 .* read by scale_kernel .*argument x, offset 7") as caught:
        look(result)
    assert caught.value.kind == "uninitialised_read"
    look(result)  # reported once, so that the evidence can be read


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.ones(1, device="cuda").new(2, 4),
        lambda: torch.ones(1, device="cuda").new(torch.Size([8])),
        lambda: torch.cuda.FloatTensor(8),
        lambda: torch.ones(0, device="cuda").resize_(8),
    ],
)
def test_the_older_ways_to_allocate_leave_memory_unwritten(seen, allocate):
    assert kind_of(seen, allocate()) == "unwritten"


def test_the_same_constructors_with_data_do_not(seen):
    for made in (torch.ones(1, device="cuda").new([8, 2]), torch.cuda.FloatTensor([8, 2])):
        assert made.tolist() == [8, 2] and kind_of(seen, made) is None
    assert torch.ones(2, device="cuda").resize_(1).item() == 1


def test_an_empty_tensor_from_the_cpu_is_not_zero_by_luck():
    assert torch.empty(1 << 20).cuda().isnan().all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("compare", [torch.max, torch.argmax, lambda x: x > 100, lambda x: x < -100])
def test_garbage_could_win_a_comparison_that_the_poison_loses(seen, dtype, compare):
    assert kind_of(seen, compare(with_hole(dtype))) is not None
    assert kind_of(seen, compare(with_hole(dtype)[:7])) is None
