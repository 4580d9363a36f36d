"""Where the search for kernels stops, and that it says so."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuemu_core.project.discovery import sources
from gpuemu_core.project.folders import Walk
from gpuemu_core.project.settings import Settings, load_settings
from tests.ci.support import GOOD, TAIL, statuses

NESTED, SUBMODULE, IGNORED = "another project", "a submodule", "ignored by git"


def git(*arguments, cwd="."):
    command = ["git", "-c", "core.excludesFile=/dev/null", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def found():
    return [each.name for each in sources(load_settings()).kernels()]


@pytest.fixture
def mixed(project):
    project.kernels(mine=GOOD)
    project.kernels("a/b/k.py", theirs=TAIL)
    return project


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"a/b/pyproject.toml": ""}, {"a/b": NESTED}),
        ({"a/pyproject.toml": "[project]\n[tool.black]"}, {"a": NESTED}),
        ({"a/pyproject.toml": "[tool.gpuemu]"}, {"a": NESTED}),
        ({"a/.git/HEAD": ""}, {"a": NESTED}),
        ({"a/b/setup.py": "", "a/b/LICENSE.txt": ""}, {"a/b": NESTED}),
        ({"a/b/.git": "gitdir: ../../.git/modules/b"}, {"a/b": SUBMODULE}),
        ({".gitmodules": '[submodule "x"]\r\n\tpath = a/b\r\n\turl = ../x\r\n'}, {"a/b": SUBMODULE}),
        ({".gitignore": "\ufeffb/\r\n"}, {"a/b": IGNORED}),
        ({".gitignore": "!\n[z-a]\nends\\\n/a\n"}, {"a": IGNORED}),
        ({"a/.gitignore": "/b"}, {"a/b": IGNORED}),
        ({".git/info/exclude": "a/b"}, {"a/b": IGNORED}),
        ({".gitignore": "a/b/*\n!a/b/.gitkeep"}, {"a/b/k.py": IGNORED}),
        ({"a/b/.gitignore": "*"}, {"a/b/k.py": IGNORED}),
    ],
)
def test_other_peoples_folders_are_left_out_and_named(mixed, files, left_out):
    for name, text in files.items():
        mixed.write(name, text)
    assert found() == ["mine"] and sources(load_settings()).unsearched() == left_out
    mixed.settings('kernels = [".", "a/b"]')
    assert found() == ["mine", "theirs"] and sources(load_settings()).unsearched() == {}


@pytest.mark.parametrize(
    "files",
    [
        {"a/b/setup.py": ""},
        {"a/b/LICENSE": ""},
        {"a/pyproject.toml": "[tool.black]\nline-length = 100"},
        {"a/b/pyproject.toml": "[project]", "pyproject.toml": '[tool.uv.workspace]\nmembers = ["./a/*"]'},
        {".gitignore": "/b\nk.py\n*.pyc"},
        {".gitignore": "b/", "a/.gitignore": "!b/"},
        {".gitignore": "*\n!*/\n!*.py"},
        {".gitignore": "a/*\n!a/b/"},
    ],
)
def test_the_projects_own_folders_are_still_searched(mixed, files):
    for name, text in files.items():
        mixed.write(name, text)
    assert found() == ["mine", "theirs"]


@pytest.mark.parametrize("marker", ["setup.py", "LICENSE"])
def test_a_vendored_copy_is_another_project(project, marker):
    project.kernels("third_party/x/k.py", theirs=TAIL)
    project.write(f"third_party/x/{marker}", "")
    assert found() == []


def test_what_is_committed_is_never_ignored(mixed):
    git("init", "-q")
    mixed.write(".gitignore", "a/\n")
    assert found() == ["mine"]
    git("add", "-f", "a/b/k.py")
    assert found() == ["mine", "theirs"]


def test_the_rules_of_a_repository_around_the_project(mixed):
    mixed.write("../.git/HEAD", "")
    mixed.write("../.gitignore", "project/a/b\n")
    assert found() == ["mine"]
    mixed.write("../.gitignore", "*\n")  # as in a home folder that is a repository
    assert found() == ["mine", "theirs"]


def test_a_folder_without_kernels_is_not_mentioned(project):
    project.write("vendor/pyproject.toml", "")
    project.write("vendor/k.py", "def validate(): pass")
    assert sources(load_settings()).unsearched() == {}


FOLDERS = ["a", "b", "a/b", "a/c", "b/a", "a/b/c"]
RULES = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "/", "**/"]),
    st.sampled_from(["a", "b", "c", "a/b", "[ab]", "a/*", "b/**", "*"]),
    st.sampled_from(["", "/"]),
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    top = tmp_path_factory.mktemp("repository")
    git("init", "-q", cwd=top)
    for folder in FOLDERS:
        (top / folder).mkdir()
        (top / folder / "k.py").touch()
    return top


@settings(max_examples=150)
@given(st.lists(RULES, max_size=3), st.lists(RULES, max_size=2))
def test_ignored_folders_are_those_that_git_ignores(repository, outer, inner):
    (repository / ".gitignore").write_text("\n".join(outer))
    (repository / "a/.gitignore").write_text("\n".join(inner))
    by_git = git("ls-files", "--others", "--exclude-standard", "*.py", cwd=repository).split()
    assert {str(path.relative_to(repository)) for path in Walk(repository, only_own=True)} == set(by_git)


def test_every_command_keeps_to_the_project(mixed, cli):
    mixed.write("a/pyproject.toml", "")
    status, _, err = cli("fuzz", "theirs")
    assert status == 2 and "name it as a/b/k.py:theirs" in err
    assert cli("fuzz", "a/b/k.py:theirs")[0] == 1

    status, entries = mixed.ci("--report", "report.html", "--output", "run.json")
    assert (status, statuses(entries)) == (0, {"mine": "pass", "a/b/k.py:theirs": "not_covered"})
    assert "a is another project" in entries["a/b/k.py:theirs"]["message"]  # its stored failures
    assert mixed.run["unsearched"] == {"a": NESTED} and "Not searched" in Path("report.html").read_text()
    assert "not searched: a is another project" in cli("merge", "run.json")[1]

    assert "a is another project" in json.loads(cli("init", "--json")[1])["next_steps"][0]
    written = Path("tests/test_gpuemu_kernels.py").read_text()
    assert "k.py:mine" in written and "theirs" not in written


def test_following_the_advice_loses_no_kernel(mixed, cli, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    mixed.write("a/pyproject.toml", "")
    mixed.settings(re.search(r"::warning .*set (kernels = .*) in", cli("ci")[1])[1])
    assert found() == ["mine", "theirs"]


def test_a_nested_project_still_counts_among_the_sources(mixed):
    """A kernel may import it, so a change there must keep shards apart, and Ray must be sent it."""
    mixed.write("a/pyproject.toml", "")
    mixed.ci()
    before = mixed.run["identity"]["sources"]
    mixed.write("a/b/k.py", "")
    mixed.ci()
    assert mixed.run["identity"]["sources"] != before
    assert sources(Settings(mixed.root)).files == [mixed.root / "k.py"]
