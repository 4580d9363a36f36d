"""The tutorial, from a wheel in a new environment outside the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import transcripts

ROOT = Path(__file__).parents[1]


@pytest.fixture
def environment(tmp_path):
    """A new environment that borrows every installed package but gpuemu, so that pip downloads none."""
    prefix, borrowed = tmp_path / "env", tmp_path / "borrowed"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "gpuemu" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GPUEMU_DIR")}
    return {**kept, "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


def test_the_tutorial(tmp_path, environment):
    def output_of(command):
        done = transcripts.run(command, tmp_path, environment)
        assert done.returncode == 0, done.stdout
        return done.stdout

    page = (transcripts.DOCS / "tutorial.md").read_text()
    install = page.partition("```sh\n")[2].partition("\n")[0]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("gpuemu-*.whl")
    output_of(f"PIP_NO_INDEX=1 {install}".replace("'.[", f"'{wheel}["))
    places = output_of(
        "python -c 'import gpuemu, gpuemu_triton; print(gpuemu.__file__, gpuemu_triton.__file__)'"
    )
    assert all(Path(place).is_relative_to(tmp_path / "env") for place in places.split())

    (folder := tmp_path / "mine").mkdir()
    fuzz, explain, reproduce, test = transcripts.follow("tutorial.md", folder, environment)
    assert (fuzz, explain, reproduce, test) == (1, 1, 0, 0)
