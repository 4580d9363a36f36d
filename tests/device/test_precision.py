"""What the oracle is told about rounding."""

import numpy as np
import pytest
import torch

from tests.device.kernels import Scale, scale, session

FRAMEWORK, BETWEEN = ("framework", "float16"), ("intermediate", "float16")


def wide(x):
    return scale(x, dtype=torch.float32)


NARROWINGS = {
    "one kernel": (scale, set()),
    "copies and views": (lambda x: scale(x.T.clone()).T.contiguous().reshape(-1), set()),
    "exact ops": (lambda x: -torch.cat([scale(x), torch.zeros_like(x)]).flip(0), set()),
    "final cast": (lambda x: wide(x).half().T.contiguous(), set()),
    "float32 arithmetic": (lambda x: (wide(x.float() * 3) + 1).half(), set()),
    "float32 between kernels": (lambda x: scale(wide(x), dtype=torch.half), set()),
    "half arithmetic": (lambda x: scale(x * 3), {FRAMEWORK}),
    "cast, then a kernel": (lambda x: scale(wide(x).half()), {FRAMEWORK}),
    "cast and back": (lambda x: wide(x).half().float(), {FRAMEWORK}),
    "cast by assignment": (lambda x: scale(torch.empty_like(x).copy_(wide(x))), {FRAMEWORK}),
    "rounded constant": (lambda x: scale(torch.full_like(x, 0.1)), {FRAMEWORK}),
    "rounded list": (lambda x: scale(x.new_tensor([0.1, 0.2])), {FRAMEWORK}),
    "through the CPU": (lambda x: scale((x.cpu() * 3).cuda()), {FRAMEWORK}),
    "half between kernels": (lambda x: scale(scale(x)), {BETWEEN}),
    "half copied between kernels": (lambda x: scale(scale(x).T), {BETWEEN}),
    "half from a kernel to torch": (lambda x: scale(x).sum(dtype=torch.float32), {BETWEEN}),
    "torch alone": (lambda x: x.float().softmax(0).half(), set()),
    "nothing seen": (lambda x: torch.from_numpy(x.cpu().numpy() * 3).cuda(), None),
}


@pytest.mark.emulator
@pytest.mark.parametrize("name", NARROWINGS)
def test_narrowings(name):
    function, expected = NARROWINGS[name]
    with session() as seen:
        function(seen.to_device(torch.rand(4, 4).half())).cpu().double()
    found = seen.narrowings
    assert (found if found is None else {(step.role, step.dtype) for step in found}) == expected


def test_a_host_narrowing_names_the_users_line():
    with session() as seen:
        torch.ones(2, device="cuda", dtype=torch.bfloat16) * 3
    assert [(step.dtype, step.file) for step in seen.narrowings] == [("bfloat16", __file__)]


def test_rounding_in_a_table_cached_by_an_earlier_session_still_counts():
    with session():
        table = torch.rand(4, device="cuda").half().float()
    with session() as seen:
        scale(table)
    assert [step.role for step in seen.narrowings] == ["framework"]


def test_gradients_that_torch_adds_in_half_count():
    with session() as seen:
        x = seen.to_device(torch.rand(4).half()).requires_grad_()
        outputs = Scale.apply(x), Scale.apply(x)
        assert seen.narrowings == ()
        torch.autograd.grad(outputs, x, [torch.ones_like(x)] * 2)
    assert "framework" in {step.role for step in seen.narrowings}


def third(x, **options):
    return scale(x, 0.3125, **options)


EXACT = {
    "kernel": (third, lambda x: x * 0.3125),
    "two kernels": (lambda x: third(third(x)), lambda x: x * 0.3125**2),
    "copies": (lambda x: third(x.T).T.contiguous().float(), lambda x: x * 0.3125),
    "moves": (lambda x: torch.cat([third(x), x]).flip(0), lambda x: np.concatenate([x * 0.3125, x])[::-1]),
    "assignment": (lambda x: torch.zeros_like(x).copy_(third(x)), lambda x: x * 0.3125),
    "arithmetic after": (lambda x: third(x) + 1, lambda x: x * 0.3125 + 1),
    "arithmetic before": (lambda x: third(x * 3), lambda x: x * 3 * 0.3125),
    "in place": (lambda x: third(x).mul_(3).sub_(x), lambda x: x * 0.3125 * 3 - x),
    "partial sums": (lambda x: third(x).sum(0, dtype=torch.float32).half(), lambda x: x.sum(0) * 0.3125),
    "rounding copy": (lambda x: third(x, dtype=torch.float32).half(), lambda x: x * 0.3125),
    "rounding an input": (lambda x: third(x.bfloat16()), lambda x: x * 0.3125),
    "a step": (lambda x: third(x).floor(), None),
    "floor division": (lambda x: third(x).div(0.1, rounding_mode="floor"), None),
    "quantising": (lambda x: third(x).to(torch.float8_e4m3fn).half(), None),
    "through a number": (lambda x: third(x) * third(x).sum().item(), None),
    "through a list": (lambda x: third(x) * third(x).tolist()[0][0], None),
    "through the CPU": (lambda x: third(third(x).cpu().cuda()), None),
    "rounded constant": (lambda x: third(torch.full_like(x, 0.1)), None),
}


@pytest.mark.emulator
@pytest.mark.parametrize("name", EXACT)
def test_exact_values(name):
    function, reference = EXACT[name]
    x = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)).half()
    values = x.double().numpy()
    with session(exact=True) as seen:
        exact = seen.exact_values(function(seen.to_device(x)))
    if reference is None:
        assert exact is None
    else:
        assert np.array_equal(exact, reference(values))
