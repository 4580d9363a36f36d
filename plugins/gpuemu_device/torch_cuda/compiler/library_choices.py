"""What a CUDA build of torch decides in C++ by asking the GPU: attention's kernel and a convolution's layout.

Both shape the code that Inductor generates around the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from gpuemu_device.patches import Patch, around
from gpuemu_device.torch_cuda.cuda_api import current_arch
from gpuemu_device.torch_cuda.modes import is_compiling

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PREFER_CUDNN = (9, 10)  # major versions of the arch
_CUDNN_MASKED = -65504.0 if torch.__version__ < "2.12" else -math.inf  # pytorch/pytorch#177842
_ALIGNMENT = 8  # elements, of a mask's rows and of flash attention's heads


@dataclass(frozen=True)
class _Attention:
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[Any, Any, Any]:
        return self.query, self.key, self.value

    @property
    def is_half(self) -> bool:
        return self.query.dtype in (torch.float16, torch.bfloat16)

    @property
    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.inputs)

    def bias(self, masked: float = -math.inf) -> Any:
        mask = self.attn_mask
        if mask is None or mask.dtype is not torch.bool:
            return mask
        zero, never = (
            torch.scalar_tensor(number, dtype=self.query.dtype, device=mask.device)
            for number in (0.0, masked)
        )
        return torch.where(mask, zero, never)

    def can_be_fused(self, *, grouped: bool) -> bool:
        query, key, value = self.inputs
        if any(each.dim() != 4 or each.is_nested or each.dtype != query.dtype for each in self.inputs):
            return False
        shares_heads = grouped and self.enable_gqa and query.shape[1] % key.shape[1] == 0
        return bool(
            all(each.stride(-1) == 1 and each.shape[2] != 0 for each in self.inputs)
            and query.shape[0] == key.shape[0] == value.shape[0]
            and key.shape[1] == value.shape[1]
            and (shares_heads or query.shape[1] == key.shape[1])
            and query.shape[3] == key.shape[3]
            and not (self.is_causal and self.attn_mask is not None)
        )


def _cudnn(call: _Attention) -> Any:
    query, key, value = call.inputs
    if not (
        torch._C._get_cudnn_sdp_enabled()
        and current_arch().capability >= 80
        and call.is_half
        and call.can_be_fused(grouped=True)
        and all(each.shape[3] <= 128 and each.shape[3] % _ALIGNMENT == 0 for each in (query, value))
        and key.shape[2] != 1
        and not (call.attn_mask is not None and call.attn_mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled()
    ):
        return None
    return aten._scaled_dot_product_cudnn_attention.default(
        *call.inputs,
        call.bias(_CUDNN_MASKED),
        call.needs_gradients,
        call.dropout_p,
        call.is_causal,
        scale=call.scale,
    )[0]


def _flash(call: _Attention) -> Any:
    query, key, value = call.inputs
    if not (
        torch._C._get_flash_sdp_enabled()
        and current_arch().capability >= 80
        and call.is_half
        and call.attn_mask is None
        and call.can_be_fused(grouped=True)
        and query.shape[3] == value.shape[3] <= 256
        and not (call.is_causal and query.shape[2] != key.shape[2])
    ):
        return None
    width = int(query.shape[3])
    padding = -width % _ALIGNMENT
    inputs = [aten.pad.default(each, [0, padding]) if padding else each for each in call.inputs]
    scale = 1 / math.sqrt(width) if call.scale is None else call.scale
    result = aten._scaled_dot_product_flash_attention.default(
        *inputs, call.dropout_p, call.is_causal, scale=scale
    )[0]
    return result[..., :width] if padding else result


def _efficient(call: _Attention) -> Any:
    query, key, value = call.inputs
    is_recent = current_arch().capability >= 80
    alignment = 8 if call.is_half else 4 if is_recent else 1
    if not (
        torch._C._get_mem_efficient_sdp_enabled()
        and query.dtype in (torch.float32, torch.float16, *[torch.bfloat16] * is_recent)
        and call.can_be_fused(grouped=False)
        and all(each.shape[3] % alignment == 0 for each in (query, value))
        and (call.attn_mask is None or call.attn_mask.stride(-1) == 1)
    ):
        return None
    if (bias := call.bias()) is not None:
        if not all(stride % _ALIGNMENT == 0 for stride in bias.stride()[:-1]):
            length = bias.shape[-1]
            bias = aten.pad.default(bias, [0, _ALIGNMENT - length % _ALIGNMENT])[..., :length]
        bias = bias.expand(*query.shape[:3], key.shape[2])
    keeps_sums = call.needs_gradients or (bias is not None and bias.requires_grad)
    return aten._scaled_dot_product_efficient_attention.default(
        *call.inputs, bias, keeps_sums, call.dropout_p, call.is_causal, scale=call.scale
    )[0]


def _math(call: _Attention) -> Any:
    if not torch._C._get_math_sdp_enabled():
        return None
    return aten._scaled_dot_product_attention_math.default(
        *call.inputs,
        call.bias(),
        call.dropout_p,
        call.is_causal,
        scale=call.scale,
        enable_gqa=call.enable_gqa,
    )[0]


def _attend(*args: Any, **kwargs: Any) -> Any:
    call = _Attention(*args, **kwargs)
    if not (is_compiling() and call.query.is_cuda):
        return aten.scaled_dot_product_attention.default._op_dk(_COMPOSITE, *args, **kwargs)
    kernels = [_flash, _efficient, _math]
    kernels.insert(0 if current_arch().version[0] in _PREFER_CUDNN else len(kernels), _cudnn)
    for kernel in kernels:
        if (result := kernel(call)) is not None:
            return result
    raise RuntimeError("No available kernel. Aborting execution.")


@contextmanager
def attention_chosen() -> Iterator[None]:
    operator = aten.scaled_dot_product_attention.default
    operator.py_impl(_COMPOSITE)(_attend)
    try:
        yield
    finally:
        del operator.py_kernels[_COMPOSITE]
        operator._dispatch_cache.clear()


def _convolution_format(original: Callable[..., Any], x: Any, weight: Any, backend: Any) -> Any:
    """cuDNN's rule."""
    if not (is_compiling() and x.is_cuda):
        return original(x, weight, backend)
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim())
    is_last = x.dtype is not torch.float64 and last in map(suggest_memory_format, (x, weight))
    return last if is_last else torch.contiguous_format


def patches() -> list[Patch]:
    return [around(torch._C, "_conv_determine_backend_memory_format", _convolution_format)]
