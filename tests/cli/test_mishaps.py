"""Exit status 1 says that a kernel is wrong, so nothing else may end with it."""

import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from packaging.version import Version

import gpuemu.cli
from gpuemu.cli import build_app

COMMAND = Path(sys.executable).with_name("gpuemu")


def commands(group, words=()):
    for name, command in group.commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [(*words, name)]


@pytest.mark.parametrize("words", list(commands(typer.main.get_command(build_app()))), ids=" ".join)
def test_each_command_has_help_and_refuses_an_unknown_option(cli, words):
    status, out, _ = cli(*words, "--help")
    assert status == 0 and "Usage" in out
    status, out, err = cli(*words, "--no-such-option")
    assert (status, out, err.count("\n")) == (2, "", 1) and "--no-such-option" in err


@pytest.mark.parametrize(
    "words", ["fuzz", "reproduce", "explain", "merge", "run", "verify", "numa latencies"]
)
def test_a_missing_argument_is_bad_input(cli, words):
    status, _, err = cli(*words.split())
    assert status == 2 and "Missing argument" in err


@pytest.mark.parametrize(
    "error", [AttributeError("x"), MemoryError(), EOFError(), SystemExit(0), SystemExit(1)]
)
def test_an_internal_error_is_no_verdict(cli, monkeypatch, error):
    def broken():
        raise error

    monkeypatch.setattr(gpuemu.cli.info, "all_ops", broken)
    status, _, err = cli("ops")
    assert status == 3 and "Traceback" in err and f"about any kernel: {type(error).__name__}" in err


@pytest.mark.parametrize("command", [("fuzz", "good"), ("ci",)])
def test_nor_is_one_in_a_worker(project, cli, monkeypatch, command):
    project.write_text(f"{project.read_text()}\nimport gpuemu_core.run.trial as trial\ntrial.judge = None\n")
    status, out, err = cli(*command, "-n", 2)
    assert status == 3 and "'NoneType' object is not callable" in out + err


def test_nor_is_a_broken_dependency(tmp_path):
    (tmp_path / "msgspec.py").write_text("raise ImportError('built for another Python')")
    done = subprocess.run([COMMAND, "ops"], env={**os.environ, "PYTHONPATH": tmp_path}, capture_output=True)
    assert done.returncode == 3 and b"internal error" in done.stderr and b"another Python" in done.stderr


def test_nor_is_output_that_cannot_be_written():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        ended = [
            subprocess.run([COMMAND, "ops"], stdout=out, stderr=subprocess.PIPE) for out in (closed, full)
        ]
    assert (ended[0].returncode, ended[0].stderr) == (141, b"")
    assert ended[1].returncode == 3 and b"No space left" in ended[1].stderr


def test_closed_streams_change_no_status():
    done = subprocess.run(["sh", "-c", '"$0" fuzz absent.py:k 2>&-', COMMAND], capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")


def test_the_run_on_the_lowest_versions_has_them():
    floors = runpy.run_path(str(Path(__file__).parents[2] / ".ci/floors.py"))["floors"]()
    pairs = [(Version(importlib.metadata.version(name)), Version(floor)) for name, floor in floors.items()]
    if os.environ.get("LOWEST_VERSIONS"):
        assert all(found == floor for found, floor in pairs)
    assert len(pairs) > 20 and all(found >= floor for found, floor in pairs)
