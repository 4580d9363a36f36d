"""The docs' examples run, and print what is shown. `make docs` checks the manual's own links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import transcripts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(transcripts.DOCS.glob("*.md"))]
STATUSES = {
    "guide-triton.md": [1, 0],
    "guide-cuda.md": [1, 0],
    "guide-staging.md": [0, 1],
    "testing.md": [1],
    "guide-ci.md": [0, 1, 0],
    "explain.md": [1, 1],
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", STATUSES)
def test_a_guide_prints_what_it_shows(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    assert transcripts.follow(page, tmp_path, environment) == STATUSES[page]


def test_output_that_differs_from_the_page_is_noticed():
    output = "FAIL x=[3,5]\nworst 1.25e+03\nPassed 4/9\n"
    assert transcripts.shows("FAIL ...\nworst 1.3\n...\nPassed 4/9\n", output)
    assert not any(
        transcripts.shows(shown, output) for shown in ("Passed 5/9", "Passed 4/9\nFAIL ...", "FAIL")
    )


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_manual_resolve(name):
    page = ROOT / name
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = ROOT / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
