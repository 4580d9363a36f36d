"""How users are told of code that no case reached."""

import json
import re

import pytest

from gpuemu_core.ci.model import read_run
from gpuemu_core.ci.outputs import github, junit, text
from gpuemu_core.model.coverage import Coverage, Site, Visit
from gpuemu_core.model.unreached import unreached
from gpuemu_report.page import render
from tests.ci.support import PRELUDE, project  # noqa: F401

BODY = """
if x.shape[1] < 8:
    raise ValueError("too narrow")
if x.shape[1] == 2880:
    return x if x.shape[0] > 1 else -x
return x + x if x.shape[1] > 40 else 2 * x
"""
LINE = PRELUDE.count("\n") + 6
EXPECTED = [
    {"file": "lib/k.py", "line": LINE, "kind": "branch", "what": "never true"},
    {"file": "lib/k.py", "line": LINE + 1, "kind": "branch", "what": "never reached"},
]


def test_a_campaign_passes_and_names_the_lines(project, cli):  # noqa: F811
    project.kernels("lib/k.py", twice=BODY)
    status, out, _ = cli("fuzz", "lib/k.py:twice", "-j", 1)
    assert status == 0
    assert f"  lib/k.py:{LINE}: never true: if x.shape[1] == 2880:\n" in out
    data = json.loads(cli("fuzz", "lib/k.py:twice", "-j", 1, "--json")[1])
    assert (data["format"], data["unreached"]) == (1, EXPECTED)
    assert [each["missing"] for each in data["sites"]] == [[], ["true"], ["true", "false"], []]
    assert str(project.root) not in json.dumps(data["sites"])


def test_every_output_of_ci_names_them_without_their_source(project):  # noqa: F811
    project.kernels("lib/k.py", twice=BODY)
    status, entries = project.ci()
    assert (status, entries["twice"]["unreached"]) == (0, EXPECTED)
    project.write("run.json", json.dumps(project.run))
    run = read_run(project.root / "run.json")
    for output in (text.render(run), github.summary(run), junit.render(run).decode(), render(run).decode()):
        assert re.search(rf"lib/k.py:{LINE}(:|</code>) never true", output)
        assert "== 2880" not in output


@pytest.mark.parametrize(
    ("kind", "outcomes", "excused", "what"),
    [
        ("branch", {"false"}, {"true"}, None),
        ("branch", set(), {"true"}, None),
        ("branch", {"true"}, {"true"}, "never false"),
        ("loop", {"more trips"}, set(), None),
        ("loop", {"no trip", "one trip", "remainder"}, set(), "the loop never made a second trip"),
        ("loop", {"no trip"}, set(), "the loop's body never ran"),
        ("loop", set(), {"remainder", "no remainder"}, "never reached"),
        ("mask", {"partly off"}, set(), None),
        ("mask", {"all on"}, set(), "the mask was never off"),
        ("mask", {"all off"}, set(), "the mask was never on"),
        ("select", {"false"}, set(), "never true for any element"),
        ("variant", {"BLOCK=64"}, set(), None),
        ("variant", set(), set(), "the kernel was never launched"),
    ],
)
def test_only_telling_gaps_are_listed(kind, outcomes, excused, what):
    site = Site("/somewhere/.venv/lib/site-packages/pkg/ops.py", 7, kind)
    found = unreached(Coverage((Visit(site, frozenset(outcomes), frozenset(excused)),)))
    assert list(map(str, found)) == [f"pkg/ops.py:7: {what}"] * bool(what)
