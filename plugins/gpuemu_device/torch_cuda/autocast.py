"""CUDA autocast for tensors that torch's dispatcher takes for CPU ones.

Torch's rules are kernels that cast only tensors whose device is CUDA. So each is given stand-ins that say so,
and whatever it does to those is done to the real tensors.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from gpuemu_device.torch_cuda.modes import DISPATCH_MODES, Watcher
from gpuemu_device.torch_cuda.storage import on_device, tensors_in, unobserved

Key = torch._C.DispatchKey
# No tensor has this key. While it is on, it stops each operator that has a rule, also inside a composite one.
_HOOK = Key.AutocastIPU
_CUDA = torch.device("cuda", 0)
_registering = threading.Lock()


class _State(threading.local):
    hooked = False


_state = _State()


def call_with_autocast(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `func` on "cuda" tensors under the "cuda" autocast state, whatever the CPU's is."""
    enabled = torch.is_autocast_enabled("cuda")
    if not (enabled or torch.is_autocast_enabled("cpu") or _state.hooked):
        return func(*args, **kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(Key.AutocastCPU, True), _hooked(enabled):
        return func(*args, **kwargs)


@contextmanager
def autocast_resumed() -> Iterator[None]:
    """Torch turns autocast off around a dispatch mode. On a GPU, it stays on inside an operator with no rule."""
    with ExitStack() as guards:
        for key in (Key.AutocastCUDA, _HOOK) * _state.hooked:
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def has_rule(operator: Any) -> bool:
    """Whether autocast is on, and a library has registered a rule for this overload."""
    return bool(
        torch.is_autocast_enabled("cuda")
        and isinstance(operator, torch._ops.OpOverload)
        and torch._C._dispatch_has_kernel(operator.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), Key.AutocastCUDA)
    )


def apply_rule(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    relay = _Relay()
    with unobserved():
        args, kwargs = tree_map_only(torch.Tensor, _stand_in, (args, kwargs))
    with (
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowAutograd(),
        _hooked(False),
        DISPATCH_MODES.holding(relay),
    ):
        result = operator._op_dk(Key.AutocastCUDA, *args, **kwargs)
    return _real(result)


@contextmanager
def _hooked(on: bool) -> Iterator[None]:
    if on:
        with _registering:
            _hooks()
    before, _state.hooked = _state.hooked, on
    try:
        with torch._C._SetExcludeDispatchKeyGuard(_HOOK, not on), ExitStack() as guards:
            if on:
                guards.enter_context(torch._C._IncludeDispatchKeyGuard(_HOOK))
            yield
    finally:
        _state.hooked = before


@functools.cache
def _hooks() -> tuple[Any, ...]:
    """The registrations, which last as long as their libraries."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _HOOK.name)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(operator, functools.partial(_stopped, operator), _HOOK.name)
    for packet in (torch.ops.aten.lstm, torch.ops.aten.gru, torch.ops.aten.rnn_tanh, torch.ops.aten.rnn_relu):
        for operator in (packet.input, packet.data):
            aten.impl(operator, functools.partial(_recurrent, operator), _HOOK.name)
    return others, aten


def _recurrent(operator: Any, /, *args: Any) -> Any:
    """Their rule is on cuDNN's operator, which a CPU never reaches. It casts to float16, whatever was asked."""
    with unobserved():
        if not (on_device(args[0]) and torch.is_autocast_enabled("cuda") and torch._C._get_cudnn_enabled()):
            return operator._op_dk(Key.CompositeImplicitAutograd, *args)
        wide = (torch.float32, torch.bfloat16)
        with _hooked(False):
            return operator(*tree_map_only(torch.Tensor, lambda x: x.half() if x.dtype in wide else x, args))


def _stopped(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unobserved():
        cuda = any(map(on_device, tensors_in((*args, *kwargs.values()))))
    if cuda and torch.is_autocast_enabled("cuda"):
        return apply_rule(operator, args, kwargs)
    with _hooked(False):
        return operator(*args, **kwargs)


class _StandIn(torch.Tensor):  # type: ignore[misc]
    """It has a tensor's shape and dtype, says that it is on CUDA, and leaves its operators to `_Relay`."""

    original: Callable[[], Any]
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:
        return _CUDA if func is torch.ops.prim.device.default else NotImplemented


# Autocast keeps the casts of weights until its block ends, by identity, so a weight keeps its stand-in.
_weights = WeakIdKeyDictionary()


def _stand_in(tensor: Any) -> Any:
    if not on_device(tensor):
        return tensor
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    kept = _weights.get(tensor) if is_weight else None
    if kept is not None and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype):
        return kept
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        outline = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        made = torch.Tensor._make_subclass(_StandIn, outline, is_weight, dispatch_device=True)
    made.original = weakref.ref(tensor) if is_weight else lambda: tensor
    if is_weight:
        _weights[tensor] = made
    return made


def _real(values: Any) -> Any:
    return tree_map_only(_StandIn, lambda stand_in: stand_in.original(), values)


class _Relay(Watcher):
    """Runs a rule's operators on the real tensors, as its caller would have with autocast off."""

    def __init__(self) -> None:
        super().__init__()
        self._functions = torch._C._get_torch_function_state()
        self._included = torch._C._dispatch_tls_local_include_set()
        self._excluded = torch._C._dispatch_tls_local_exclude_set().add(Key.AutocastCUDA).add(_HOOK)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return NotImplemented
        args, kwargs = _real((args, kwargs or {}))
        functions = torch._C._get_torch_function_state()
        torch._C._set_torch_function_state(self._functions)
        try:
            with torch._C._ForceDispatchKeyGuard(self._included, self._excluded):
                result = func(*args, **kwargs)
        finally:
            torch._C._set_torch_function_state(functions)
        with unobserved():
            return tree_map_only(torch.Tensor, _stand_in, result)
