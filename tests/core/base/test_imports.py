import importlib
import subprocess
import sys

from gpuemu_core.base.imports import when_imported


def test_callbacks_get_the_finished_module_once_even_if_it_was_looked_up_first(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("import sys, json\nsys.modules[__name__] = json")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("awaited", seen.append)
    importlib.util.find_spec("awaited")
    when_imported("awaited", seen.append)
    assert not seen
    module = importlib.import_module("awaited")
    when_imported("awaited", seen.append)
    del sys.modules["awaited"]
    assert module.__name__ == "json" and seen == [module] * 3


def test_waiting_costs_no_import():
    code = "import sys, gpuemu_core.base.imports as i; i.when_imported('torch', print); "
    code += "assert 'wrapt' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
