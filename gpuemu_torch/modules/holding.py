"""Calling a module with other tensors in place of its own."""

from __future__ import annotations

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Mode, Pair, Slot
from gpuemu_torch.arrays import to_numpy
from gpuemu_torch.modules.dropout import without_dropout
from gpuemu_torch.modules.slots import Place, digest, places_of, slot_of, unseen
from gpuemu_torch.widening import is_widening

_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers"}


class Held:
    """Between calls the module is as its owner left it. What it remembers of earlier calls is kept here."""

    def __init__(self, module: Any, function: Callable[..., Any], *, is_reference: bool = False) -> None:
        self._is_reference, self._wants_cuda = is_reference, False
        self._take(module, function)
        self.slots: Sequence[Slot] = [slot_of(*each) for each in self._places.items()]
        self.training = bool(module.training)
        self._last: list[str] | None = None

    def _take(self, module: Any, function: Callable[..., Any]) -> None:
        self._module, self._function, self._places = module, function, places_of(module)
        self._memory: list[dict[str, Any]] | None = None

    def values(self, name: str) -> np.ndarray:
        with unseen():
            return to_numpy(self._places[name].tensor)

    def call(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        state: Mapping[str, Any],
        pairs: Sequence[Pair],
        mode: Mode,
        updated: Sequence[str] = (),
    ) -> tuple[Any, list[Any]]:
        given = [each for each in tree_leaves((arguments, keywords, state)) if isinstance(each, torch.Tensor)]
        device = given[0].device if given else None
        if not self._is_reference and (now := [digest(state[each.source]) for each in pairs]) != self._last:
            self._renew(state, pairs)
            self._last = now
        pairs = [each for each in pairs if each.held]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(any(each.requires_grad for each in given)))
            stack.enter_context(self._borrowed())
            places = places_of(self._module)
            given_slots = {each.slot for each in pairs}
            # A count of calls starts afresh, as the reference's does.
            counts = {
                n: p
                for n, p in self._places.items()
                if p.role == "buffer" and not p.tensor.is_floating_point()
            }
            places |= {
                name: replace(places[name], tensor=each.tensor)
                for name, each in counts.items()
                if name in places
            }
            own = {name: self._own(each, device) for name, each in places.items() if name not in given_slots}
            own |= {
                each.slot: self._like(self._places[each.slot], state[each.source], each) for each in pairs
            }
            for name, tensor in own.items():
                for table, key in places[name].homes if name in places else ():
                    table[key] = tensor
            if mode.training not in (None, self._module.training):
                self._module.train(mode.training)
            if not mode.dropout:
                stack.enter_context(without_dropout(self._module))
            result = self._run(arguments, keywords)
            homes = {each.source: places[each.slot].homes[0] for each in reversed(pairs)}
            return result, [homes[name][0][homes[name][1]].reshape(state[name].shape) for name in updated]

    def _renew(self, state: Mapping[str, Any], pairs: Sequence[Pair]) -> None:
        """The weights are new, so a packed copy of the old ones must go."""
        self._memory = None

    def _own(self, place: Place, device: Any) -> Any:
        tensor = place.tensor
        if self._is_reference:
            wide = torch.float64 if is_widening() and tensor.is_floating_point() else tensor.dtype
            tensor = tensor.detach().to("meta" if device and device.type == "meta" else "cpu", wide)
            return tensor if place.role == "parameter" else tensor.clone()
        is_original = any(tensor is each.tensor for each in self._places.values())
        if place.role == "attribute" or device is None:
            return tensor  # `module.cuda()` would leave it too.
        if tensor.device != device or (is_original and place.role == "buffer"):
            return tensor.detach().to(device, copy=True)
        return tensor

    def _like(self, place: Place, value: Any, pair: Pair) -> Any:
        """A kernel may count on the dtype and strides that its constructor chose."""
        own = place.tensor
        value = (value.reshape(own.shape[::-1]).t() if pair.transposed else value).reshape(own.shape)
        device = own.device if place.role == "attribute" else value.device
        if self._is_reference or (own.dtype, own.stride(), device) == (
            value.dtype,
            value.stride(),
            value.device,
        ):
            return value if place.role == "parameter" else value.clone()
        return torch.empty_like(own, device=device).copy_(value)

    def _run(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        try:
            with _SaysCuda() if self._wants_cuda else contextlib.nullcontext():
                return self._function(*arguments, **keywords)
        except AssertionError as error:
            line = traceback.extract_tb(error.__traceback__)[-1].line or ""
            if not self._is_reference or self._wants_cuda or "is_cuda" not in line:
                raise
        self._wants_cuda = True
        return self._run(arguments, keywords)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        parts = list(self._module.modules())
        originals = [dict(vars(part)) for part in parts]
        memory = self._memory or [_copied(each) for each in originals]
        for part, remembered, original in zip(parts, memory, originals, strict=False):
            vars(part).update(remembered, training=original["training"])
        try:
            yield
        finally:
            self._memory = None if self._is_reference else [dict(vars(part)) for part in parts]
            for part, original in zip(parts, originals, strict=True):
                vars(part).clear()
                vars(part).update(original)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: copy.copy(value) if type(value) in (dict, list, set) and key not in _TORCHS_OWN else value
        for key, value in attributes.items()
    }


class _SaysCuda(TorchFunctionMode):  # type: ignore[misc]
    """For a reference that insists on a GPU and then needs none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func == torch.Tensor.is_cuda.__get__ else func(*args, **(kwargs or {}))
