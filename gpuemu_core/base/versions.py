"""The versions that every result names."""

from __future__ import annotations

import importlib.metadata
import platform

import numpy as np


def base_versions() -> dict[str, str]:
    return {
        "gpuemu": importlib.metadata.version("gpuemu"),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
