"""Finding out whether something works here, for a command that needs it and for `gpuemu doctor`."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

from gpuemu_core.base.errors import UsageError, missing_extra
from gpuemu_core.plugin.hooks import Capability


def require_extra(extra: str, *modules: str) -> str:
    """The modules' versions, without importing them. Raises UsageError if one is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise missing_extra(module, extra)
    return ", ".join(f"{module} {importlib.metadata.version(module)}" for module in modules)


def probed(name: str, probe: Callable[..., str], *arguments: Any) -> Capability:
    """`probe` returns what it found, or raises UsageError to say what is wrong."""
    try:
        return Capability(name, True, probe(*arguments))
    except UsageError as error:
        return Capability(name, False, str(error))
