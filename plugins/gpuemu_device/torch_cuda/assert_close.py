"""`torch.testing.assert_close`, where most test suites first look at a kernel's result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.testing import _comparison

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda import definedness
from gpuemu_device.torch_cuda.storage import tensors_in, unobserved


def _compare(original: Callable[..., Any], actual: Any, expected: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch reports an exception from inside a comparison as a bug of its own, so look first."""
    if session := emulating():
        with unobserved():
            for side in (actual, expected):
                for tensor in tensors_in(side.values() if isinstance(side, dict) else [side]):
                    definedness.require_defined(session, tensor, "a tensor given to assert_close()")
    return original(actual, expected, *args, **kwargs)


def patches() -> list[Patch]:
    return [around(_comparison, "not_close_error_metas", _compare)]
