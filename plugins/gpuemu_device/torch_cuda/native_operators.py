"""Operators that C++ libraries register: those whose kernels an engine runs, and those that need a real GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from gpuemu_device.recording import unsupported

PREBUILT = (
    "is native CUDA code that was built for a real GPU, which cannot be emulated; build its sources with "
    "torch.utils.cpp_extension.load or load_inline, in gpuemu.emulate() or under `gpuemu fuzz`"
)
Guard = Callable[[], AbstractContextManager[object]]

_emulated: set[tuple[str, str]] = set()  # an operator's name and a dispatch key
_prebuilt: set[str] = set()
_guards: set[Guard] = set()
_KEYS = ("CUDA", "AutogradCUDA", "CompositeExplicitAutograd")


@contextmanager
def adopting(guard: Guard) -> Iterator[None]:
    """Kernels that are registered meanwhile take emulated tensors for "cuda" ones, and run inside `guard`."""
    _guards.add(guard)
    before = _kernels()
    yield
    added = _kernels() - before
    _emulated.update(added)
    if replaced := sorted(name for name, _ in added if name.startswith("aten::")):
        raise unsupported(f"a C++ kernel in place of torch's own {replaced[0]} cannot be emulated")


@contextmanager
def refusing() -> Iterator[None]:
    """Operators that are defined meanwhile need a real GPU."""
    before = set(torch._C._dispatch_get_all_op_names())
    yield
    _prebuilt.update(set(torch._C._dispatch_get_all_op_names()) - before)


@contextmanager
def guarded() -> Iterator[None]:
    """Goes around whatever may call an adopted library without passing through Python."""
    with ExitStack() as stack:
        for guard in tuple(_guards):
            stack.enter_context(guard())
        yield


def is_emulated(func: Any, key: str) -> bool:
    return (func.name(), key) in _emulated


def is_prebuilt(func: Any) -> bool:
    return func.name() in _prebuilt


def _kernels() -> set[tuple[str, str]]:
    return {
        (name, key) for key in _KEYS for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
    }
