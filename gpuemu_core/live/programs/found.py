"""A site for a compiled function that `GPUEMU_WATCH=auto` found."""

from __future__ import annotations

from types import CodeType, SimpleNamespace

from gpuemu_core.live.contracts import Request
from gpuemu_core.live.programs.saving import save_program
from gpuemu_core.live.site import LiveSite


def found_site(name: str, module: str, code: CodeType | None) -> LiveSite:
    """It knows only where the function was defined: the function itself may close over a whole model."""
    site = LiveSite(
        SimpleNamespace(__module__=module, __code__=code), Request(name=name, kind="jitted function")
    )
    site.saving = save_program
    site.start()
    return site
