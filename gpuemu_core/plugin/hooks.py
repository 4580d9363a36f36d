"""The hooks through which adapters and plugins join, ours and outsiders' alike."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from gpuemu_core.base.errors import one_line

if TYPE_CHECKING:
    from pathlib import Path
    from types import ModuleType

    import typer

    from gpuemu_core.model.op import Op
    from gpuemu_core.plugin.adapter import Adapter
    from gpuemu_core.plugin.ci import BenchFactory, ExecutorRequest, Gate, LaneFactory
    from gpuemu_core.plugin.device import Engine, Session, SessionRequest
    from gpuemu_core.plugin.live import LiveAdapter, Preset
    from gpuemu_core.plugin.saving import Saver

PROJECT = "gpuemu"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@dataclass(frozen=True)
class Capability:
    """One line of `gpuemu doctor`."""

    name: str
    works: bool
    detail: str


class Specs:
    @hookspec
    def gpuemu_ops(self) -> Iterable[Op]:
        """Ops that can then be named wherever a built-in can."""
        raise NotImplementedError

    @hookspec
    def gpuemu_adapters(self) -> Mapping[str, Callable[[], Adapter]]:
        """Framework name to a function that imports the framework and returns its adapter."""
        raise NotImplementedError

    @hookspec(firstresult=True)
    def gpuemu_session(self, request: SessionRequest) -> AbstractContextManager[Session] | None:
        """A context in which torch kernels run on the requested device, or None to decline."""

    @hookspec
    def gpuemu_torch_extensions(self, builder: ModuleType) -> None:
        """Gets `torch.utils.cpp_extension`, once the program has imported both it and gpuemu."""

    @hookspec
    def gpuemu_engines(self, device: str) -> Iterable[Engine]:
        """Those that can run kernels on the `emulated` device, or watch them on `cuda`. Imports no framework."""
        raise NotImplementedError

    @hookspec
    def gpuemu_commands(self, app: typer.Typer) -> None:
        """Add subcommands. A command raises UsageError for bad input and typer.Exit for its status."""

    @hookspec
    def gpuemu_doctor(self) -> Iterable[Capability]:
        """Say what works on this machine. May import frameworks."""
        raise NotImplementedError

    @hookspec
    def gpuemu_ci_gates(self, root: Path) -> Iterable[Gate]:
        """Further checks for `gpuemu ci`. Listing them must be quick: the work belongs in `Gate.run`."""
        raise NotImplementedError

    @hookspec
    def gpuemu_ci_executors(
        self,
    ) -> Mapping[str, Callable[[ExecutorRequest], AbstractContextManager[Sequence[LaneFactory]]]]:
        """A name for `--executor` to a function that provides lanes for the length of a run."""
        raise NotImplementedError

    @hookspec
    def gpuemu_judge_executors(
        self,
    ) -> Mapping[str, Callable[[ExecutorRequest], AbstractContextManager[Sequence[BenchFactory]]]]:
        """The same for `gpuemu judge`, whose request has no sources: they travel in each task."""
        raise NotImplementedError

    @hookspec(firstresult=True)
    def gpuemu_ci_reporter(self, key: Path | None) -> Callable[[Mapping[str, Any]], bytes] | None:
        """A function from a run's JSON to its report, signed if there is a key. Asked before the run."""

    @hookspec
    def gpuemu_lint_rules(self) -> Iterable[Any]:
        """The `gpuemu_lint.Rule`s that `gpuemu lint` applies to every kernel."""
        raise NotImplementedError

    @hookspec
    def gpuemu_live_adapters(self) -> Mapping[str, Callable[[], LiveAdapter]]:
        """Top-level module to a function that returns its live adapter, once the user has imported it."""
        raise NotImplementedError

    @hookspec
    def gpuemu_presets(self) -> Iterable[Preset]:
        """What `GPUEMU_WATCH=auto` checks. Listing them imports no framework."""
        raise NotImplementedError

    @hookspec
    def gpuemu_savers(self) -> Mapping[str, Callable[[], Saver]]:
        """Top-level module to a function that returns what saves its failed live calls, and builds them again."""
        raise NotImplementedError

    @hookspec
    def gpuemu_live_failure(self, path: Path) -> None:
        """Called on the live checker's worker thread with the record of a failure that it has just stored."""

    @hookspec
    def gpuemu_worker_started(self) -> None:
        """Called on the live checker's worker thread before it judges anything."""


@functools.cache
def manager() -> pluggy.PluginManager:
    plugins = pluggy.PluginManager(PROJECT)
    plugins.add_hookspecs(Specs)
    for entry in importlib.metadata.entry_points(group=PROJECT):
        if plugins.has_plugin(entry.name):
            continue
        try:
            plugins.register(entry.load(), entry.name)
            plugins.check_pending()  # a misspelt hook would never be called
        except Exception as error:  # noqa: BLE001 - one broken plugin must not take the others down
            if plugins.has_plugin(entry.name):
                plugins.unregister(name=entry.name)
            logging.getLogger(PROJECT).warning("plugin %r was not loaded: %s", entry.name, one_line(error))
    return plugins


def hook() -> Any:
    return manager().hook
