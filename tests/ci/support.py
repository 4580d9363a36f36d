"""Small projects of numpy kernels, and ways to run the gate on them."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpuemu_core.ci.model import Entry, read_run
from gpuemu_core.model.groups import by_cause
from gpuemu_core.model.unreached import Unreached
from gpuemu_core.plugin.ci import GateFinding
from tests.ci import forking

REPOSITORY = Path(__file__).parents[2]
SAMPLE = Path(__file__).parent / "data" / "run-format-1.json"
HOSTILE = (
    '../</code></title></script><img src=x onerror="document.title=1">]]>&amp;\'`|**{{7*7}}\n'
    "::error::injected\r##[error]x %0A \x1b[2J\x00\u202e\ud800 end"
)

PRELUDE = """\
import os, signal, time
from pathlib import Path
import numpy as np
import gpuemu

OP = gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x, name="twice", dims={"B": [2, 3], "H": [32, 40, 64, 70]},
               dtypes=["float32"])

def count(name):
    with open(Path(os.environ["CALLS"], name), "a") as file:
        file.write(f"{os.getpid()}\\n")
    return len(Path(os.environ["CALLS"], name).read_text().split())
"""
GOOD = "return x + x"
TAIL = "y = x + x; y[:, x.shape[1] // 32 * 32 :] += 1e3 * (1 + np.abs(y).max()); return y"


def source(**kernels):
    bodies = (textwrap.indent(textwrap.dedent(body).strip(), "    ") for body in kernels.values())
    return PRELUDE + "".join(
        f"\n@gpuemu.validate(OP)\ndef {name}(x):\n{body}\n"
        for name, body in zip(kernels, bodies, strict=True)
    )


class Project:
    def __init__(self, root, cli):
        self.root, self._cli = root, cli
        self.settings("")

    def settings(self, text):
        self.write(
            "pyproject.toml", f"[tool.gpuemu]\niterations = 8\ndevice = 'cpu'\n{textwrap.dedent(text)}\n"
        )

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def kernels(self, name="k.py", /, **kernels):
        self.write(name, source(**kernels))

    def calls(self, name):
        """The process of each call that the kernel counted."""
        path = Path(os.environ["CALLS"], name)
        return path.read_text().split() if path.exists() else []

    def ci(self, *arguments):
        """The exit status, and each entry by name."""
        status, out, err = self._cli("ci", "--json", *arguments)
        assert out, err
        self.run = json.loads(out)
        return status, by_name(self.run)


@pytest.fixture
def project(tmp_path, monkeypatch, cli):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    forking.fork_workers(monkeypatch)
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("project", "calls"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.chdir(tmp_path / "project")
    return Project(tmp_path / "project", cli)


def by_name(run):
    return {entry["name"]: entry for entry in (*run["kernels"], *run["gates"])}


def statuses(entries):
    return {name: entry["status"] for name, entry in entries.items()}


def findings(entries):
    """All that must not depend on how the work was split."""
    keys = ("status", "passed", "failed", "inconclusive", "rejected", "scores", "coverage", "error_map")
    return {
        name: [
            [entry[key] for key in keys],
            [(case["replay"], case["message"]) for case in entry["failures"]],
        ]
        for name, entry in entries.items()
    }


def start(*arguments, **more):
    command = [sys.executable, "-m", "gpuemu", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **more)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def shell_examples(page):
    return re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)


def run_shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", script], env={**os.environ, "PATH": path}, capture_output=True, text=True
    )


def hostile_run():
    """The sample run, with HOSTILE wherever a project or a kernel chooses the text."""
    run = read_run(SAMPLE)
    entry = next(entry for entry in run.entries if entry.status == "fail")
    case = entry.failures[0]
    verdict = replace(case.verdict, message=HOSTILE, where=HOSTILE, output=HOSTILE).noting(
        stored_at=[HOSTILE]
    )
    texts = dict.fromkeys(("id", "name", "message", "file", "reason", "command", "pattern"), HOSTILE)
    entry = replace(
        entry,
        **texts,
        header=replace(entry.header, op=HOSTILE, signature=HOSTILE, device="cuda", device_name=HOSTILE),
        groups=by_cause([replace(case, verdict=verdict, replay=HOSTILE, configs={HOSTILE: (HOSTILE, 2)})]),
        warnings=[HOSTILE],
        gaps=[HOSTILE],
        unreached=[Unreached(HOSTILE, 1, "branch", HOSTILE)],
        coverage={**entry.coverage, "configs": {HOSTILE: 1}, "launched": {HOSTILE: 1}},
        scores={HOSTILE: entry.scores["float32"]},
        error_map={**entry.error_map, "output": HOSTILE, "where": HOSTILE},
    )
    gate = Entry(
        HOSTILE + "2", HOSTILE, "fail", HOSTILE, True, findings=[GateFinding("error", HOSTILE, "a,b:c\n", 3)]
    )
    known = replace(entry, id=HOSTILE + "3", status="known_failure")
    return replace(run, project=HOSTILE, commit=HOSTILE, problems=[HOSTILE], entries=[entry, known, gate])
