"""JSON, JUnit and GitHub's outputs, with ordinary and with hostile text."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.text import visible
from gpuemu_core.ci.error_map import error_map
from gpuemu_core.ci.model import Entry, Run, read_run
from gpuemu_core.ci.outputs import github, junit, text
from gpuemu_core.model.verdict import Comparison
from gpuemu_core.store.failures import Store
from gpuemu_report import page
from tests.ci.support import HOSTILE, SAMPLE, TAIL, hostile_run

SHOWN = visible(HOSTILE)


def obeyed(log):
    """The commands that GitHub's runner would carry out, as (name, properties, message)."""
    found, token = [], None
    for line in re.split(r"\r\n|\r|\n", log):
        match = re.match(r"\s*::([^ :]+) ?(.*?)::(.*)", line) or re.search(r"##\[(\w+)(.*?)\](.*)", line)
        if token:
            token = None if match and match[1] == token else token
        elif match and match[1] == "stop-commands":
            token = match[3]
        elif match:
            pairs = (pair.split("=", 1) for pair in match[2].split(",") if pair)
            found.append((match[1], {name: unescaped(value) for name, value in pairs}, unescaped(match[3])))
    assert token is None
    return found


def unescaped(value):
    return re.sub("%(25|0A|0D|3A|2C)", lambda match: chr(int(match[1], 16)), value)


@pytest.fixture
def on_github(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.root.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.root / "summary.md"))


def test_junit_says_what_the_run_says():
    run = read_run(SAMPLE)
    root = ElementTree.fromstring(junit.render(run))
    cases = {case.get("name"): case[0] for case in root.iter("testcase")}
    assert {name: child.tag for name, child in cases.items()} == {
        "good": "system-out",
        "tail": "failure",
        "known": "skipped",
        "skipped": "skipped",
        "broken": "error",
    }
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    failures = next(entry for entry in run.entries if entry.name == "tail").failures
    assert all(case.replay in cases["tail"].text for case in failures)
    assert ElementTree.fromstring(junit.render(Run("empty", problems=["no kernel"]))).get("errors") == "1"


def test_annotations_and_summary(on_github, cli):
    Path("summary.md").write_text("earlier\n")
    status, out, _ = cli("merge", SAMPLE)
    commands = obeyed(out)
    assert status == 1 and [name for name, _, _ in commands] == ["error", "error", "notice", "warning"]
    _, place, message = commands[0]
    assert (place["file"], place["title"]) == ("project/k.py", "FAIL tail") and int(place["line"]) > 1
    assert "\n     replay with: gpuemu reproduce 0x" in message
    summary = Path("summary.md").read_text()
    assert summary.startswith("earlier\n## gpuemu: FAIL") and "gpuemu reproduce 0x" in summary


@pytest.mark.parametrize("as_json", [False, True])
def test_hostile_text_stays_text_in_workflow_commands(on_github, cli, as_json):
    Path("run.json").write_text(json.dumps(hostile_run().to_json() | {"planned": []}))
    _, out, err = cli("merge", "run.json", *["--json"] * as_json)
    commands = obeyed(out + err)
    assert [name for name, _, _ in commands] == ["error", "error", "error", "error", "notice"]
    assert all(
        SHOWN in message and place.keys() <= {"file", "line", "title"} for _, place, message in commands
    )
    assert "project/a,b:c\\n" in [place.get("file") for _, place, _ in commands]
    assert not re.search("[\x00\x1b\u202e]", out + err)
    assert not as_json or json.loads(out)["project"] == HOSTILE


def test_hostile_text_stays_text_in_xml():
    root = ElementTree.fromstring(junit.render(hostile_run()))
    assert {e.tag for e in root.iter()} == {
        "testsuites",
        "testsuite",
        "testcase",
        "failure",
        "skipped",
        "error",
    }
    case = root.find("*/testcase")
    assert case.get("name") == case[0].get("message") == SHOWN


def test_hostile_text_stays_text_in_the_step_summary():
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(MarkdownIt("commonmark").enable("table").render(github.summary(hostile_run())))
    table = {"table", "thead", "tbody", "tr", "th", "td"}
    assert tags == {"h2", "h3", "p", "ul", "li", "strong", "code", "pre", "br", *table}
    assert SHOWN in texts


def test_the_step_summary_keeps_to_githubs_limit():
    summary = github.summary(Run("big", [Entry(f"k{n}", "k", "fail", "<" * 5000) for n in range(300)]))
    assert len(summary.encode()) < 1 << 20 and "does not fit" in summary


def test_a_hostile_kernel_commands_nothing_and_names_no_path(on_github, project, cli, tmp_path):
    name = "-a b,'\"<i>$(touch x)\n##[error]name.py"
    said = HOSTILE.replace("\ud800", "")
    project.kernels(
        name, noisy=f"print('\\n::error::printed', flush=True); y = x + x; raise OSError({said!r})", tail=TAIL
    )
    project.write(name, Path(name).read_text().replace('name="twice"', 'name="../../op"'))
    status, out, err = cli("ci", "--junit", "j.xml", "--report", "r.html")
    assert status == 1 and "::error::printed" in err and not obeyed(err)
    assert [place["title"] for _, place, _ in obeyed(out)] == ["FAIL noisy", "FAIL tail"]
    assert ElementTree.parse("j.xml").getroot().get("failures") == "2"
    written = {path for path in tmp_path.rglob("*") if path.is_file()} - set(Store().paths())
    assert {path.name for path in written} == {name, "pyproject.toml", "j.xml", "r.html", "summary.md"}
    assert all(re.fullmatch(r"0x\w{16}-\w{10}", path.stem) for path in Store().paths())


def test_earlier_outputs_are_replaced(project, cli):
    for _ in range(2):
        assert (
            cli("merge", SAMPLE, "--output", "o/r.json", "--junit", "o/j.xml", "--report", "o/r.html")[0] == 1
        )
    assert read_run(Path("o/r.json")).entries == read_run(SAMPLE).entries


def test_a_run_of_the_first_release_keeps_all_that_it_held():
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert holds(read_run(SAMPLE).to_json(), json.loads(SAMPLE.read_text()))


def test_json_as_a_shell_on_windows_saves_it(tmp_path):
    (tmp_path / "r.json").write_text(SAMPLE.read_text(), "utf-8-sig", newline="\r\n")
    assert read_run(tmp_path / "r.json") == read_run(SAMPLE)


def test_a_newer_format_is_refused(tmp_path, cli):
    (tmp_path / "r.json").write_text(json.dumps({"format": 2, "kind": "gpuemu-ci"}))
    status, _, err = cli("merge", tmp_path / "r.json")
    assert status == 2 and "upgrade" in err


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@settings(max_examples=30)
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, "x", [], {}, [[]], {"a": None}, ...]))
def test_a_damaged_run_is_refused_or_can_be_shown(tmp_path_factory, random, value):
    data = json.loads(SAMPLE.read_text())
    holder, key = random.choice(list(places(data)))
    holder[key] = value
    if value is ...:
        del holder[key]
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(data))
    try:
        run = read_run(path)
    except UsageError as error:
        assert str(path) in str(error)
    else:
        assert all(render(run) for render in (text.render, junit.render, github.summary, page.render))


@given(st.lists(st.integers(1, 200), max_size=2), st.integers(0, 10**6))
def test_the_map_never_loses_a_single_wrong_element(shape, position):
    expected = np.ones(shape)
    actual = expected.astype(np.float32)
    actual.flat[position % actual.size] = np.nan
    rows = error_map(Comparison("y", actual, expected, expected / 10))["rows"]
    cells = "".join(rows)
    assert cells.count("5") == 1 and set(cells) <= {"1", "5"}
    row, column = divmod(position % actual.size, shape[-1] if shape else 1)
    height, width = [1, 1, *shape][-2:]
    found_row, found_column = divmod(cells.index("5"), len(rows[0]))
    assert abs(found_row - row * len(rows) / height) <= 1 >= abs(found_column - column * len(rows[0]) / width)
