"""The numpy adapter."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuemu_core.adapters.wide_array import as_wide
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.layouts import HostBuffer, Layout
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction, Pullback, Report
from gpuemu_core.plugin.device import Session


class HostArgument:
    def __init__(self, values: np.ndarray, layout: Layout) -> None:
        self.buffer = HostBuffer(values, layout)
        self.array: Any = self.buffer.view

    def write(self, values: np.ndarray) -> None:
        self.buffer.view[...] = values

    def read(self) -> np.ndarray:
        return self.buffer.view.copy()

    def gaps_intact(self) -> bool:
        return self.buffer.gaps_intact()

    def shares_memory(self, other: Any) -> bool:
        return isinstance(other, np.ndarray) and np.may_share_memory(other, self.buffer.storage)


class NumpyAdapter(Adapter):
    name = "numpy"
    strided = True

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    def choose_device(self, requested: str) -> str:
        if requested not in ("auto", "cpu"):
            raise UsageError(f"a numpy kernel runs on the cpu, not on device {requested!r}")
        return "cpu"

    def place(self, values: np.ndarray, layout: Layout, device: str, session: Session | None) -> HostArgument:
        return HostArgument(values, layout.guarded())

    def calling(self, device: str, dtypes: Sequence[str], report: Report) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def zeroing_allocations(self) -> AbstractContextManager[object]:
        from unittest import mock  # It loads asyncio, which most runs never need.

        return mock.patch.multiple(np, empty=np.zeros, empty_like=np.zeros_like)

    def vjp(self, function: FlatFunction, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
        raise UsageError("grad=True needs a framework with gradients: torch, jax or tf")

    def evaluate(
        self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic
    ) -> list[np.ndarray | None]:
        private = [as_wide(a.copy(), arithmetic) if arithmetic.widened else a.copy() for a in arrays]
        with np.errstate(all="ignore"):
            return [None if result is None else np.asarray(result) for result in function(*private)]
