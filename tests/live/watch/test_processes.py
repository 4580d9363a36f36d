"""Whole programs, started as an operator would start them."""

from pathlib import Path

from gpuemu_core.live import idle
from tests.live.support import run_python

TORCH = """
    import os, sys
    assert not {"numpy", "pluggy"} & set(sys.modules) and sys.gettrace() is None
    import pickle, torch
    from torch.nn.functional import gelu
    assert not {"torch._dynamo", "triton"} & set(sys.modules)

    class Holder:
        act = gelu  # a native function does not become a method

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return {torch.softmax: "handled"}.get(function) or super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(4, 9)
    torch.nn.SiLU()(x), torch.softmax(x, 0), Holder().act(x, approximate="tanh")
    import gpuemu
    gpuemu.flush()
    print({name: (each.passed, each.failed) for name, each in gpuemu.stats().items()})
    assert torch.softmax(x.as_subclass(Logged), 1) == "handled"
    assert pickle.loads(pickle.dumps(gelu)) == gelu
"""


def test_functions_of_torch_itself(tmp_path):
    watch = "auto, *:fused=relu, torch.nn.functional:silu=silu, torch:softmax=log_softmax, torch.nn.functional:gelu"
    done = run_python(tmp_path, "main.py", files={"main.py": TORCH}, GPUEMU_WATCH=watch)
    assert done.stdout == "{'silu': (1, 0), 'gelu': (1, 0), 'softmax': (0, 1)}\n", done.stderr
    assert done.returncode == 0, done.stderr


PLUGIN = """
    import gpuemu
    from gpuemu_core.sdk.kernels import Preset

    def check(module):
        module.kernel = gpuemu.validate("relu", name=module.__name__)(module.kernel)

    @gpuemu.hookimpl
    def gpuemu_presets():
        return [Preset("ops_*", lambda module: 1 / 0), Preset("ops_*", check)]
"""
KERNEL = "import numpy as np\ndef kernel(x):\n    return np.maximum(x, 0)\n"


def test_an_outside_preset_runs_for_each_module_and_a_broken_one_is_said_once(tmp_path):
    (info := tmp_path / "outside-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gpuemu]\noutside = outside\n")
    main = "import ops_a, ops_b\nprint(hasattr(ops_a.kernel, '__wrapped__'), hasattr(ops_b.kernel, '__wrapped__'))"
    files = {"outside.py": PLUGIN, "ops_a.py": KERNEL, "ops_b.py": KERNEL, "main.py": main}
    done = run_python(tmp_path, "main.py", files=files, GPUEMU_WATCH="auto")
    assert done.stdout == "True True\n", done.stderr
    assert done.stderr.count("the preset of plugin 'outside' for ops_* failed: ZeroDivisionError") == 1


SPAWNING = """
    import multiprocessing, sys
    import numpy as np
    import ops

    def fused_relu(x):
        return np.abs(x)

    def reference(x):
        return x

    def work():
        x = np.linspace(-1, 1, 7, dtype="float32")
        fused_relu(x), ops.kernel(x)
        print(sys.gettrace())

    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=work)
        worker.start()
        worker.join()
"""


def test_a_spawned_worker_follows_the_script_and_idle_entries_are_named(tmp_path):
    watch = "main:fused_*=relu, ops:kernel=main:reference, ops:nothing_*=relu, wave:open=relu"
    done = run_python(tmp_path, "main.py", files={"main.py": SPAWNING, "ops.py": KERNEL}, GPUEMU_WATCH=watch)
    assert done.stdout == "None\n", done.stderr
    for line in (
        "fused_relu is wrong",
        "kernel is wrong",
        "ops:nothing_* matched nothing",
        "wave:open matched nothing",
    ):
        assert line in done.stderr


FORKING = """
    import os, sys
    if os.fork():  # as gunicorn does, before the application is imported
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    import numpy as np
    from ops import kernel
    kernel(np.linspace(-1, 1, 7, dtype="float32"))
"""


def test_a_forked_worker_is_watched(tmp_path):
    watch = "ops:kernel=silu, ops:nothing_*=relu"
    done = run_python(tmp_path, "main.py", files={"main.py": FORKING, "ops.py": KERNEL}, GPUEMU_WATCH=watch)
    assert "kernel is wrong" in done.stderr and done.stderr.count("matched nothing") == 1, done.stderr
    assert "nothing was watched" not in done.stderr


def test_a_mode_alone_says_what_else_to_set(tmp_path):
    line = Path(idle.__file__).with_name("gpuemu_watch.pth").read_text()
    done = run_python(tmp_path, "-c", line, GPUEMU_MODE="raise")
    assert done.stderr.count("nothing was watched") == 1 and "GPUEMU_WATCH=auto" in done.stderr
