"""What a library's kernels and host code add to a session's coverage, beside what the engine marks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_core.sdk.kernels import Constant, Site, Visit
from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.api.registration import Function, all_modules
from gpuemu_device.coverage.clues import Clues, surveyed
from gpuemu_device.coverage.tally import Tally, variant
from gpuemu_ptx.syntax.model import Malformed, Place
from gpuemu_ptx.syntax.names import demangle, is_library, short_name

# By the path of its library, what finds the constants of an extension's host code.
_host_constants: dict[str, Callable[[], tuple[Constant, ...]]] = {}


def describe_host_code(library: Path, constants: Callable[[], tuple[Constant, ...]]) -> None:
    _host_constants[os.path.realpath(library)] = constants


def add_library(tally: Tally, library: str | Path) -> None:
    """Its kernels count as never reached until they are launched."""
    kernels, clues = _contents(library)
    tally.add_visits(kernels)
    tally.add_clues(clues)


def add_launch(tally: Tally, function: Function) -> None:
    library, launched = _launch(function)
    add_library(tally, library)
    tally.add_visits(launched)


@functools.cache
def _launch(function: Function) -> tuple[str, tuple[Visit, ...]]:
    library, _ = sites.library_of(function.module.wrappers[0])
    site, name = _site(function.kernel.function.place), short_name(function.symbol)
    return library, (variant(site, demangle(function.symbol) if "…" in name else name),) if site else ()


@functools.cache
def _contents(library: str | Path) -> tuple[tuple[Visit, ...], Clues]:
    path = os.path.realpath(library)
    found: list[Site | None] = []
    for module in all_modules():
        if os.path.realpath(sites.library_of(module.wrappers[0])[0]) == path:
            with suppress(Unsupported, Malformed):  # which only a launch of it may say
                found += map(_site, module.loaded.kernel_places)
    clues = surveyed(lambda survey: survey.holds(_host_constants.get(path, tuple)()))
    return tuple(Visit(site) for site in dict.fromkeys(found) if site), clues


def _site(place: Place | None) -> Site | None:
    return Site(*place, "variant") if place and not is_library(place.file) else None
