"""Running code when the program imports a module, without importing it ourselves.

wrapt does that, but is not imported until the module is. This runs as Python starts, when wrapt would
double the time that takes, and may not be on the path yet.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> None:
    """The callback runs inside the user's import statement, so it must not raise."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        return
    # A module may put another object in its place as it loads.
    _waiting.setdefault(name, []).append(lambda loaded: callback(sys.modules.get(name, loaded)))
    if _HAND_OVER not in sys.meta_path:
        sys.meta_path.insert(0, _HAND_OVER)


class _HandOver:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        from wrapt import register_post_import_hook

        for callback in _waiting.pop(name, ()):
            register_post_import_hook(callback, name)
        return importlib.util.find_spec(name)


_HAND_OVER = _HandOver()
