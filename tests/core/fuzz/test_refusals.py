import pytest

import gpuemu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

COPY = gpuemu.Op("x[N] -> [N]", lambda x: x + 0, dims={"N": [12, 16, 32]}, dtypes=["float32"])


@triton.jit
def copy_kernel(x_ptr, y_ptr, N: tl.constexpr, SLIP: tl.constexpr):
    values = tl.load(x_ptr + tl.arange(0, N))
    if SLIP == "attribute" and N > 16:
        values = tl.no_such_function(values)
    if SLIP == "name" and N > 16:
        values = no_such_name  # noqa: F821
    tl.store(y_ptr + tl.arange(0, N), values)


def campaign(slip):
    def copy(x):
        y = torch.empty(len(x), device=x.device)
        copy_kernel[(1,)](x.contiguous(), y, len(x), slip)
        return y

    return gpuemu.fuzz(copy, COPY, iterations=12, device="emulated")


def test_a_compile_error_gives_its_reason_and_line():
    result = campaign(None)
    assert result.rejected and not result.failed and result.scope.missing == ["N=12 was never judged"]
    assert "power of 2, in `values = tl.load(x_ptr + tl.arange(0, N))` (test_refusals.py:" in str(result)


@pytest.mark.parametrize("slip", ["attribute", "name"])
def test_an_unknown_name_in_one_branch_is_a_crash(slip):
    failures = campaign(slip).failures
    assert {(failure.kind, failure.shapes["x"]) for failure in failures} == {("crash", (32,))}


def test_a_gradient_of_the_wrong_shape_is_no_refusal():
    class Short(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 0

        @staticmethod
        def backward(ctx, upstream):
            return upstream[:16].clone()

    failures = gpuemu.fuzz(Short, COPY, iterations=12, device="cpu", grad=True).failures
    assert {(failure.kind, failure.shapes["x"]) for failure in failures} == {("gradient", (32,))}


def test_a_module_follows_its_inputs_to_the_device():
    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.arange(16.0))

        def forward(self, x):
            y = torch.empty(16, device=x.device)
            copy_kernel[(1,)](self.table, y, 16, None)
            return x + y

    module, op = Lookup(), gpuemu.Op("x[16] -> [16]", lambda x: x + torch.arange(16), dtypes=["float32"])
    result = gpuemu.fuzz(module, op, iterations=4, device="emulated")
    assert result.ok and result.launched and not module.table.is_cuda
