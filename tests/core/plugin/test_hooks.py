import importlib.metadata
from types import SimpleNamespace

import gpuemu
from gpuemu_core.plugin.hooks import manager


class Misspelt:
    @gpuemu.hookimpl
    def gpuemu_opps(self):
        return []


class Right:
    @gpuemu.hookimpl
    def gpuemu_ops(self):
        return []


def test_a_plugin_with_a_misspelt_hook_is_refused_and_the_next_is_not(monkeypatch, caplog):
    entries = [SimpleNamespace(name=kind.__name__, load=kind) for kind in (Misspelt, Right)]
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)
    plugins = manager.__wrapped__()
    assert plugins.has_plugin("Right") and not plugins.has_plugin("Misspelt")
    assert "unknown hook 'gpuemu_opps'" in caplog.text
