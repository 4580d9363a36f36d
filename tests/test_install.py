"""A wheel and a git URL, each in a new environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
KERNELS = """
import numpy as np
import gpuemu

@gpuemu.validate("relu")
def leaky(x):
    return np.where(x > 0, x, x / 8).astype(x.dtype)

def softcap(x, cap):
    return (cap * np.tanh(x.astype(np.float32) / cap)).astype(x.dtype)
"""


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "-q", "--no-compile", *requirements, cwd=folder)
    (folder / "mine.py").write_text(KERNELS)
    return folder / "env/bin/gpuemu"


def test_a_wheel_with_an_outside_plugin_and_no_framework(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=tmp_path)
    gpuemu = install(tmp_path, *tmp_path.glob("gpuemu-*.whl"), ROOT / "examples/plugin")
    found = run(gpuemu, "fuzz", "leaky", "-n", 10, cwd=tmp_path, status=1).stdout
    assert "mismatch" in found
    seed = re.search(r"seed=(\w+)", found)[1]
    run(gpuemu, "explain", seed, "--html", "page.html", cwd=tmp_path, status=1)
    assert all(
        part in (tmp_path / "page.html").read_text() for part in ("--level1:", "class Plot", "<canvas")
    )
    assert run(gpuemu, "fuzz", "mine.py:softcap", "-n", 10, cwd=tmp_path).stderr == ""

    (tmp_path / "theirs.py").write_text("import torch\ndef relu(x): return torch.relu(x)")
    assert "pip install '.[torch]'" in run(gpuemu, "fuzz", "theirs.py:relu", cwd=tmp_path, status=2).stderr
    doctor = json.loads(run(gpuemu, "doctor", "--json", cwd=tmp_path).stdout)
    works = {each["name"]: each["works"] for each in doctor["capabilities"]}
    assert (works["store"], works["torch"]) == (True, False)


@pytest.fixture
def repository(tmp_path):
    """The working tree as a repository, so that uncommitted changes are what is tested."""
    git = (
        "git",
        f"--git-dir={tmp_path / 'repo.git'}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    )
    run(*git, "init", "-q", "--bare", cwd=tmp_path)
    shipped = [
        "pyproject.toml",
        "README.md",
        "LICENSE-MIT",
        "LICENSE-APACHE",
        "plugins",
        *ROOT.glob("gpuemu*"),
    ]
    run(*git, f"--work-tree={ROOT}", "add", *shipped, cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "-q", "-m", "Snapshot", cwd=ROOT)
    return tmp_path / "repo.git"


def test_a_git_url(tmp_path, repository):
    gpuemu = install(tmp_path, f"git+file://{repository}")
    assert "mismatch" in run(gpuemu, "fuzz", "mine.py:leaky", "-n", 10, cwd=tmp_path, status=1).stdout
