"""The two trees, and running a process in one of them."""

from __future__ import annotations

import compileall
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

RELEASE = "ee787ff"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_KERNELS = [
    f"benchmarks/corpus/kernels/{name}.py" for name in ("elementwise", "norms", "products", "softmaxes")
]
_BETWEEN_LOOKS = 0.05


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str
    peaks: Sequence[float]  # in MB: of the process, and then of each that it started


@dataclass(frozen=True)
class Tree:
    root: Path
    work: Path

    def run(self, arguments: Sequence[str], cores: Sequence[int], *, watches_memory: bool = False) -> Run:
        """Python with these arguments, from its start to its exit, with an empty store of failures."""
        with tempfile.TemporaryDirectory(dir=self.work) as store, tempfile.TemporaryFile("w+") as output:
            settings = {
                "PYTHONPATH": f"{self.root}{os.pathsep}{self.root / 'plugins'}",
                "GPUEMU_DIR": store,
                "OMP_NUM_THREADS": "1",
                "OPENBLAS_NUM_THREADS": "1",
            }
            peaks: dict[int, float] = {}
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                cwd=self.work,
                env=os.environ | settings,
                stdout=output,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )
            while watches_memory and process.poll() is None:
                peaks |= _peaks(process.pid)
                time.sleep(_BETWEEN_LOOKS)
            status, seconds = process.wait(), time.perf_counter() - started
            output.seek(0)
            text = output.read()
        if status not in (0, 1) or not text.startswith(("{", "[")):
            sys.exit(f"in {self.root}, {' '.join(arguments)[:300]} exited with status {status}")
        return Run(seconds, text, list(peaks.values()))


def _peaks(pid: int) -> Iterator[tuple[int, float]]:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            yield pid, int(found[1]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _peaks(int(child))


def both_trees(folder: Path) -> tuple[Tree, Tree]:
    """The release and this one. Each has its bytecode, as an installed package does."""
    released, work = folder / RELEASE, folder / "work"
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"this needs a clone that has the commit {RELEASE}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(released, filter="data")
    _declare_plugins(released)
    work.mkdir()
    for source in (
        *(released / name for name in (*_KERNELS, "examples/flash_attention.py")),
        HERE / "subjects.py",
    ):
        shutil.copy(source, work)
    for package in (each for root in (released, ROOT) for each in (*root.glob("gpuemu*/"), root / "plugins")):
        compileall.compile_dir(package, quiet=1)
    return Tree(released, work), Tree(ROOT, work)


def _declare_plugins(root: Path) -> None:
    """First on the path, this hides the installed package's list, which has plugins that the release lacks."""
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    (info := root / "gpuemu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: gpuemu\nVersion: 0\n")
    plugins = [f"{name} = {module}\n" for name, module in project["entry-points"]["gpuemu"].items()]
    (info / "entry_points.txt").write_text("".join(["[gpuemu]\n", *plugins]))
