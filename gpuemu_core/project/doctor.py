"""What works on this machine."""

from __future__ import annotations

import os

from gpuemu_core.base.errors import one_line
from gpuemu_core.base.versions import base_versions
from gpuemu_core.plugin.hooks import Capability, manager, refused_plugins
from gpuemu_core.project.discovery import sources
from gpuemu_core.project.probes import probed
from gpuemu_core.project.settings import load_settings
from gpuemu_core.store.failures import Store


def capabilities() -> list[Capability]:
    versions = ", ".join(f"{name} {version}" for name, version in base_versions().items())
    found = [Capability("gpuemu", True, versions), probed("project", _project), _store()]
    found += [Capability("plugins", False, refusal) for refusal in refused_plugins()]
    for plugin in manager().hook.gpuemu_doctor.get_hookimpls():
        try:
            found += plugin.function()  # type: ignore[arg-type]
        except Exception as error:  # noqa: BLE001 - a broken installation is what this is for
            found.append(Capability(plugin.plugin_name, False, one_line(error)))
    return found


def _project() -> str:
    project = sources(load_settings())
    left_out = "".join(f"; not searched: {place} ({why})" for place, why in project.unsearched().items())
    return f"{len(project.kernels())} decorated kernels under {project.root}{left_out}"


def _store() -> Capability:
    store = Store()
    nearest = next(folder for folder in (store.folder, *store.folder.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Capability("store", False, f"cannot write to {nearest}; set GPUEMU_DIR")
    listing = store.listing()
    damaged = f", {len(listing.damaged)} unreadable (see `gpuemu failures`)" * bool(listing.damaged)
    return Capability("store", not damaged, f"{len(listing.records)} failures in {store.root}{damaged}")
