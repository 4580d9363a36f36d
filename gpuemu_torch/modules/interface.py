"""torch behind the core's interface to modules."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Arithmetic, Holder, Work
from gpuemu_torch.arrays import to_numpy
from gpuemu_torch.modules.building import Built
from gpuemu_torch.modules.holding import Held
from gpuemu_torch.modules.slots import unseen
from gpuemu_torch.modules.tampering import tampering
from gpuemu_torch.widening import OnCpu, ThreadMode

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # the left operand's place
_RECURRENT, _RECURRENT_ARGUMENTS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"}), 9
_STEP_COST = (
    2**19
)  # A step of a recurrent layer is a dozen calls, which take as long as this much arithmetic.


class TorchModules:
    def hold(self, kernel: Any, *, is_reference: bool = False) -> Holder | None:
        module = getattr(kernel, "__self__", kernel)
        if not isinstance(module, torch.nn.Module) or any(map(_is_opaque, module.modules())):
            return None
        return Held(module, kernel, is_reference=is_reference)

    def build(self, make: Callable[[], object], seed: int) -> Holder:
        return Built(make, seed)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        python, numpy = random.getstate(), np.random.get_state()
        with torch.random.fork_rng(devices=[]), OnCpu(Arithmetic(widened=False)):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                yield
            finally:
                random.setstate(python)
                np.random.set_state(numpy)

    @contextlib.contextmanager
    def without_data(self) -> Iterator[Work]:
        counting = _Counting()
        with torch.device("meta"), _OnMeta(counting.work), torch.no_grad(), counting:
            yield counting.work

    def wanted_data(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError | TypeError) and "meta" in str(error).lower()

    def blank(self, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.zeros(shape, dtype=getattr(torch, dtype))

    def spread(self, ends: Any, axis: int, shape: tuple[int, ...]) -> Any:
        whole = ends.new_zeros(shape)
        if kept := ends.shape[axis] // 2:
            whole.narrow(axis, 0, kept).copy_(ends.narrow(axis, 0, kept))
            whole.narrow(axis, shape[axis] - kept, kept).copy_(ends.narrow(axis, kept, kept))
        return whole

    def ends(self, array: Any, axis: int, kept: int) -> Any:
        last = array.narrow(axis, array.shape[axis] - kept, kept)
        return torch.cat([array.narrow(axis, 0, kept), last], axis)

    def peek(self, array: Any, axis: int, kept: int) -> np.ndarray:
        with unseen():
            return to_numpy(self.ends(array, axis, kept))

    def tampering(self, filename: str) -> Callable[[Sequence[Any]], str | None]:
        return tampering(filename)


def _is_opaque(module: Any) -> bool:
    """TorchScript keeps its tensors in C++, and a lazy module has yet to make them."""
    return isinstance(module, torch.jit.ScriptModule) or any(
        map(torch.nn.parameter.is_lazy, module._parameters.values())
    )


class _OnMeta(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Whatever device the code names."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "cpu"):
            return args[0]
        if name in _RECURRENT and len(args) == _RECURRENT_ARGUMENTS and isinstance(args[3], bool):
            return self._recurrent(*args)
        if kwargs.get("device") is not None:
            kwargs["device"] = "meta"
        if name == "to":
            args = ["meta" if isinstance(each, str | torch.device) else each for each in args]
        return func(*args, **kwargs)

    def _recurrent(self, x: Any, state: Any, weights: Any, *options: Any) -> tuple[Any, ...]:
        """torch would trace each step of each layer."""
        states, is_bidirectional = tree_leaves(state), options[-2]
        self._work.steps += math.prod(x.shape[:2]) * sum(each.numel() for each in weights)
        self._work.steps += x.shape[int(options[-1])] * states[0].shape[0] * _STEP_COST
        result = x.new_empty((*x.shape[:2], states[0].shape[-1] * (1 + is_bidirectional)))
        return result, *map(torch.empty_like, states)


class _Counting(ThreadMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        made = max(
            (each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)), default=0
        )
        if not func.is_view:
            self.work.peak = max(self.work.peak, made)
            self.work.steps += made
        if name in _PRODUCTS:
            self.work.steps += made * args[_PRODUCTS[name]].shape[-1]
        elif name == "convolution":
            is_transposed = args[6]
            if is_transposed and args[0].shape[1] != args[1].shape[0]:  # Without data, torch lets this by.
                raise RuntimeError(
                    f"the weight has {args[1].shape[0]} channels, and the input {args[0].shape[1]}"
                )
            self.work.steps += (args[0].numel() if is_transposed else made) * math.prod(args[1].shape[1:])
        return result
