"""What is seen of a float32 call's arithmetic. The CPU stands in for a GPU here; test_gpu.py has the real one."""

import pytest
import torch

import gpuemu
from gpuemu_core.live.observer import Observer
from gpuemu_torch.live import TorchLive
from gpuemu_torch.onlooker import TorchOnlooker
from gpuemu_triton.live.onlooker import has_tf32_dot
from tests.live.support import outcome, tf32_allowed
from tests.live.test_torch import FAILED, PASSED, randn

IN_DOUBT = (0, 0, 1, {})


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(TorchLive, "onlooker", lambda self, inputs: TorchOnlooker(inputs))
    monkeypatch.setattr(Observer, "on_gpu", lambda self, forms: True)
    monkeypatch.setattr(Observer, "watching_launches", lambda self: torch.no_grad())


def cut(x):
    return (x.view(torch.int32) >> 13 << 13).view(torch.float32)


def natively(function, start=torch.empty_like):
    def kernel(a, b):
        c = start(a)
        with torch._C._DisableTorchDispatch():
            c.copy_(function(a, b))
        return c + 0

    return kernel


def in_tf32(a, b):
    return cut(a) @ cut(b)


@pytest.mark.parametrize(
    ("kernel", "is_allowed", "expected"),
    [
        (torch.mm, False, PASSED),
        (in_tf32, False, FAILED),
        (in_tf32, True, PASSED),
        (lambda a, b: (a[:, :, None] * b).sum(1) * 1.0005, True, FAILED),
        (natively(in_tf32), False, PASSED),
        (natively(in_tf32, torch.zeros_like), False, PASSED),
        (natively(in_tf32, torch.clone), False, PASSED),
        (natively(lambda a, b: a @ b * 1.0005), False, IN_DOUBT),
        (natively(lambda a, b: a @ b * 1.02), False, FAILED),
    ],
)
def test_a_product_is_held_to_what_it_ran(kernel, is_allowed, expected):
    with tf32_allowed(is_allowed):
        gpuemu.validate("matmul")(lambda a, b: kernel(a, b))(randn(64, 64), randn(64, 64, seed=1))
    assert outcome() == expected


def test_native_code_has_no_excuse_where_nothing_is_multiplied():
    kernel = natively(lambda a, b: (a + b).softmax(1) * 1.0005)
    gpuemu.validate(reference=lambda a, b: (a + b).softmax(1))(kernel)(randn(64, 64), randn(64, 64, seed=1))
    assert outcome() == FAILED


def test_tf32_is_read_from_triton_code():
    def dot(precision, dtype="f32"):
        shape = f"tensor<64x64x{dtype}>"
        return f"%c = tt.dot %a, %b, %zero, inputPrecision = {precision} : {shape} * {shape} -> tensor<64x64xf32>\n"

    mma = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    assert (
        has_tf32_dot(dot("tf32"), mma)
        and has_tf32_dot(None, mma)
        and has_tf32_dot(dot("tf32x3") + dot("tf32"), mma)
    )
    assert not has_tf32_dot(dot("tf32x3"), mma) and not has_tf32_dot(dot("tf32", "f16"), "")
