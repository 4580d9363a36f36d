"""What can be known of macOS from Linux: that the extras resolve, and what gpuemu says without its emulator."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {
    "dev"
}
# The libraries are loaded first, since they are Linux's builds.
AS_ON_MACOS = """
import sys
import numpy, scipy.special, ml_dtypes, sysconfig, uuid, multiprocessing.connection, concurrent.futures.process
import os, mmap, select

sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["triton", "torch", "jax", "tensorflow"]))
for name in ("sched_getaffinity", "sched_setaffinity", "pipe2", "memfd_create", "pidfd_open", "waitid"):
    delattr(os, name)
del mmap.MADV_NOHUGEPAGE
"""
KERNELS = """
import numpy as np
import gpuemu

@gpuemu.validate("relu")
def right(x):
    return np.maximum(x, x.dtype.type(0))

@gpuemu.validate("relu")
def wrong(x):
    return np.abs(x)
"""


def resolved(platform):
    extras = [f"--extra={name}" for name in EXTRAS]
    command = ["pip", "compile", "pyproject.toml", "-c", "constraints.txt", "--only-binary=:all:", *extras]
    done = subprocess.run(
        [sys.executable, "-m", "uv", *command, f"--python-platform={platform}", "--python-version=3.12"],
        cwd=ROOT,
        env={**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {line.partition("==")[0] for line in done.stdout.splitlines()}


def test_every_extra_resolves_to_wheels_for_apple_silicon():
    packages = resolved("aarch64-apple-darwin")
    assert {"torch", "jax", "tensorflow"} <= packages and not {
        "triton",
        "cuda-toolkit",
        "llvmlite",
    } & packages


def test_the_core_works_and_says_what_needs_linux(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(AS_ON_MACOS)
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "site/theirs.py").write_text("import triton")

    def gpuemu(*arguments):
        env = {
            **os.environ,
            "PYTHONPATH": tmp_path / "site",
            "GPUEMU_CUDA_TOOLS": "",
            "PATH": "",
            "CUDA_HOME": "",
        }
        command = [sys.executable, "-m", "gpuemu", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    lines = {each["name"]: each for each in json.loads(gpuemu("doctor", "--json").stdout)["capabilities"]}
    for name in ("emulator", "CUDA C++", "lint", "numa"):
        assert not lines[name]["works"] and "Linux" in lines[name]["detail"], lines[name]
    assert "pip install '.[torch]'" in lines["torch"]["detail"]
    assert [gpuemu("fuzz", name, "-n", "30").returncode for name in ("right", "wrong")] == [0, 1]
    refused = gpuemu("fuzz", "theirs:kernel")
    assert refused.returncode == 2 and "only on Linux" in refused.stderr
