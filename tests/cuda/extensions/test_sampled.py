"""A CUDA extension in sampled and in muted sessions."""

import numpy as np
import pytest
import torch
from torch.utils.cpp_extension import load_inline

from gpuemu_core.base.errors import KernelFault, Unsupported
from gpuemu_core.plugin.device import Sample
from gpuemu_device.sanitizer import selection
from tests.device.kernels import session

SOURCE = r"""
#include <cublas_v2.h>
using torch::Tensor;

__global__ void affine_kernel(const float* x, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = 2 * x[i] + 1;
}

__global__ void fold_kernel(const float* x, float* y) {
  atomicAdd(y + threadIdx.x, x[blockIdx.x * blockDim.x + threadIdx.x]);
}

__global__ void revising_kernel(const float* x, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = -1;
  __syncthreads();
  float left = x[i];
  while (left > 1) left /= 3;
  y[i] = left;
}

#define BLOCKS(x) (x.numel() + 255) / 256, 256

Tensor into(Tensor x, Tensor y) {
  affine_kernel<<<BLOCKS(x)>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}

Tensor affine(Tensor x) { return into(x, torch::empty_like(x)); }

Tensor folded(Tensor x) {
  Tensor y = torch::empty_like(x);
  cudaMemset(y.data_ptr<float>(), 0, y.nbytes());
  fold_kernel<<<BLOCKS(x)>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}

Tensor revised(Tensor x) {
  Tensor y = torch::zeros_like(x);
  revising_kernel<<<BLOCKS(x)>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}

Tensor squared(Tensor x) {
  Tensor y = torch::empty_like(x);
  const float one = 1, zero = 0, *a = x.data_ptr<float>();
  const int n = x.size(0);
  cublasHandle_t handle;
  cublasCreate(&handle);
  cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, a, n, a, n, &zero, y.data_ptr<float>(), n);
  cublasDestroy(handle);
  return y;
}
"""
UNARY = ["affine", "folded", "revised", "squared"]
SMALL = Sample(64, 2, whole=4096, seconds=30)
HUGE = Sample(4096, 1, whole=1 << 20, seconds=1)


@pytest.fixture(scope="module")
def built():
    declarations = [f"torch::Tensor {name}(torch::Tensor);" for name in UNARY]
    declarations.append("torch::Tensor into(torch::Tensor, torch::Tensor);")
    with session():
        return load_inline("sampled", declarations, SOURCE, functions=[*UNARY, "into"])


# With whether the ends are known.
MODELS = {
    "two kernels": (lambda built, x: built.affine(built.affine(x)), True),
    "in place": (lambda built, x: built.into(x, x), True),
    "atomics": (lambda built, x: built.folded(x), False),
    "a branch on unknown values": (lambda built, x: built.revised(x + 5), True),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_is_known_is_what_a_whole_run_gives(built, name, monkeypatch):
    monkeypatch.setattr(selection, "MAX_BLOCKS", 48)
    (model, knows_ends), results = MODELS[name], []
    for sample in (SMALL, None):
        torch.manual_seed(0)
        with session(sample=sample) as seen:
            x = torch.zeros(64, 256, device="cuda")
            x[:2], x[-2:] = torch.randn(2, 256), torch.randn(2, 256)
            rows = list(model(built, x))
            results.append(
                [np.stack([seen.unknown(row) for row in rows]), np.stack([row.cpu() for row in rows])]
            )
    (unknown, found), (_, expected) = results
    assert unknown[32].all()
    assert (unknown[[0, 1, -2, -1]] != knows_ends).all()
    assert np.array_equal(found[~unknown], expected[~unknown])


def test_a_first_block_that_branches_on_an_unknown_value_is_unsupported(built):
    with session(sample=SMALL) as seen, pytest.raises(Unsupported, match="decides a branch"):
        built.revised(torch.zeros(64, 256, device="cuda").cumsum(0))
    assert not seen.record().findings


@pytest.mark.parametrize(
    ("size", "text"), [((1 << 30) - 1, "outside its allocation"), (3 << 30, r"x\[-|wrapped")]
)
def test_a_fault_of_the_last_block_is_found_and_named(built, size, text):
    with pytest.raises(KernelFault, match=text) as raised, session(sample=HUGE):
        built.affine(torch.zeros(size, device="cuda"))
    assert raised.value.details["program"] == [(size - 1) // 256, 0, 0]


def test_a_large_product_of_cublas_is_unknown(built):
    with session(sample=HUGE) as seen:
        assert seen.unknown(built.squared(torch.zeros(32768, 32768, device="cuda"))[0]).all()


def test_muting_stops_kernels_and_not_cublas(built):
    with session(muted=True) as seen:
        x = torch.ones(16, 16, device="cuda")
        assert built.affine(x).eq(0).all()
        assert built.squared(x).eq(16).all()
    assert len(seen.launches) == 2
