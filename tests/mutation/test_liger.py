"""Whole default campaigns on Liger-Kernel as it is published."""

import pytest
import torch
import torch.nn.functional as F

import gpuemu
from benchmarks.mutation.subjects import SUBJECTS, liger


@pytest.fixture(autouse=True)
def _own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path))


@pytest.mark.parametrize("name", ["liger.softmax", "liger.rms_norm"])
def test_a_default_campaign_passes_with_gradients(name):
    subject = SUBJECTS[name]
    result = gpuemu.fuzz(subject.wrapper, subject.op, framework="torch", device="emulated", grad=True)
    assert result.ok, result
    assert len(result.cases) >= 100 and result.failed == 0
    # A case's result is judged before its gradients, so these had a right result too.
    right = [case.status == "pass" or case.message.startswith("gradients:") for case in result.cases[:100]]
    assert sum(right) >= 95 and result.passed >= 70
    assert all(case.launched for case in result.cases if case.status == "pass")
    assert all(
        "exceeds the recommended" in case.message for case in result.cases if case.status == "rejected"
    )


def bias_gradient(group_norm, upstream):
    channels = upstream.shape[1]
    weight = torch.ones(channels, dtype=upstream.dtype, device=upstream.device)
    bias = torch.zeros_like(weight, requires_grad=True)
    group_norm(torch.randn_like(upstream), weight, bias).backward(upstream)
    return bias.grad.cpu().tolist()


def liger_group_norm(x, weight, bias):
    return liger("group_norm")(x, weight, bias, x.shape[1], 1, 1e-5)


# The defects that campaigns find in Liger, shown without the oracle.


def test_group_norm_sums_the_bias_gradient_in_half_precision():
    with gpuemu.emulate():
        upstream = torch.ones(1000, 2, 1, dtype=torch.bfloat16, device="cuda")
        assert bias_gradient(liger_group_norm, upstream) == [256, 256]  # not 1000


def test_group_norm_rounds_float16_gradients_to_bfloat16():
    with gpuemu.emulate():
        upstream = torch.ones(1, 2, 257, dtype=torch.float16, device="cuda")
        assert bias_gradient(liger_group_norm, upstream) == [256, 256]  # float16 holds 257 exactly


def test_group_norm_loses_the_variance_beside_a_large_mean():
    x = 1000 + torch.randn(8, 2, 256, generator=torch.Generator().manual_seed(0)) / 2
    weight, bias = torch.ones(2), torch.zeros(2)
    expected = F.group_norm(x.double(), 1)
    with gpuemu.emulate():
        result = liger_group_norm(x.cuda(), weight.cuda(), bias.cuda()).cpu()
    assert (F.group_norm(x, 1) - expected).abs().max() < 1e-3
    assert (result - expected).abs().max() > 0.1


def test_cross_entropy_gives_transposed_logits_as_their_own_gradient():
    with gpuemu.emulate():
        logits = torch.arange(6.0, device="cuda").view(3, 2).T.requires_grad_()
        liger("cross_entropy")(logits, torch.tensor([0, 1], device="cuda")).backward()
        assert logits.grad.tolist() == logits.tolist()


def test_total_variation_sums_a_row_in_half_precision():
    with gpuemu.emulate():
        p = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")
        distance = liger("tvd")(p, torch.zeros_like(p), reduction="sum")
        assert (distance.dtype, distance.item()) == (torch.float32, 128)  # not 128.5
