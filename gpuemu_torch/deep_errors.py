"""Errors of steps deep inside a reference, which no disturbance of its inputs stands for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Jitter

_MAY_CANCEL = frozenset({"sum", "mean", "cumsum"})
_ALONG_AN_AXIS = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"})
_REDUCTIONS = _MAY_CANCEL | {"var", "var_mean", "std", "linalg_vector_norm", "logsumexp", "prod", "trace"}
_PRODUCTS = frozenset({"dot", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv", "convolution"})
# Kernels write these with exp(x) ± 1, which is only as good as the 1. The second sort then multiply by x.
_AROUND_ONE = frozenset({"tanh", "expm1", "log1p", "softplus", "elu", "celu", "log_sigmoid_forward", "erf"})
_X_TIMES_THAT = frozenset({"gelu", "mish"})
_STEPS_AROUND_ONE = 8
# Equal terms all round one way. Past this many, a true size would leave a 1% error too little room to show.
_MOST_DRIFT = 2**13


def add_deep_errors(func: Any, args: Any, kwargs: Any, result: Any, jitter: Jitter, unit: float) -> None:
    """`unit` is the error of one float32 step."""
    name = func.overloadpacket.__name__

    def errors(shape: tuple[int, ...]) -> Any:
        return torch.from_numpy(np.asarray(jitter(shape) - 1))

    for part in tree_leaves(result):
        if not isinstance(part, torch.Tensor) or part.dtype != torch.float64 or not part.numel():
            continue
        shape, size = tuple(part.shape), None
        if name in _PRODUCTS:
            # Each term's operands round, and tf32 cuts them all towards zero.
            squares = [each.square() if isinstance(each, torch.Tensor) else each for each in args]
            spread = func(*squares, **kwargs).abs().sqrt().nan_to_num(0, 0, 0)
            part.mul_(1 + errors(()) / 2).add_(spread * errors(shape) / 2)
        if (terms := _terms(name, args, part)) > 1:
            sizes = func(args[0].abs(), *args[1:], **kwargs) if name in _MAY_CANCEL else part.abs()
            size = math.sqrt(terms) * sizes + min(terms / 2, _MOST_DRIFT) * part.abs()
        elif name in _AROUND_ONE | _X_TIMES_THAT and shape == args[0].shape:
            size = _STEPS_AROUND_ONE * (args[0].abs() if name in _X_TIMES_THAT else part != 0)
        if size is not None:
            part.add_(errors(shape).sign() * (unit * size.double()).nan_to_num(0, 0, 0))


def _terms(name: str, args: Any, result: Any) -> int:
    """How many a kernel may add up, one after another, for one element."""
    if name in _ALONG_AN_AXIS:
        return int(result.shape[args[1]]) if result.dim() else 1
    if name == "nll_loss_forward":
        return int(args[1].numel() // result.numel())
    if name in _REDUCTIONS or "avg_pool" in name or "loss" in name:
        return int(args[0].numel() // result.numel())
    if name == "convolution":
        is_transposed = args[6]
        return int(args[1].numel() // args[1].shape[1 if is_transposed else 0])
    return int(args[-1].shape[-min(2, args[-1].dim())]) if name in _PRODUCTS else 1
