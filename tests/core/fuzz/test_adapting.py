import pytest

import gpuemu

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, normalized_shape, weight, bias, eps):
        return F.layer_norm(x, normalized_shape, weight, bias, eps)


class FixedEps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps=1e-5):
        return F.rms_norm(x, weight.shape, weight, 1e-5)


def fuzz(kernel, op):
    return gpuemu.fuzz(kernel, op, iterations=26, device="cpu", dtypes=["float32"], layouts=["contiguous"])


@pytest.mark.parametrize("kernel", [Norm, Norm.apply, F.layer_norm])
def test_normalized_shape_is_supplied(kernel):
    result = fuzz(kernel, "layernorm")
    assert result.ok and result.cases[0].shapes.keys() == {"x", "w", "b"}


def test_an_autograd_functions_conventions_are_varied():
    failures = fuzz(FixedEps, "rmsnorm").failures
    assert failures and 1e-5 not in {failure.scalars["eps"] for failure in failures}


def test_the_other_attention_layout_is_named():
    def sequence_first(q, k, v):
        assert q.dim() == 4
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    def outcome(op):
        return gpuemu.fuzz(sequence_first, op, iterations=3, device="cpu", dtypes=["float32"], seed=1)

    assert "attention_bshd" in str(outcome("attention"))
    assert outcome("attention_bshd").ok
