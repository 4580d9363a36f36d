"""GPUEMU_WATCH=auto: running the presets that plugins offer."""

from __future__ import annotations

import functools
import logging
from types import ModuleType
from typing import TYPE_CHECKING

from gpuemu_core.base.errors import one_line
from gpuemu_core.live.watch.arrivals import FRAMEWORKS, on_arrival

if TYPE_CHECKING:
    from gpuemu_core.plugin.live import Preset

_failed: set[str] = set()


def await_frameworks() -> None:
    """Plugins import numpy, so they are not asked until the program has imported a framework itself."""
    for name in (*FRAMEWORKS, "gpuemu"):
        on_arrival(name, lambda _: _await_modules())


@functools.cache
def _await_modules() -> None:
    from gpuemu_core.plugin.hooks import hook

    for offer in hook().gpuemu_presets.get_hookimpls():
        try:
            for preset in offer.function() or ():
                on_arrival(preset.module, functools.partial(_install, offer.plugin_name, preset))
        except Exception as error:  # noqa: BLE001 - this runs inside the program's own import
            _say_once(f"the presets of plugin {offer.plugin_name!r}", error)


def _install(plugin: str, preset: Preset, module: ModuleType) -> None:
    try:
        preset.install(module)
    except Exception as error:  # noqa: BLE001 - likewise
        _say_once(f"the preset of plugin {plugin!r} for {preset.module}", error)


def _say_once(what: str, error: Exception) -> None:
    if what not in _failed:
        _failed.add(what)
        logging.getLogger("gpuemu").error("gpuemu: GPUEMU_WATCH: %s failed: %s", what, one_line(error))
