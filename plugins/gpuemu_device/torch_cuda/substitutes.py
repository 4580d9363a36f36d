"""CPU versions of the operators that torch implements only for CUDA, or more precisely there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gpuemu_torch.fused_attention import FUSED_ATTENTION

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _with_out_dtype(product: Callable[..., Any]) -> Callable[..., Any]:
    """A matrix product that accumulates in float32 and rounds once, to a dtype of the caller's choice."""

    def run(*args: Any, out: Any = None, **scalars: Any) -> Any:
        *tensors, dtype = args
        result = product(*(each.float() for each in tensors), **scalars).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return run


def _half_to_float(softmax: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, half_to_float: softmax(x.float() if half_to_float else x, dim, False)


def _histogram(x: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _in_float32(operator: Callable[..., Any], rounded: int = 1, *also: Any) -> Callable[..., Any]:
    """For what a CPU sums in half and CUDA does not. The first `rounded` results go back to half.

    `also` are the dtypes that the other arguments may have.
    """

    def run(first: Any, *rest: Any, **scalars: Any) -> Any:
        floats = [each for each in (first, *rest) if _is_float(each)]
        # Mixed halves are left for the operator to refuse.
        if first.dtype not in _HALVES or any(each.dtype not in (first.dtype, *also) for each in floats):
            return operator(first, *rest, **scalars)
        results = operator(*(each.float() if _is_float(each) else each for each in (first, *rest)), **scalars)
        if isinstance(results, torch.Tensor):
            return results.to(first.dtype)
        return (*(r if r is None else r.to(first.dtype) for r in results[:rounded]), *results[rounded:])

    return run


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _half_to_float(aten._softmax.default),
    aten._log_softmax.default: _half_to_float(_in_float32(aten._log_softmax.default)),
    aten.native_layer_norm.default: _in_float32(aten.native_layer_norm.default, 1, torch.float32),
    aten.native_layer_norm_backward.default: _in_float32(
        aten.native_layer_norm_backward.default, 3, torch.float32
    ),
    aten.convolution_backward.default: _in_float32(aten.convolution_backward.default, 3),
    aten.nll_loss_forward.default: _in_float32(aten.nll_loss_forward.default, 2),
    # Few processors multiply halves, so the products are also many times faster this way.
    **{
        operator.default: _in_float32(operator.default)
        for operator in (
            *(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot),
            *(aten.convolution, aten.embedding_dense_backward, aten.avg_pool3d, aten.avg_pool3d_backward),
        )
    },
    **FUSED_ATTENTION,
    aten.histc.default: _histogram,
    **{
        getattr(product, overload): _with_out_dtype(product.default)
        for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
        for overload in ("dtype", "dtype_out")
    },
}
