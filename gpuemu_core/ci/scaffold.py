"""`gpuemu init`: settings, a first test and a workflow. It replaces nothing."""

from __future__ import annotations

import importlib.metadata
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.files import read_text, read_toml
from gpuemu_core.project.discovery import not_searched, sources
from gpuemu_core.project.settings import Settings

TEST = "tests/test_gpuemu_kernels.py"
WORKFLOW = ".github/workflows/gpuemu.yml"
LOCAL_ACTION = "./.github/actions/gpuemu"

_SETTINGS = """\
[tool.gpuemu]
kernels = ["."]  # folders, files or modules that hold @gpuemu.validate kernels
iterations = 100

[tool.gpuemu.ci]
budget = "20m"

[tool.gpuemu.ci.known_failures]
# my_kernel = "why it may fail for now"
"""

_EXAMPLE_TEST = '''\
"""A first gpuemu test. Put one of your kernels in place of this one; `gpuemu ops` lists the built-in ops."""

import numpy as np

import gpuemu


def softmax(x):
    wide = x.astype(np.float32)
    weights = np.exp(wide - wide.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(x.dtype)


def test_softmax():
    result = gpuemu.fuzz(softmax, "softmax", iterations=30, framework="numpy")
    assert result.ok, result
'''

_PROJECT_TEST = '''\
"""A quick check of the kernels that `gpuemu init` found. `gpuemu ci` finds new ones by itself."""

import pytest

import gpuemu

KERNELS = [
{kernels}
]


@pytest.mark.parametrize("target", KERNELS)
def test_kernel(target):
    result = gpuemu.fuzz(gpuemu.load(target), iterations=30)
    assert result.ok, result
'''

_WORKFLOW = """\
name: gpuemu

on:
  push:
    branches: [main, master]
  pull_request:

permissions:
  contents: read

jobs:
  kernels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: {action}
"""


@dataclass(frozen=True)
class Scaffold:
    written: list[str]
    kept: list[str]
    next_steps: list[str]


def initialise(settings: Settings, action: str | None) -> Scaffold:
    action = _installed_from() or LOCAL_ACTION if action is None else action
    if not re.fullmatch(r"\./[\w./-]*|\w[\w.-]*/[\w./-]+@[\w./-]+", action, re.ASCII):
        raise UsageError(f"--action must be OWNER/REPOSITORY@REF or ./FOLDER, not {action!r}")
    root, project = settings.root, sources(settings)
    targets = [found.target(root) for found in project.kernels() if not found.is_launched]
    listed = "\n".join(f"    {json.dumps(target, ensure_ascii=False)}," for target in targets)
    # GitHub reads workflows only at the top of a repository.
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    workflow = _WORKFLOW.format(action=action)
    if top != root:
        workflow += (
            f"        with:\n          working-directory: {json.dumps(root.relative_to(top).as_posix())}\n"
        )
    try:
        done = {
            root / "pyproject.toml": _add_settings(root / "pyproject.toml"),
            root / TEST: _create(
                root / TEST, _PROJECT_TEST.format(kernels=listed) if targets else _EXAMPLE_TEST
            ),
            top / WORKFLOW: _create(top / WORKFLOW, workflow),
        }
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or root}: {error.strerror}") from None

    steps = [not_searched(place, why) for place, why in project.unsearched().items()]
    if not targets:
        steps.append('Decorate a kernel, as in @gpuemu.validate("softmax"); `gpuemu ops` lists the ops')
    if done[top / WORKFLOW] and action == LOCAL_ACTION and not (top / action).exists():
        steps.append(
            f"Add gpuemu's repository as a submodule at {action}, or put OWNER/REPOSITORY@REF in `uses:`"
        )
    steps += ["Add .gpuemu/ to .gitignore, unless stored failures are to be committed", "Run `gpuemu ci`"]
    names = {str(path.relative_to(top)): is_new for path, is_new in done.items()}
    return Scaffold([n for n in names if names[n]], [n for n in names if not names[n]], steps)


def _create(path: Path, text: str) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _add_settings(path: Path) -> bool:
    """Appended with the file's own line endings, so that every byte of the user's stays."""
    if _create(path, _SETTINGS):
        return True
    tools = read_toml(path).get("tool")
    if isinstance(tools, dict) and "gpuemu" in tools:
        return False
    text = read_text(path)
    addition = "\n" * (bool(text) + (bool(text) and not text.endswith("\n"))) + _SETTINGS
    try:
        tomllib.loads(text + addition)
    except tomllib.TOMLDecodeError:
        raise UsageError(
            f"`tool` in {path} is not a table that can be added to; write [tool.gpuemu] there"
        ) from None
    with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in path.read_bytes() else "\n") as file:
        file.write(addition)
    return True


def _installed_from() -> str | None:
    """The action that matches this gpuemu, if pip took it from a repository on GitHub."""
    origin = json.loads(importlib.metadata.distribution("gpuemu").read_text("direct_url.json") or "{}")
    match = re.search(r"[/@]github\.com[/:]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin.get("url", ""))
    commit = origin.get("vcs_info", {}).get("commit_id")
    return f"{match[1]}@{commit}" if match and commit else None
