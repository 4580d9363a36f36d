"""The error of a sum deep inside a reference, which a kernel may add up one term after another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Jitter

_MAY_CANCEL = frozenset({"sum", "mean"})
_REDUCTIONS = _MAY_CANCEL | {
    "var",
    "var_mean",
    "std",
    "linalg_vector_norm",
    "logsumexp",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
}
# Equal terms all round one way. Past this many, a true size would leave a 1% error too little room to show.
_MOST_DRIFT = 2**13


def add_sum_errors(func: Any, args: Any, kwargs: Any, result: Any, jitter: Jitter, unit: float) -> None:
    name = func.overloadpacket.__name__
    for part in tree_leaves(result):
        if not isinstance(part, torch.Tensor) or part.dtype != torch.float64 or not part.numel():
            continue
        if (terms := _terms(name, args, part)) > 1:
            sizes = func(args[0].abs(), *args[1:], **kwargs) if name in _MAY_CANCEL else part.abs()
            error = unit * (math.sqrt(terms) * sizes + min(terms / 2, _MOST_DRIFT) * part.abs())
            signs = torch.from_numpy(np.asarray(np.sign(jitter(tuple(part.shape)) - 1)))
            part.add_(signs * error.nan_to_num(0, 0, 0))


def _terms(name: str, args: Any, result: Any) -> int:
    if name in _REDUCTIONS:
        return int(args[0].numel() // result.numel())
    if name == "_softmax" and result.dim():
        return int(result.shape[args[1]])
    if name == "convolution":
        is_transposed = args[6]
        return int(args[1].numel() // args[1].shape[1 if is_transposed else 0])
    return 1
