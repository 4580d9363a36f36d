"""Finding and running NVIDIA's command-line tools."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, missing_extra

FOLDERS_VARIABLE = "GPUEMU_CUDA_TOOLS"
TIMEOUT_SECONDS = 1800
_ALIASES = {"ptxas": ("ptxas", "ptxas-blackwell")}


class ToolFailed(UsageError):
    """A tool refused its input. The message is the tool's first complaint."""


@dataclass(frozen=True)
class Tool:
    name: str
    path: str
    version: str

    def run(self, *arguments: str | Path, folder: Path | None = None) -> str:
        """What the tool printed: its standard output, then its standard error."""
        try:
            done = _run([self.path, *arguments], folder)
        except subprocess.TimeoutExpired:
            raise UsageError(f"{self.name} did not finish in {TIMEOUT_SECONDS} s") from None
        except OSError as error:
            raise UsageError(f"cannot run {self.path}: {error.strerror}") from None
        if done.returncode:
            lines = [" ".join(line.split()) for line in (done.stderr + done.stdout).splitlines()]
            errors = [line for line in lines if re.search(r"\b(error|fatal)\b", line)]
            complaint = next(filter(None, errors + lines), f"it ended with status {done.returncode}")
            raise ToolFailed(complaint[:400] if self.name in complaint else f"{self.name}: {complaint[:400]}")
        return done.stdout + done.stderr


def find_all(name: str) -> list[Tool]:
    """Every working copy of a tool: the CUDA toolkit's first, then the ones inside Triton's wheel."""
    paths = (
        shutil.which(alias, path=folder) for folder in _folders() for alias in _ALIASES.get(name, [name])
    )
    unique = dict.fromkeys(os.path.abspath(path) for path in paths if path)
    tools = [tool for path in unique if (tool := identify(name, path))]
    if tools:
        return tools
    if folders := os.environ.get(FOLDERS_VARIABLE):
        raise UsageError(f"no working {name} is in {FOLDERS_VARIABLE} ({folders})")
    if name == "nvcc":
        raise UsageError("nvcc was not found; install the CUDA toolkit, or lint the .ptx or .cubin instead")
    raise missing_extra(name, "lint")


def versions(*names: str) -> str:
    return ", ".join(f"{name} {find_all(name)[0].version}" for name in names)


def newest(name: str) -> Tool:
    """For tools that only read binaries, where a newer one reads all that an older one does."""
    return max(find_all(name), key=lambda tool: [int(part) for part in tool.version.split(".")])


@functools.cache
def identify(name: str, path: str) -> Tool | None:
    try:
        version = re.search(r"\bV(\d+\.\d+\.\d+)", _run([path, "--version"]).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return Tool(name, path, version[1]) if version else None


def _folders() -> list[str]:
    if chosen := os.environ.get(FOLDERS_VARIABLE):
        return chosen.split(os.pathsep)
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes if home)]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    return folders


def _run(command: Sequence[str | Path], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
