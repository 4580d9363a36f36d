"""Lending a reference the program's own weights, which it then reads a slice at a time.

To the reference, a lent weight is a CPU tensor in the dtype of the run. Nothing of that size is ever made for a
view, a product or a gather. Any other operator gets a copy that lasts as long as it runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Jitter, Selection, Unchecked
from gpuemu_core.sdk.live import Retry
from gpuemu_torch import snapshots
from gpuemu_torch.widening import current_arithmetic, shake

aten = torch.ops.aten
# Elements widened at once: on a CPU they stay in its cache, and on a GPU they keep it busy.
_CPU_SLICE, _GPU_SLICE = 2**19, 2**22
_FEWEST_COLUMNS = 64


class TorchLoan:
    """Implements `plugin.live.Loan`."""

    def __init__(self, tensor: Any) -> None:
        with snapshots.unobserved():
            self._tensor = tensor.detach()
        self.shape, self.dtype = tuple(tensor.shape), dtypes.to_numpy(dtypes.canonical(tensor.dtype))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.read({})

    def read(self, selection: Selection) -> np.ndarray:
        return snapshots.snapshot(_intact(self._tensor), selection)()

    def borrow(self, *, shaken: bool) -> Any:
        arithmetic, real = current_arithmetic(), self._tensor
        dtype = torch.float64 if arithmetic.widened and real.is_floating_point() else real.dtype
        return Lent(real, dtype, arithmetic.jitter if shaken and dtype == torch.float64 else None)


class Lent(torch.Tensor):  # type: ignore[misc]
    real_tensor: Any
    jitter: Jitter | None
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real: Any, dtype: Any, jitter: Jitter | None) -> Lent:
        with snapshots.unobserved():
            lent: Lent = torch.Tensor._make_wrapper_subclass(
                cls, real.shape, real.stride(), real.storage_offset(), dtype=dtype, device="cpu"
            )
        lent.real_tensor, lent.jitter = real, jitter
        return lent

    def __repr__(self) -> str:
        return f"Lent({list(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return np.asarray(copied(self).numpy())

    def tolist(self) -> Any:
        return copied(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            for each in func._schema.arguments:
                if each.alias_info and each.alias_info.is_write:
                    tree_map_only(Lent, _refuse_write, given.get(each.name))
        first = args[0] if args else None
        if isinstance(first, Lent) and func is not aten.view.dtype and _is_view(func):
            with snapshots.unobserved():
                views = func(_intact(first.real_tensor), *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: Lent(view, first.dtype, first.jitter), views)
        if func in _SLICED and (result := _SLICED[func](*args, **kwargs)) is not None:
            return result
        args, kwargs = copied((args, kwargs))
        return func(*args, **kwargs)


def copied(values: Any) -> Any:
    """With an ordinary tensor in place of each lent one."""
    return tree_map_only(Lent, _copy, values)


def _is_view(func: Any) -> bool:
    return bool(func.is_view or func is aten._unsafe_view.default)


def _refuse_write(_: Lent) -> None:
    raise Unchecked("writes to the program's state")


def _intact(real: Any) -> Any:
    """Sharded training frees a weight's memory under the tensor."""
    with snapshots.unobserved():
        if real.numel() and not real.untyped_storage().nbytes():
            raise Retry("weights changed")
    return real


@contextlib.contextmanager
def _reading(lent: Lent) -> Iterator[Any]:
    real = _intact(lent.real_tensor)
    with snapshots.unobserved(), snapshots.aside(real):
        yield real


def _shaken(values: Any, lent: Lent) -> Any:
    if lent.jitter is not None:
        with snapshots.unobserved():
            shake(values, lent.jitter)
    return values


def _copy(lent: Lent) -> Any:
    with _reading(lent) as real:
        whole = torch.empty_like(real, dtype=lent.dtype, device="cpu")
        source, target = torch.atleast_1d(real, whole)
        axis = max(range(source.dim()), key=lambda axis: (source.shape[axis] > 1, source.stride(axis)))
        step = max(1, _GPU_SLICE * source.shape[axis] // max(1, source.numel()))
        for part, place in zip(source.split(step, axis), target.split(step, axis), strict=True):
            place.copy_(part.cpu())
    return _shaken(whole, lent)


def _cast(lent: Lent, dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    return (
        _copy(lent)
        if dtype in (None, lent.dtype) and memory_format in (None, torch.preserve_format)
        else None
    )


def _rows(table: Any, axis: int, indices: Any, lowest: int = 0) -> Any:
    indices = copied(indices)
    if not isinstance(table, Lent) or indices.dtype not in (torch.int32, torch.int64) or not table.dim():
        return None
    axis, size = axis % table.dim(), table.shape[axis]
    with _reading(table) as real:
        # On a GPU, a bad index would end the program's CUDA context.
        if indices.numel() and not lowest <= int(indices.min()) <= int(indices.max()) < size:
            raise IndexError("index out of range in self")
        flat = indices.reshape(-1) % max(1, size)
        if not snapshots.is_on_host(real) and not snapshots.has_room(real.device):
            return None
        step = max(1, _GPU_SLICE * size // max(1, real.numel()))
        parts = [real.index_select(axis, _beside(real, part)).cpu() for part in flat.split(step)]
        rows = torch.cat(parts, axis).to(table.dtype)
        rows = rows.reshape(*real.shape[:axis], *indices.shape, *real.shape[axis + 1 :])
    return _shaken(rows, table)


def _index(table: Any, indices: Any) -> Any:
    return _rows(table, 0, indices[0], -len(table)) if len(indices) == 1 and indices[0] is not None else None


def _beside(real: Any, tensor: Any) -> Any:
    return tensor if snapshots.is_on_host(real) else tensor.to(real.device)


def _product(left: Any, right: Any) -> Any:
    """Of two matrices. None leaves it to torch, which also words the error if they do not fit."""
    fits = left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0] and left.dtype == right.dtype
    if not fits or not left.is_floating_point() or not (left.numel() and right.numel()):
        return None
    if isinstance(left, Lent) and (not isinstance(right, Lent) or left.numel() > right.numel()):
        return _product(right.t(), left.t()).t().contiguous()
    if not isinstance(right, Lent):
        return None
    # Disturbing either factor disturbs each term, and this one is the smaller.
    left = _shaken(left.clone(), right) if right.jitter else copied(left)
    with _reading(right) as real:
        result = torch.empty(len(left), real.shape[1], dtype=left.dtype)
        if snapshots.is_on_host(real):
            return _multiply(left, real, result, "cpu", _CPU_SLICE)
        if snapshots.has_room(real.device):
            with contextlib.suppress(torch.OutOfMemoryError):
                return _multiply(left, real, result, real.device, _GPU_SLICE)
        return _multiply(left, real, result, "cpu", _GPU_SLICE)


def _multiply(left: Any, real: Any, result: Any, device: Any, most: int) -> Any:
    inner = left.shape[1]
    if device == "cpu" and left.itemsize < 4:
        left = left.float()  # Many CPUs have no half arithmetic, and the rest sum in float32 too.
    rows = len(left) if device == "cpu" else max(1, most // inner)
    columns = max(_FEWEST_COLUMNS, most // max(inner, min(rows, len(left))))
    for some, results in zip(left.split(rows), result.split(rows), strict=True):
        some = some.to(device)
        for weights, place in zip(real.split(columns, 1), results.split(columns, 1), strict=True):
            place.copy_(torch.mm(some, weights.to(device).to(left.dtype)))
    return result


def _products(left: Any, right: Any) -> Any:
    if left.dim() != 3 or right.dim() != 3 or len(left) != len(right) or not len(left):
        return None
    if isinstance(right, Lent) and not isinstance(left, Lent) and not right.stride(0):
        folded = _product(left.flatten(0, 1), right[0])
        return folded if folded is None else folded.unflatten(0, left.shape[:2])
    found = [_product(one, other) for one, other in zip(left, right, strict=True)]
    return None if found[0] is None else torch.stack(found)


def _with_vector(matrix: Any, vector: Any) -> Any:
    found = _product(matrix, vector.unsqueeze(-1))
    return found if found is None else found.squeeze(-1)


def _added(product: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def added(bias: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
        if bias.dtype != left.dtype or (found := product(left, right)) is None:
            return None
        found = found if alpha == 1 else found.mul_(alpha)
        return found.add_(copied(bias), alpha=beta) if beta else found

    return added


_SLICED: Mapping[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _products,
    aten.mv.default: _with_vector,
    aten.addmm.default: _added(_product),
    aten.baddbmm.default: _added(_products),
    aten.addmv.default: _added(_with_vector),
    aten.embedding.default: lambda table, indices, *_, **__: _rows(table, 0, indices),
    aten.index_select.default: lambda table, axis, indices: _rows(table, axis, indices.reshape(-1)),
    aten.index.Tensor: _index,
    aten._to_copy.default: _cast,
}
