"""What a kernel is built from, as against its own code."""

from __future__ import annotations

import re
import sys

_LIBRARIES = re.compile(
    r"(?!jax\.experimental\.pallas\.ops)(gpuemu(_(core|device|cuda|ptx|triton|torch|jax|tf))?|"
    r"numpy|scipy|ml_dtypes|torch|triton|jax|jaxlib|tensorflow|keras|einops|opt_einsum|numba|cupy)(\.|$)"
)
_OURS = re.compile(r"gpuemu(_(core|device|cuda|ptx|triton|torch|jax|tf|lint|numa|ray|report|serve))?(\.|$)")


def is_ours(module: str) -> bool:
    return bool(_OURS.match(module))


def is_library(module: str) -> bool:
    return bool(_LIBRARIES.match(module)) or module.partition(".")[0] in sys.stdlib_module_names
