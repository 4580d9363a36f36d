"""Running code when the program imports a module, without importing it ourselves.

GPUEMU_WATCH loads this as Python starts, so wrapt is imported only once there is something to wait for.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """The callback runs inside the user's import statement, so it must not raise."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        return
    from wrapt import register_post_import_hook

    # A module may put another object in its place as it loads.
    register_post_import_hook(lambda loaded: callback(sys.modules.get(name, loaded)), name)
