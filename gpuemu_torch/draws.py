"""Giving a reference the masks that a kernel's dropout drew, from the state of the generator before the call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_torch import snapshots

_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, torch.dropout_)
_LARGEST_ON_A_GPU = 2**24


class TorchDraws:
    """Implements `plugin.live.Draws`."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
        on_gpu = [each for each in tensors if each.is_cuda and not snapshots.is_on_host(each)]
        self._device = on_gpu[0].device if on_gpu else torch.device("cpu")
        generator = torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
        with snapshots.unobserved():
            self._state = generator.get_state()
        # A GPU's masks depend on how many elements it loads at once.
        self._dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.float32)
        if torch.is_autocast_enabled(self._device.type):
            self._dtype = torch.get_autocast_dtype(self._device.type)
        self._masks: list[tuple[Any, Any]] = []
        self._generator: Any = None
        self._others = torch.Generator().manual_seed(0)
        self.redrawn: int | None = None

    @property
    def sizes(self) -> list[int]:
        return [mask.numel() for _, mask in self._masks]

    def given(self, reference: Function) -> Function:
        def run(*args: Any) -> Any:
            with _Masking(self):
                return reference(*args)

        return run

    def mask(self, number: int, like: Any, p: float) -> Any:
        """The same in every run, or the oracle would take the difference for rounding."""
        with snapshots.unobserved():
            if number == len(self._masks):
                self._masks.append(((like.shape, p), self._drawn(like, p)))
            if self._masks[number][0] != (like.shape, p):
                raise Unchecked("random")
            if number == self.redrawn:
                return torch.rand(like.shape, generator=self._others) >= p
        return self._masks[number][1]

    def _drawn(self, like: Any, p: float) -> Any:
        if self._device.type == "cpu":
            noise = torch.empty_like(like, dtype=self._dtype)
            return noise.bernoulli_(1 - p, generator=self._private()).bool()
        with snapshots.on_gpu(self._device):
            if like.numel() > _LARGEST_ON_A_GPU or not snapshots.has_room(self._device):
                raise Unchecked("random")
            values = torch.empty_like(like, dtype=self._dtype, device=self._device)
            return torch._fused_dropout(values, 1 - p, self._private())[1].cpu().bool()

    def _private(self) -> Any:
        if self._generator is None:
            self._generator = torch.Generator(self._device).set_state(self._state)
        return self._generator


class _Masking(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, draws: TorchDraws) -> None:
        super().__init__()
        self._draws, self._count = draws, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(func is each for each in _DROPOUTS):
            return func(*args, **(kwargs or {}))
        given: Mapping[str, Any] = dict(zip(("input", "p", "train", "inplace"), args, strict=False)) | (
            kwargs or {}
        )
        values, p = given["input"], given.get("p", 0.5)
        if not (given.get("train", given.get("training", True)) and 0 < p < 1 and values.numel()):
            return func(*args, **(kwargs or {}))
        mask = self._draws.mask(self._count, values, p)
        self._count += 1
        result = values * mask * (1 / (1 - p))
        return values.copy_(result) if given.get("inplace") or func is torch.dropout_ else result
