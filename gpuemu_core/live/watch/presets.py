"""GPUEMU_WATCH=auto: running the presets that plugins offer."""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import TYPE_CHECKING

from gpuemu_core.live.watch.arrivals import FRAMEWORKS, on_arrival
from gpuemu_core.live.watch.log import complain, reason

if TYPE_CHECKING:
    from gpuemu_core.plugin.live import Preset

_failed: set[str] = set()


def await_frameworks() -> None:
    """Plugins import numpy, so they are not asked until the program has imported a framework itself."""
    for name in (*FRAMEWORKS, "gpuemu"):
        on_arrival(name, lambda _: _await_modules())
    on_arrival("numpy", lambda _: _await_outsiders())


def _await_outsiders() -> None:
    """Ours are all about those frameworks, so a program that has only numpy is spared loading them."""
    from importlib.metadata import entry_points

    with contextlib.suppress(Exception):  # the plugins' manager says what is wrong with them
        if any(each.dist is None or each.dist.name != "gpuemu" for each in entry_points(group="gpuemu")):
            _await_modules()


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
        complain(f"{what} failed: {reason(error)}")
