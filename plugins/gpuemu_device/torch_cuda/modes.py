"""Putting torch modes on a thread's stacks and taking them off.

A mode's own `with` also sets process-wide flags, which two threads would leave wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class ModeStack:
    depth: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def modes(self) -> list[Any]:
        return list(map(self.at, range(self.depth())))

    @contextmanager
    def holding(self, mode: Any) -> Iterator[None]:
        """Have `mode` on the stack, once."""
        if mode in self.modes():
            yield
            return
        self.push(mode)
        try:
            yield
        finally:
            self.remove(mode)

    @contextmanager
    def emptied(self) -> Iterator[None]:
        taken = [self.pop() for _ in range(self.depth())]
        try:
            yield
        finally:
            for mode in reversed(taken):
                self.push(mode)

    def remove(self, mode: Any) -> None:
        above = []
        while (top := self.pop()) is not mode:
            above.append(top)
        for other in reversed(above):
            self.push(other)


FUNCTION_MODES = ModeStack(
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
    torch._C._push_on_torch_function_stack,
    torch._C._pop_torch_function_stack,
)
DISPATCH_MODES = ModeStack(
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
    torch._C._push_on_torch_dispatch_stack,
    lambda: torch._C._pop_torch_dispatch_stack(None),
)


class Unwatched:
    """A context in which no mode sees torch's calls."""

    def __enter__(self) -> None:
        self._guards = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def is_tracing() -> bool:
    """Whether tensors are fake for now, as in `opcheck` and `export`. Their own mode has to get each op."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class _Compiler(threading.local):
    is_at_work = False


compiler = _Compiler()


def is_compiling() -> bool:
    """Whether this thread is inside `torch.compile`'s compiler, working for the emulated GPU."""
    return compiler.is_at_work


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that neither imports the compiler, which takes seconds, nor stops it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
