"""One kernel behind each way of registering a torch operator."""

import torch

from tests.device.kernels import scale, scale_kernel


@torch.library.triton_op("gpuemu_tests::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scale_kernel)[(1,)](x, out, x.numel(), 2.0, BLOCK=16)
    return out


@torch.library.custom_op("gpuemu_tests::cuda_only", mutates_args=(), device_types="cuda")
def cuda_only(x: torch.Tensor) -> torch.Tensor:
    return scale(x)


@torch.library.custom_op("gpuemu_tests::twos", mutates_args=(), device_types="cuda")
def twos(count: int, device: torch.device) -> torch.Tensor:
    return scale(torch.ones(count, device=device))


library = torch.library.Library("gpuemu_tests", "FRAGMENT")
library.define("registered(Tensor x) -> Tensor")
library.impl("registered", scale, "CUDA")
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", scale, "CompositeImplicitAutograd")
library.define("with_fallback(Tensor x) -> Tensor")
library.impl("with_fallback", lambda x: x + 1, "CompositeImplicitAutograd")
library.impl("with_fallback", scale, "CUDA")
cuda_only.register_fake(lambda x: torch.empty_like(x))
wrapped.register_autograd(lambda ctx, gradient: wrapped(gradient.contiguous()))
cuda_only.register_autograd(lambda ctx, gradient: cuda_only(gradient))
