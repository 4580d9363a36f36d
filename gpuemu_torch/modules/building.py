"""Building a module so that what its constructor derives from a weight, such as a packed copy, follows it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Pair
from gpuemu_torch.modules.holding import Held
from gpuemu_torch.modules.slots import Place, digest, is_plain, slot_of, unseen
from gpuemu_torch.widening import ThreadMode

# These set their first argument without reading it.
_FILLS = frozenset({"uniform_", "normal_", "fill_", "zero_", "copy_", "random_", "bernoulli_"})


@dataclass
class _Made:
    tensor: Any
    key: str
    read_as: list[str] = field(default_factory=list)
    is_read: bool = False  # since it was last filled


class _Watching(ThreadMode):
    """`gifts` has new values for a tensor, by its number and that of the time that it is read."""

    def __init__(self, gifts: Mapping[tuple[int, int], tuple[Any, bool]]) -> None:
        super().__init__()
        self.made: list[_Made] = []
        self._gifts = gifts

    def register(self, module: Any, key: str, tensor: Any) -> None:
        if is_plain(tensor) and not any(each.tensor is tensor for each in self.made):
            self.made.append(_Made(tensor, key))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and not name.endswith("_like") and not name.startswith("new_"):
            for position, tensor in enumerate(tree_leaves((args, kwargs))):
                if is_plain(tensor):
                    self._use(tensor, fills=position == 0 and name in _FILLS)
        return func(*args, **(kwargs or {}))

    def _use(self, tensor: Any, *, fills: bool) -> None:
        with unseen():
            memory = tensor.untyped_storage().data_ptr()
            for number, made in enumerate(self.made):
                if made.tensor.untyped_storage().data_ptr() != memory:
                    continue
                if not (fills or made.is_read):
                    if gift := self._gifts.get((number, len(made.read_as))):
                        own, (value, transposed) = made.tensor.detach(), gift
                        own.copy_(
                            value.reshape(own.shape[::-1]).t() if transposed else value.reshape(own.shape)
                        )
                    made.read_as.append(digest(made.tensor))
                made.is_read = not fills


class Built(Held):
    def __init__(self, make: Callable[[], Any], seed: int) -> None:
        self._make, self._seed = make, seed
        module, made = self._build({})
        super().__init__(module, module)
        names = {id(place.tensor): name for name, place in self._places.items()}
        self._numbers = {names.get(id(m.tensor), f"{at}.{m.key}"): at for at, m in enumerate(made)}
        places = {
            name: Place(made[at].tensor, "dropped") for name, at in self._numbers.items()
        } | self._places
        reads = {name: tuple(made[at].read_as) for name, at in self._numbers.items()}
        self.slots = [slot_of(name, place, reads.get(name, ())) for name, place in places.items()]
        self._take(module.to("cuda"), module)
        self._is_new = True

    def _build(self, gifts: Mapping[tuple[int, int], tuple[Any, bool]]) -> tuple[Any, list[_Made]]:
        watching = _Watching(gifts)
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_module_parameter_registration_hook(watching.register))
            stack.enter_context(register_module_buffer_registration_hook(watching.register))
            stack.enter_context(torch.no_grad())
            torch.manual_seed(self._seed)
            with watching:
                module = self._make()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"{type(module).__name__} is not a torch.nn.Module")
        return module, watching.made

    def _renew(self, state: Mapping[str, Any], pairs: Sequence[Pair]) -> None:
        is_new, self._is_new = self._is_new, False
        if not is_new or any(each.moments for each in pairs):
            gifts = {
                (self._numbers[each.slot], moment): (state[each.source], each.transposed)
                for each in pairs
                for moment in each.moments
            }
            module = self._build(gifts)[0]
            self._take(module.to("cuda"), module)
