"""What `@gpuemu.validate` leaves on a kernel, so that a campaign can find its op."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gpuemu_core.model.op import Op

ATTRIBUTE = "__gpuemu__"

# True while gpuemu itself calls a kernel or a reference: live checks then stand aside.
SUSPENDED: contextvars.ContextVar[bool] = contextvars.ContextVar("gpuemu_suspended", default=False)


@dataclass(frozen=True)
class Registration:
    # Called when a campaign needs the op. Raises UsageError if there is no schema to fuzz from.
    op: Callable[[], Op]


class Unsaved(Registration):
    """For an object such as a module, whose attributes `torch.save` and `pickle` take with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Unsaved:
        return self


def registration_of(kernel: Any) -> Registration | None:
    for holder in (kernel, getattr(kernel, "forward", None), getattr(kernel, "call", None)):
        if isinstance(found := getattr(holder, ATTRIBUTE, None), Registration):
            return found
    return None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    token = SUSPENDED.set(True)
    try:
        yield
    finally:
        SUSPENDED.reset(token)
