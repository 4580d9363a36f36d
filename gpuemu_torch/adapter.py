"""PyTorch behind the adapter interface."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import UsageError, missing_extra
from gpuemu_core.sdk.kernels import (
    Adapter,
    Arithmetic,
    FlatFunction,
    Layout,
    Modules,
    Placed,
    Pullback,
    Report,
    Session,
    find_engines,
)
from gpuemu_torch import arrays
from gpuemu_torch.modules.interface import TorchModules
from gpuemu_torch.recompiles import always_compiling
from gpuemu_torch.widening import computing

_COPIED_RESULT = 2**20


class TorchAdapter(Adapter):
    name = "torch"
    strided = True

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def versions(self) -> dict[str, str]:
        found = {"torch": str(torch.__version__)}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found["triton"] = importlib.metadata.version("triton")
        return found

    def choose_device(self, requested: str) -> str:
        # With Triton but not all that its engine needs, emulation says what is missing. The CPU would not.
        can_emulate = find_engines("emulated") or importlib.util.find_spec("triton")
        if requested == "auto":
            return "cuda" if _has_gpu() else "emulated" if can_emulate else "cpu"
        if requested == "cuda" and not _has_gpu():
            raise UsageError("device 'cuda' needs a GPU, and PyTorch sees none; use 'emulated'")
        if requested == "emulated" and not can_emulate:
            raise missing_extra("Triton", "triton")
        return requested

    def describe_device(self, device: str) -> str:
        return str(torch.cuda.get_device_name()) if device == "cuda" else super().describe_device(device)

    def default_precision(self, device: str, call: Callable[[], object] | None = None) -> str | None:
        return "tf32" if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else None

    def to_numpy(self, array: Any) -> np.ndarray:
        return arrays.to_numpy(array)

    def place(self, values: np.ndarray, layout: Layout, device: str, session: Session | None) -> Placed:
        if device == "cuda":
            return arrays.GpuTensor(values, layout)
        return arrays.HostTensor(values, layout, session)

    def calling(self, device: str, dtypes: Sequence[str], report: Report) -> AbstractContextManager[object]:
        return always_compiling(report)

    def modules(self) -> Modules:
        return TorchModules()

    def zeroing_allocations(self) -> AbstractContextManager[object]:
        return _Zeroing()

    def vjp(self, function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
        with torch.enable_grad():
            outputs = function(*(primal.requires_grad_() for primal in primals))

        def pullback(upstream: Sequence[Any]) -> Sequence[Any]:
            pairs = zip(outputs, upstream, strict=False)
            flowing = [(y, g) for y, g in pairs if g is not None and getattr(y, "requires_grad", False)]
            if not flowing:
                return [None] * len(primals)
            roots, gradients = zip(*flowing, strict=True)
            return list(torch.autograd.grad(roots, primals, gradients, allow_unused=True))

        return outputs, pullback

    def evaluate(
        self, function: FlatFunction, arrays_in: Sequence[np.ndarray], arithmetic: Arithmetic, /
    ) -> list[np.ndarray | None]:
        with torch.inference_mode(False):
            private = [arrays.from_numpy(np.array(values, order="C")) for values in arrays_in]
        with computing(arithmetic):
            results = function(*private)
        return [_taken(r) if self.owns(r) else None if r is None else np.asarray(r) for r in results]


def _taken(result: Any) -> np.ndarray:
    """A reference's result. A large one is not held twice."""
    if type(result) is torch.Tensor and result.dtype == torch.float64 and result.numel() > _COPIED_RESULT:
        return np.asarray(result.contiguous().numpy(force=True))
    return arrays.to_numpy(result.clone() if hasattr(result, "real_tensor") else result)


class _Zeroing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").removeprefix("new_").startswith("empty"):
            result.detach().zero_()
        return result


def _has_gpu() -> bool:
    # Asks the driver: inside `emulate()`, torch.cuda.is_available() is always true.
    count = getattr(torch._C, "_cuda_getDeviceCount", None)
    return count is not None and count() > 0
