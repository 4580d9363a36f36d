"""Which torch ops treat the rows of a batch independently, so that a few rows can be computed alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_device.torch_cuda.aten import PADS, POOLS, Call, Effect, describe_call, names
from gpuemu_device.torch_cuda.storage import tensors_in

_BROADCASTING = names("hardswish _prelu_kernel log_sigmoid_forward fill zero ones_like full_like")
_SIZED = names("ones full new_ones new_full")
_ALONG_DIM = names(
    """_softmax _safe_softmax _log_softmax sum mean prod var std var_mean std_mean logsumexp linalg_vector_norm
    amax amin max min argmax argmin cumsum cumprod logcumsumexp flip glu sort topk cat stack"""
)
# The arguments whose first axis is the batch.
_BATCHED = {
    **dict.fromkeys(POOLS | PADS | names("mm mv im2col upsample_nearest2d upsample_bilinear2d"), ("self",)),
    **dict.fromkeys(("convolution", "native_group_norm"), ("input",)),
    "addmm": ("mat1",),
    "bmm": ("self", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "embedding": ("indices",),
    "_scaled_dot_product_flash_attention_for_cpu": ("query", "key", "value"),
}
_BROADCAST_TOO = {
    "addmm": "self",
    "baddbmm": "self",
    "_scaled_dot_product_flash_attention_for_cpu": "attn_mask",
}


@dataclass(frozen=True)
class Split:
    """The rows lie along `axis` of the first result, and along the first axis of any other that has them."""

    call: Call
    length: int
    axes: Mapping[str, int]  # by argument
    axis: int = 0

    def part(self, start: int, count: int) -> Call:
        """The call for these rows alone."""

        def cut(name: str, value: Any) -> Any:
            if name == "size":
                return [count, *value[1:]]
            if name == "N":  # of a group norm
                return count
            if name not in self.axes or value is None:
                return value
            if isinstance(value, torch.Tensor):
                return value.narrow(self.axes[name], start, count)
            return [cut(name, each) for each in value]

        call = self.call
        args = [cut(name, value) for name, value in zip(call.operator.arguments, call.args, strict=False)]
        return describe_call(call.func, args, {name: cut(name, value) for name, value in call.kwargs.items()})


def split_of(call: Call, shape: Sequence[int]) -> Split | None:
    """`shape` is that of its first result."""
    name, named = call.operator.name, call.named
    if not shape or call.operator.random or len(call.mutated) > 1:
        return None

    def spanning(arguments: Any) -> list[str]:
        """Those that are not broadcast along the batch."""
        return [
            each
            for each in arguments
            if (found := tensors_in([named.get(each)]))
            and all(tensor.dim() == len(shape) and len(tensor) == shape[0] for tensor in found)
        ]

    if name == "native_batch_norm" and named["training"]:
        # An instance norm comes as a batch of one, with the channels of all rows side by side.
        is_instance = shape[0] == 1 and not call.mutated
        return Split(call, shape[1], {"input": 1, "weight": 0, "bias": 0}, 1) if is_instance else None
    if call.operator.elementwise or call.effect is Effect.COPY or name in _BROADCASTING:
        batched = spanning(named)
    elif name in _BATCHED:
        batched = [*_BATCHED[name], *spanning([_BROADCAST_TOO.get(name)])]
    elif name in _SIZED:
        batched = []
    elif (first := _first_with_rows(name, named, len(shape))) is not None:
        batched = [first]
    else:
        return None
    batched += [each for each in call.operator.outs if each in named]
    if any(
        not tensor.dim() or len(tensor) != shape[0] for tensor in tensors_in(named[each] for each in batched)
    ):
        return None
    return Split(call, shape[0], dict.fromkeys(batched, 0))


def _first_with_rows(name: str, named: Mapping[str, Any], rank: int) -> str | None:
    """The name of the first argument, if the others say that its first axis is left alone."""
    first = next(iter(named), None)
    if name in _ALONG_DIM:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        rank = rank if name in ("cat", "stack") else named["self"].dim()
        return first if dims and rank and all(dim % rank for dim in dims) else None
    if name == "native_layer_norm":
        return first if len(named["normalized_shape"]) < rank else None
    if name == "constant_pad_nd":
        return first if len(named["pad"]) < 2 * rank else None
    return first if name == "native_batch_norm" else None
