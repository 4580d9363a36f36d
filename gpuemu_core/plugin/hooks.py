"""The hooks through which adapters and plugins join, ours and outsiders' alike."""

from __future__ import annotations

import difflib
import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from gpuemu_core.base.errors import UsageError, one_line, unknown
from gpuemu_core.base.text import LOG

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


class Plugins(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__(PROJECT)
        self.add_hookspecs(Specs)
        self.refusals: list[str] = []

    def admit(self, plugin: object, name: str | None = None) -> None:
        """Registers all of it or none. Raises UsageError for a hook that would never be called."""
        hooks = [each for each in vars(Specs) if each.startswith(PROJECT)]
        for member in dir(plugin):
            marks = self.parse_hookimpl_opts(plugin, member)
            if marks is None:
                if member.startswith(PROJECT) and _is_like_a_hook(getattr(plugin, member), member, hooks):
                    raise UsageError(f"its hook {member!r} is not marked with @gpuemu.hookimpl")
            elif not marks.get("optionalhook") and not self._knows(wanted := marks.get("specname") or member):
                raise unknown("hook", wanted, hooks)
        try:
            self.register(plugin, name)
        except pluggy.PluginValidationError as error:
            if self.is_registered(plugin):
                self.unregister(plugin)
            raise UsageError(" ".join(str(error).split())) from None

    def _knows(self, name: str) -> bool:
        return hasattr(self.hook, name) and getattr(self.hook, name).has_spec()


def _is_like_a_hook(value: object, name: str, hooks: Sequence[str]) -> bool:
    return inspect.isroutine(value) and bool(difflib.get_close_matches(name, hooks, cutoff=0.9))


@functools.cache
def manager() -> Plugins:
    plugins = Plugins()
    for entry in importlib.metadata.entry_points(group=PROJECT):
        if plugins.has_plugin(entry.name):
            continue
        try:
            plugins.admit(entry.load(), entry.name)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it must not take the others down
            reason = error if isinstance(error, UsageError) else one_line(error)
            plugins.refusals.append(f"plugin {entry.name!r} was not loaded: {reason}")
            LOG.warning("%s", plugins.refusals[-1])
    return plugins


def refused_plugins() -> Sequence[str]:
    """A sentence for each. A check to which plugins add cannot pass without them."""
    return manager().refusals


def hook() -> Any:
    return manager().hook
