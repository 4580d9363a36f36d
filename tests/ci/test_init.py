import importlib.metadata
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from gpuemu_core.base.files import read_toml
from gpuemu_core.ci import scaffold
from tests.ci.support import GOOD, TAIL, run_shell, shell_examples


def first_test():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", scaffold.TEST]
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, env=variables, capture_output=True, text=True).stdout


def test_an_empty_folder_gets_a_test_that_passes_and_a_gate_that_does_not(project, cli):
    Path("pyproject.toml").unlink()
    status, out, _ = cli("init")
    assert status == 0 and out.count("wrote") == 3 and "submodule" in out
    assert "1 passed" in first_test()
    assert cli("ci")[0] == 3


def test_the_first_test_checks_the_projects_own_kernels(project, cli):
    project.kernels(good=GOOD, tail=TAIL)
    cli("init")
    assert "1 failed, 1 passed" in first_test()


def test_nothing_is_overwritten(project, cli):
    mine = {"pyproject.toml": "[tool.gpuemu]\nseed = 3", scaffold.TEST: "mine", scaffold.WORKFLOW: "mine"}
    for name, content in mine.items():
        project.write(name, content)
    status, out, _ = cli("init", "--json")
    assert (status, json.loads(out)["written"], json.loads(out)["kept"]) == (0, [], list(mine))
    assert {name: Path(name).read_text() for name in mine} == mine


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_settings_are_appended_as_the_file_was_saved(project, cli, encoding, newline):
    path = Path("pyproject.toml")
    path.write_text('[project]\nname = "é"  # no final newline', encoding, newline=newline)
    before = path.read_bytes()
    assert cli("init")[0] == 0 and path.read_bytes().startswith(before)
    assert read_toml(path)["tool"]["gpuemu"]["kernels"] == ["."]
    saved = path.read_bytes().decode(encoding)
    assert saved.count("\n") == saved.count(newline)


@pytest.mark.parametrize(("settings", "action"), [("tool = { a = 1 }", "a/b@v1"), ("", "a/b@v1\n- run: x")])
def test_a_refusal_writes_nothing(project, cli, settings, action):
    project.write("pyproject.toml", settings)
    assert cli("init", "--action", action)[0] == 2
    assert [path.read_text() for path in project.root.iterdir()] == [settings]


def test_the_workflow_goes_to_the_top_of_the_repository_and_names_the_installed_commit(
    project, cli, monkeypatch
):
    (project.root.parent / ".git").mkdir()
    origin = {"url": "ssh://git@github.com/acme/gpuemu.git", "vcs_info": {"commit_id": "abc123"}}
    installed = types.SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: installed)
    cli("init")
    workflow = (project.root.parent / scaffold.WORKFLOW).read_text()
    assert "uses: acme/gpuemu@abc123\n" in workflow and 'working-directory: "project"' in workflow


def test_the_shell_examples_in_the_docs(project):
    project.kernels(one=GOOD, two=GOOD)
    examples = [each for each in shell_examples("ci.md") if "--executor" not in each]
    done = run_shell("\n".join(examples))
    assert done.returncode == 0 and done.stdout.splitlines()[-1].startswith("PASS: 2 passed"), done.stderr
