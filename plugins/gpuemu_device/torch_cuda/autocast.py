"""CUDA autocast for tensors that torch's dispatcher takes for CPU ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuemu_device.torch_cuda.precision import is_narrow

# From torch.amp's op reference. CPU autocast lowers the same ops as CUDA's, but leaves these alone.
_IN_FLOAT32 = frozenset(
    """__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp
    expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow prod
    reciprocal renorm rsqrt sinh softmax softmin softplus sum tan cross_entropy""".split()  # noqa: SIM905
)


def call_with_autocast(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `func` on "cuda" tensors under the "cuda" autocast state, whatever the CPU's is."""
    enabled = torch.is_autocast_enabled("cuda")
    was_enabled = torch.is_autocast_enabled("cpu")
    if not (enabled or was_enabled):
        return func(*args, **kwargs)
    if enabled and getattr(func, "__name__", "") in _IN_FLOAT32 and kwargs.get("dtype") is None:
        args = [_widened(each) for each in args]
        kwargs = {name: each if name == "out" else _widened(each) for name, each in kwargs.items()}
    dtype = torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", was_enabled)
        torch.set_autocast_dtype("cpu", dtype)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and is_narrow(value.dtype) else value
