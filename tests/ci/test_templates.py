"""Every template's commands, in a project that has gpuemu's repository inside it as the template says."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.ci.runner import Job, expanded
from tests.ci.support import GOOD, REPOSITORY, TAIL

EXAMPLES = REPOSITORY / "examples/ci"


def git(*arguments, cwd="."):
    settings = ("user.name=test", "user.email=test@localhost", "protocol.file.allow=always")
    command = ["git", *(word for each in settings for word in ("-c", each)), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """The working tree as a repository, with the examples and tests that hold wrong kernels."""
    folder = tmp_path_factory.mktemp("upstream") / "gpuemu"
    outputs = shutil.ignore_patterns(".*", "build", "__pycache__", "benchmarks", "data")
    shutil.copytree(REPOSITORY, folder, ignore=outputs)
    for command in ("init -q", "add .", "commit -qm Snapshot"):
        git(*command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A new environment that borrows the frameworks, so that pip really installs, but only gpuemu."""
    folder = tmp_path_factory.mktemp("env")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    (pip := folder / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    pip.chmod(0o755)
    return folder / "bin/python"


@pytest.fixture
def with_submodule(project, upstream, monkeypatch):
    def add(path):
        project.kernels(one=GOOD, two=GOOD, three=GOOD, four=GOOD)
        git("init", "-q")
        git("submodule", "add", upstream, path)
        return project.root / path

    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("GPUEMU_DIR")
    return add


def test_gitlab(project, with_submodule, python):
    jobs = yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())
    with_submodule("third_party/gpuemu")

    def run(name, parts=("before_script", "script"), **variables):
        script = "\n".join(line for part in parts for line in jobs[name][part])
        env = {**os.environ, **variables, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)

    def shard(index, *parts):
        return run(
            "kernels", *parts, CI_NODE_INDEX=str(index), CI_NODE_TOTAL=str(jobs["kernels"]["parallel"])
        )

    for done in (shard(1), shard(2, ["script"]), merged := run("verdict")):
        assert done.returncode == 0, done.stdout + done.stderr
    assert "PASS: 4 passed in" in merged.stdout and "third_party/gpuemu is a submodule" in merged.stdout
    artifacts = jobs["verdict"]["artifacts"]
    assert all(Path(name).exists() for name in (*artifacts["paths"], artifacts["reports"]["junit"]))

    project.kernels(one=TAIL, two=GOOD, three=GOOD, four=GOOD)
    statuses = [
        done.returncode for done in (shard(1, ["script"]), shard(2, ["script"]), run("verdict", ["script"]))
    ]
    assert statuses == [1, 0, 1] and all(
        Path(name).exists() for name in jobs["kernels"]["artifacts"]["paths"]
    )


@pytest.mark.parametrize("template", [*sorted(path.name for path in EXAMPLES.glob("github*")), "gpuemu init"])
def test_github(with_submodule, python, cli, tmp_path, template):
    with_submodule(".github/actions/gpuemu")
    cli("init")
    cli("keygen", tmp_path / "key")
    path = EXAMPLES / template if template.endswith(".yml") else Path(".github/workflows/gpuemu.yml")
    secrets = {"secrets.GPUEMU_SIGNING_KEY": (tmp_path / "key").read_text()}
    for spec in yaml.safe_load(path.read_text())["jobs"].values():
        checkout, step = spec["steps"]
        assert checkout["with"]["submodules"]
        for shard in spec.get("strategy", {}).get("matrix", {}).get("shard", [1]):
            context = {**secrets, "matrix.shard": str(shard)}
            inputs = {name: expanded(value, context) for name, value in step.get("with", {}).items()}
            job = Job(tmp_path / "artifacts", Path(step["uses"]).resolve(), python, installs=shard == 1)
            assert job.run(**inputs).status == 0 and job.outputs["status"] == "pass", job.log
    assert "PASS: 4 passed in" in job.log
    verified = cli("verify", tmp_path / "artifacts/gpuemu/report.html", "--key", tmp_path / "key.pub")
    assert (verified[0] == 0) == ("signing-key" in inputs)
