"""Patching modules that take seconds to load, only once somebody else has imported them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from gpuemu_device.patches import Patch, PatchSet


class OnImport(Patch):
    """While applied, adds `build(module)` to `patches` as soon as the module has been loaded."""

    def __init__(self, patches: PatchSet, name: str, build: Callable[[Any], Iterable[Patch]]) -> None:
        self.name, self._patches, self._build = name, patches, build
        self._waiting = True

    def apply(self) -> None:
        module = sys.modules.get(self.name)
        if module is None:
            sys.meta_path.insert(0, self)
        elif not getattr(module.__spec__, "_initializing", False):
            self._loaded(module)

    def undo(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            del loader.exec_module
            execute(module)
            self._loaded(module)

        loader.exec_module = exec_module
        return spec

    def _loaded(self, module: Any) -> None:
        if self._waiting:
            self._waiting = False
            self._patches.extend(self._build(module))
