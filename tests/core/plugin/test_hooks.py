import importlib.metadata
import json
from types import SimpleNamespace

import pytest

import gpuemu
from gpuemu_core.plugin import hooks
from tests.ci.support import GOOD


class Misspelt:
    @gpuemu.hookimpl
    def gpuemu_opps(self):
        return []


class WithoutPrefix:
    @gpuemu.hookimpl
    def lint_rules(self):
        return []


class Unmarked:
    def gpuemu_lint_rules(self):
        return []


class Both:
    def gpuemu_opps(self):
        return []


class Exits:
    def __init__(self):
        raise SystemExit(1)


class WrongArgument:
    @gpuemu.hookimpl
    def gpuemu_ci_gates(self, folder):
        return []


class Right:
    @gpuemu.hookimpl
    def gpuemu_ops(self):
        return []

    @gpuemu.hookimpl(specname="gpuemu_ops")
    def more(self):
        return []

    @gpuemu.hookimpl(optionalhook=True)
    def gpuemu_of_a_later_release(self):
        return []


@pytest.fixture
def install(monkeypatch):
    ours = list(importlib.metadata.entry_points(group="gpuemu"))

    def call(*kinds):
        entries = [*(SimpleNamespace(name=kind.__name__, load=kind) for kind in kinds), *ours]
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "entry_points", lambda group: entries)
            plugins = hooks.manager.__wrapped__()
        monkeypatch.setattr(hooks.manager(), "refusals", plugins.refusals)
        return plugins

    return call


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Misspelt, "unknown hook 'gpuemu_opps'; did you mean 'gpuemu_ops'?"),
        (WithoutPrefix, "unknown hook 'lint_rules'; did you mean 'gpuemu_lint_rules'?"),
        (Unmarked, "'gpuemu_lint_rules' is not marked"),
        (Both, "'gpuemu_opps' is not marked"),
        (Exits, "SystemExit"),
        (WrongArgument, "gpuemu_ci_gates(folder)"),
    ],
)
def test_a_hook_that_would_never_run_is_refused_and_the_next_plugin_is_not(install, caplog, kind, message):
    plugins = install(kind, Right)
    assert plugins.has_plugin("Right") and not plugins.has_plugin(kind.__name__)
    assert f"plugin {kind.__name__!r} was not loaded" in caplog.text and message in caplog.text


def test_the_gate_does_not_pass_without_a_plugin(install, project):
    project.kernels(good=GOOD)
    install(Misspelt)
    assert project.ci()[0] == 3 and "gpuemu_opps" in json.dumps(project.run["objections"])
